// Forward-mode differentiation of attention. The pre-pass applies norms and rotations, each tensor is then
// interleaved with its tangent, and the back end's output is split in the same way.
#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "base/message.h"
#include "core/align_pieces.h"
#include "core/attention.h"
#include "core/lower.h"
#include "core/prepass.h"
#include "core/workspace.h"

namespace braid {
namespace {

/// The channels of a row that holds `channels` and their tangents.
int dual_channels(int channels) { return 2 * round_up(channels, kTangentGroup); }

Extent dual_extent(Extent extent) {
  extent.channels = dual_channels(extent.channels);
  return extent;
}

/// Calls `visit(group, first)` with the extent and the first channel of each group of channels.
template <typename Visit>
void for_each_tangent_group(const Extent& extent, Visit visit) {
  for (int first = 0; first < extent.channels && extent.elements() > 0; first += kTangentGroup) {
    const int channels = std::min(kTangentGroup, extent.channels - first);
    visit(Extent{extent.samples, extent.rows, extent.heads, channels}, first);
  }
}

Input lower_tangent(const std::optional<TensorView>& tangent, const Argument& argument,
                    const TensorView& primal) {
  if (!tangent) return {};
  check_matches(*tangent, argument, primal);
  return strided(*tangent);
}

class TangentPass {
 public:
  TangentPass(Backend& backend, const Problem& problem, const AttentionTangents& tangents)
      : backend_(backend), problem_(problem), lowered_(lower_problem(problem)) {
    if (tangents.queries.size() != problem.queries.size() || tangents.keys.size() != problem.keys.size()) {
      throw InvalidArgument(message("tangents: has ", tangents.queries.size(), " query pieces and ",
                                    tangents.keys.size(), " key pieces; expected ", problem.queries.size(),
                                    " and ", problem.keys.size(), ", like the problem"));
    }
    for (int index = 0; index < std::ssize(problem.queries); ++index)
      lower_query_tangents(index, tangents.queries[index]);
    for (int index = 0; index < std::ssize(problem.keys); ++index) {
      const Owner owner{"key piece", index};
      const auto& [k, v] = tangents.keys[index];
      keys_.push_back({.k = lower_tangent(k, {"tangent of k", owner}, problem.keys[index].k),
                       .v = lower_tangent(v, {"tangent of v", owner}, problem.keys[index].v)});
    }
    if (tangents.dense_mask)
      lowered_.forward.dense_mask_tangent = lower_mask_tangent(*tangents.dense_mask, problem);
  }

  void run() {
    const std::vector<ValueCheck> checks = value_checks(lowered_.forward);
    backend_.check_before(checks);
    transform_inputs();
    const auto is_empty = [](const QueryOperand& piece) { return piece.extent.elements() == 0; };
    if (std::ranges::all_of(lowered_.forward.queries, is_empty)) return;

    Forward dual = dual_problem();
    backend_.rewrite(packing_);
    align_pieces(dual);
    backend_.attend(dual);
    backend_.rewrite(unpacking_);
    if (!checks.empty()) backend_.check_after(checks, results());
  }

 private:
  void lower_query_tangents(int index, const QueryTangents& tangents) {
    const Owner owner{"stream", index};
    const QueryPiece& piece = problem_.queries[index];
    check_matches(tangents.out, {"tangent of out", owner}, piece.out);
    if (tangents.lse) check_lse(*tangents.lse, {"tangent of lse", owner}, extent_of(piece.q));
    queries_.push_back({.extent = extent_of(piece.q),
                        .q = lower_tangent(tangents.q, {"tangent of q", owner}, piece.q),
                        .out = strided(tangents.out),
                        .lse = tangents.lse ? strided_lse(*tangents.lse) : Output{}});
  }

