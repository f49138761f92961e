#include "core/sparse_slices.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/workspace.h"

namespace braid {
namespace {

/// Narrows the tensors of one piece to a slice.
template <typename... Tensors>
void narrow(Extent& extent, const Signature& slice, Site first, int heads, int step, Tensors&... tensors) {
  extent = {slice.samples, ceil_div(std::max(extent.rows - first.row, 0), step), heads, extent.channels};
  if (extent.rows > 0) ((tensors = tensors.from_site(first), tensors.row_stride *= step), ...);
}

template <typename Operand>
void drop_empty(std::vector<Operand>& pieces) {
  std::erase_if(pieces, [](const Operand& piece) { return piece.extent.rows == 0; });
}

void narrow_queries(SparseProblem& slice, Site first, int step) {
  for_each_query_piece(slice, [&](QueryOperand& piece) {
    narrow(piece.extent, slice.signature, first, slice.signature.heads, step, piece.q, piece.out, piece.lse,
           piece.mask);
  });
  drop_empty(slice.queries);
  drop_empty(slice.dense_queries);
}

void narrow_keys(SparseProblem& slice, Site first, int step) {
  for_each_key_piece(slice, [&](KeyOperand& piece) {
    narrow(piece.extent, slice.signature, first, slice.signature.key_heads, step, piece.k, piece.v,
           piece.mask, piece.shift.cos, piece.shift.sin);
  });
  drop_empty(slice.keys);
  drop_empty(slice.dense_keys);
}

/// The slice that begins at this site of the queries.
SparseProblem slice_queries(SparseProblem problem, const Slicing& slicing, Site first) {
  Signature& signature = problem.signature;
  const int group = signature.heads / signature.key_heads;
  const int first_key_head = first.head / group;
  signature.samples = slicing.samples;
  signature.key_heads = std::min(slicing.key_heads, signature.key_heads - first_key_head);
  signature.heads = signature.key_heads * std::min(slicing.group_heads, group - first.head % group);
  narrow_queries(problem, first, slicing.query_slices);
  narrow_keys(problem, {.sample = first.sample, .head = first_key_head}, 1);
  return problem;
}

SparseProblem largest_slice(const SparseProblem& problem, const Slicing& slicing) {
  return slice_keys(slice_queries(problem, slicing, {}), {0, slicing.key_slices});
}

int all_queries(const SparseProblem& slice) {
  return total_rows(slice.queries) + total_rows(slice.dense_queries);
}
int all_keys(const SparseProblem& slice) { return total_rows(slice.keys) + total_rows(slice.dense_keys); }

/// The copies that a slice holds beside its stages' memory: repacked operands, the results of each slice of
/// the keys, and what attention to or from dense rows copies of the keys.
std::size_t copied_bytes(const Backend& backend, const SparseProblem& slice, int key_slices) {
  const Signature& signature = slice.signature;
  const auto bytes_of = [&](DType dtype, const Extent& extent) -> std::size_t {
    return extent.positions() * extent.heads * padded_channels(backend, extent.channels) * size_of(dtype);
  };
  const auto if_repacked = [&](const Input& tensor, const Extent& extent) {
    return is_usable(backend, tensor, extent) ? 0 : bytes_of(tensor.dtype, extent);
  };
  std::size_t bytes = 0;
  for_each_query_piece(slice, [&](const QueryOperand& piece) {
    const Extent out = signature.of_values(piece.extent);
    bytes += if_repacked(piece.q, piece.extent);
    if (key_slices > 1) {
      bytes += key_slices * bytes_of(signature.dtype, out) +
               (key_slices + 1) * sizeof(float) * out.positions() * out.heads;
    }
    if (key_slices == 1 || out.channels % backend.channel_multiple() != 0)
      bytes += if_repacked(piece.out.as_input(), out);
  });
  for_each_key_piece(slice, [&](const KeyOperand& piece) {
    bytes += piece.shift.is_identity() ? if_repacked(piece.k, piece.extent)
                                       : bytes_of(repacked_key_dtype(backend, piece), piece.extent);
    bytes += if_repacked(piece.v, signature.of_values(piece.extent));
  });

  Signature exact = signature;
  exact.precision = Precision::kExact;
  const int probes = ceil_div(total_rows(slice.queries), sparse::kBlockRows);
  const std::size_t of_head =
      backend.key_copy_bytes(exact, total_rows(slice.dense_queries)) * all_keys(slice) +
      backend.key_copy_bytes(exact, probes) * total_rows(slice.dense_keys);
  return bytes + of_head * signature.key_heads * signature.samples;
}

std::size_t least_bytes(const Backend& backend, const SparseProblem& problem, const Slicing& slicing) {
  const SparseProblem slice = largest_slice(problem, slicing);
  const sparse::Sample sizes = sizes_of(slice);
  return copied_bytes(backend, slice, slicing.key_slices) + sample_bytes(backend, sizes) +
         least_batch_bytes(backend, sizes);
}

/// The next larger number of slices.
int more(int slices) { return slices + ceil_div(slices, 4); }

/// The next smaller size of equal shares of `count`.
int fewer(int size, int count) { return ceil_div(count, ceil_div(count, size - 1)); }

}  // namespace

Slicing choose_slicing(const Backend& backend, const SparseProblem& problem, std::size_t room) {
  const Signature& signature = problem.signature;
  const int group = signature.heads / signature.key_heads;
  const auto bytes_for = [&](const Slicing& slicing) { return least_bytes(backend, problem, slicing); };

  Slicing slicing{.samples = signature.samples, .key_heads = signature.key_heads, .group_heads = group};
  const bool copies = copied_bytes(backend, problem, 1) > 0;
  if (!copies && bytes_for(slicing) <= room) return slicing;

  slicing.samples = 1;
  while (bytes_for(slicing) > room) {
    if (slicing.key_heads > 1) {
      slicing.key_heads = fewer(slicing.key_heads, signature.key_heads);
      continue;
    }
    std::vector<Slicing> finer;
    if (slicing.group_heads > 1) finer.emplace_back(slicing).group_heads = fewer(slicing.group_heads, group);
    if (all_queries(problem) / slicing.query_slices > sparse::kBlockRows)
      finer.emplace_back(slicing).query_slices = more(slicing.query_slices);
    if (all_keys(problem) / more(slicing.key_slices) >= sparse::kMinKeys)
      finer.emplace_back(slicing).key_slices = more(slicing.key_slices);
    if (finer.empty()) break;
    slicing = std::ranges::min(finer, {}, bytes_for);
  }
  return slicing;
}

BatchShape choose_batches(const Backend& backend, const SparseProblem& problem, const Slicing& slicing,
                          std::size_t room) {
  const SparseProblem slice = largest_slice(problem, slicing);
  const sparse::Sample sizes = sizes_of(slice);
  const std::size_t taken = copied_bytes(backend, slice, slicing.key_slices) + sample_bytes(backend, sizes);
  return choose_batch_shape(backend, sizes, room - std::min(room, taken));
}

void for_each_query_slice(const SparseProblem& problem, const Slicing& slicing,
                          const std::function<void(SparseProblem)>& visit) {
  const Signature& signature = problem.signature;
  for (int sample = 0; sample < signature.samples; sample += slicing.samples) {
    for (int head = 0; head < signature.heads;) {
      int heads = 0;
      for (int row = 0; row < slicing.query_slices; ++row) {
        SparseProblem slice = slice_queries(problem, slicing, {sample, row, head});
        heads = slice.signature.heads;
        if (all_queries(slice) > 0) visit(std::move(slice));
      }
      head += heads;
    }
  }
}

SparseProblem slice_keys(SparseProblem problem, RowSlice rows) {
  narrow_keys(problem, {.row = rows.first}, rows.step);
  return problem;
}

}  // namespace braid
