#include <cmath>
#include <utility>

#include "base/message.h"
#include "core/lower.h"
#include "ir/sparse.h"

namespace braid {
namespace {

/// Cuts each piece into its dense rows and the rest, and leaves out empty spans.
template <typename Piece, typename Operand>
RowPartition partition_rows(const std::vector<Piece>& pieces, const std::vector<Operand>& operands) {
  RowPartition partition;
  for (int piece = 0; piece < std::ssize(pieces); ++piece) {
    const auto [begin, end] = pieces[piece].dense;
    const int rows = operands[piece].extent.rows;
    if (begin < 0 || begin > end || end > rows) {
      throw InvalidArgument(message("dense_rows: are [", begin, ", ", end, "); expected a range within the ",
                                    rows, " rows of their piece"));
    }
    const plan::Span dense = begin < end ? plan::Span{piece, static_cast<int>(begin), static_cast<int>(end)}
                                         : plan::Span{piece, 0, 0};
    if (dense.size() > 0) partition.dense.push_back(dense);
    if (dense.begin > 0) partition.sparse.push_back({piece, 0, dense.begin});
    if (dense.end < rows) partition.sparse.push_back({piece, dense.end, rows});
  }
  return partition;
}

void refuse_unserved(const Problem& problem, const Forward& forward) {
  const auto refuse_if = [](bool is_given, std::string_view name) {
    if (is_given) {
      throw Unsupported(message(name, ": came with sparse, which takes no mask but key_mask and query_mask, ",
                                "and no softcap; leave sparse out"));
    }
  };
  refuse_if(problem.dense_mask || problem.block_mask || !problem.ranges.empty(), "mask");
  refuse_if(problem.causal, "causal");
  refuse_if(problem.window.before || problem.window.after, "window");
  refuse_if(problem.segments.has_value(), "segments");
  refuse_if(forward.softcap > 0, "softcap");
  if (const int widest = forward.signature.widest_dim(); widest > sparse::kMaxChannels) {
    throw Unsupported(message("sparse: takes head dims up to ", sparse::kMaxChannels, ", and got ", widest,
                              "; leave it out"));
  }
  if (forward.signature.heads > sparse::kMaxHeads || total_rows(forward.keys) > sparse::kMaxKeys) {
    throw Unsupported(message("sparse: takes up to ", sparse::kMaxHeads, " heads and ", sparse::kMaxKeys,
                              " keys, and got ", forward.signature.heads, " and ", total_rows(forward.keys)));
  }
}

}  // namespace

std::optional<Sparsity> lower_sparsity(const Problem& problem, const Forward& forward) {
  if (problem.sparse == 1) return std::nullopt;
  if (std::isnan(problem.sparse) || problem.sparse <= 0 || problem.sparse > 1)
    throw InvalidArgument(message("sparse: got ", static_cast<float>(problem.sparse),
                                  "; expected a share above 0, and at most 1"));
  refuse_unserved(problem, forward);
  Sparsity sparsity{problem.sparse, partition_rows(problem.queries, forward.queries),
                    partition_rows(problem.keys, forward.keys)};
  const bool is_exact = total_rows(forward.keys) < sparse::kMinKeys || sparsity.queries.sparse.empty() ||
                        sparsity.keys.sparse.empty();
  return is_exact ? std::nullopt : std::optional(std::move(sparsity));
}

}  // namespace braid