  /// Q and K are rounded as the backward pass rounds them, so that it can use the LSE.
  void transform_inputs() {
    Forward& forward = lowered_.forward;
    Prepass prepass(backend_);
    for (QueryOperand& piece : forward.queries) {
      if (!piece.transform.is_identity())
        prepass.consider(piece.q, piece.extent, std::exchange(piece.transform, {}), {.dtype = input_dtype()});
    }
    for (std::size_t index = 0; index < forward.keys.size(); ++index) {
      KeyOperand& piece = forward.keys[index];
      const RowTransform& transform = lowered_.key_transforms[index];
      if (const auto& kept = problem_.keys[index].kept) {
        prepass.keep(piece.k, piece.extent, transform, strided(kept->k));
        prepass.keep(piece.v, forward.signature.of_values(piece.extent), {}, strided(kept->v));
      } else if (!transform.is_identity()) {
        prepass.consider(piece.k, piece.extent, transform);
      }
    }
    prepass.run();
    apply_shifts(backend_, forward);
  }

  /// The problem on interleaved rows. Queues the jobs that fill and read them.
  Forward dual_problem() {
    const Signature& signature = lowered_.forward.signature;
    Forward dual = lowered_.forward;
    dual.has_tangents = true;
    dual.signature.head_dim = dual_channels(signature.head_dim);
    dual.signature.value_dim = dual_channels(signature.value_dim);
    for (std::size_t index = 0; index < dual.queries.size(); ++index) {
      QueryOperand& piece = dual.queries[index];
      piece.q = dual_input(piece.q, queries_[index].q, piece.extent);
      piece.out = dual_output(piece.out, queries_[index].out, signature.of_values(piece.extent));
      piece.lse_tangent = queries_[index].lse;
      piece.extent = dual_extent(piece.extent);
    }
    for (std::size_t index = 0; index < dual.keys.size(); ++index) {
      KeyOperand& piece = dual.keys[index];
      piece.k = dual_input(piece.k, keys_[index].k, piece.extent);
      piece.v = dual_input(piece.v, keys_[index].v, signature.of_values(piece.extent));
      piece.extent = dual_extent(piece.extent);
    }
    return dual;
  }

  Input dual_input(const Input& primal, const Input& tangent, const Extent& extent) {
    const Output dual = allocate_tensors(backend_, input_dtype(), dual_extent(extent))[0];
    if (dual.present() && (!tangent.present() || extent.channels % kTangentGroup != 0))
      backend_.clear(dual.data, dual_extent(extent).elements() * size_of(dual.dtype));
    for_each_tangent_group(extent, [&](const Extent& group, int first) {
      packing_.push_back({group, primal.from_channel(first), {}, dual.from_channel(2 * first)});
      if (tangent.present())
        packing_.push_back(
            {group, tangent.from_channel(first), {}, dual.from_channel(2 * first + kTangentGroup)});
    });
    return dual.as_input();
  }

  Output dual_output(const Output& primal, const Output& tangent, const Extent& extent) {
    const Output dual = allocate_tensors(backend_, primal.dtype, dual_extent(extent))[0];
    for_each_tangent_group(extent, [&](const Extent& group, int first) {
      const Input source = dual.as_input().from_channel(2 * first);
      unpacking_.push_back({group, source, {}, primal.from_channel(first)});
      unpacking_.push_back({group, source.from_channel(kTangentGroup), {}, tangent.from_channel(first)});
    });
    return dual;
  }

  [[nodiscard]] std::vector<CheckedResult> results() const {
    std::vector<QueryOperand> pieces = lowered_.forward.queries;
    pieces.insert(pieces.end(), queries_.begin(), queries_.end());
    return results_of(lowered_.forward.signature, pieces);
  }

  [[nodiscard]] DType input_dtype() const { return backend_.working_dtype(lowered_.forward.signature.dtype); }

  Backend& backend_;
  const Problem& problem_;
  LoweredProblem lowered_;
  std::vector<QueryOperand> queries_;  ///< The tangents of each piece's q, out and lse.
  std::vector<KeyOperand> keys_;       ///< The tangents of each piece's k and v.
  std::vector<Rewrite> packing_;
  std::vector<Rewrite> unpacking_;
};

}  // namespace

void attention_jvp_on(Backend& backend, const Problem& problem, const AttentionTangents& tangents) {
  check_differentiable(problem);
  TangentPass(backend, problem, tangents).run();
}

}  // namespace braid
