#include <algorithm>

#include "base/message.h"
#include "core/lower.h"

namespace braid {
namespace {

std::vector<Ranges> lower_ranges(const std::vector<RangeMask>& masks, const Forward& forward) {
  const int samples = forward.signature.samples;
  if (masks.size() > 1 && std::ssize(masks) != samples) {
    throw InvalidArgument(message("mask: got ", masks.size(), " RangeMasks for a batch of ", samples,
                                  "; expected that many or 1"));
  }
  std::vector<Ranges> lowered;
  lowered.reserve(masks.size());
  for (const RangeMask& mask : masks)
    lowered.push_back(decode_mask(mask, total_rows(forward.queries), total_rows(forward.keys)));
  return lowered;
}

Input lower_dense_mask(const TensorView& mask, const Forward& forward) {
  check_view(mask, {"mask"});
  if (mask.dtype != DType::kBool && (!is_floating(mask.dtype) || mask.dtype == DType::kFloat64))
    throw wrong_dtype({"mask"}, mask, "expected bool, bfloat16, float16 or float32");
  const TensorView full{.rank = 4,
                        .shape = {forward.signature.samples, forward.signature.heads,
                                  total_rows(forward.queries), total_rows(forward.keys)}};
  bool fits = mask.rank == full.rank;
  for (int axis = 0; axis < mask.rank; ++axis) {
    fits = fits && (mask.shape[axis] == 1 || mask.shape[axis] == full.shape[axis]);
  }
  if (!fits) {
    throw wrong_shape({"mask"}, mask, "expected [B, H, Sq, Sk], which is ", shape_text(full),
                      ", with 1 on any axis (a [B, Sk] mask is a key_mask)");
  }
  if (full.shape[3] == 0) return {};
  return strided_mask(mask);
}

const TensorView& additive_mask_of(const Problem& problem, const Argument& derivative) {
  if (!problem.dense_mask || problem.dense_mask->dtype == DType::kBool)
    throw InvalidArgument(message(derivative, ": is given, but the problem has no additive mask"));
  return *problem.dense_mask;
}

/// A dense mask of bools that depends on the query alone is a query mask, and much faster as one.
void mask_queries_instead(Forward& forward) {
  const Input& mask = forward.dense_mask;
  const bool by_query =
      mask.present() && mask.dtype == DType::kBool && mask.channel_stride == 0 && mask.head_stride == 0;
  if (!by_query ||
      std::ranges::any_of(forward.queries, [](const QueryOperand& piece) { return piece.mask.present(); }))
    return;
  int first = 0;
  for (QueryOperand& piece : forward.queries) {
    piece.mask = mask.from_row(first);
    first += piece.extent.rows;
  }
  forward.dense_mask = {};
}

Input lower_boundaries(const TensorView& starts, const Argument& argument) {
  check_index(starts, argument);
  if (starts.rank != 1 || starts.shape[0] < 1 || starts.shape[0] > kMaxRows / 2) {
    throw wrong_shape(argument, starts, "expected [N + 1], the boundaries of up to ", kMaxRows / 2 - 1,
                      " segments");
  }
  return {.data = starts.data, .dtype = starts.dtype, .row_stride = starts.strides[0]};
}

Segmentation lower_segments(const Problem& problem, const Segments& segments) {
  if (problem.queries.size() > 1 || problem.keys.size() > 1 || !problem.ranges.empty() ||
      problem.dense_mask) {
    throw Unsupported("segments: came with several pieces, ranges or a dense mask; they take none of those");
  }
  const Input queries = lower_boundaries(segments.query_starts, {"cu_seqlens_q"});
  const Input keys = lower_boundaries(segments.key_starts, {"cu_seqlens_k"});
  const std::int64_t boundaries = segments.query_starts.shape[0];
  if (segments.key_starts.shape[0] != boundaries) {
    throw InvalidArgument(message("cu_seqlens_k: has ", segments.key_starts.shape[0],
                                  " boundaries; expected as many as cu_seqlens_q, ", boundaries));
  }
  return {queries, keys, static_cast<int>(boundaries) - 1};
}

void check_block_shapes(const BlockMask& mask, const Forward& forward) {
  const Signature& signature = forward.signature;
  const int queries = total_rows(forward.queries);
  const int query_blocks = ceil_div(queries, mask.query_block);
  const auto check = [&](const TensorView& view, const Argument& argument, int rank) {
    check_index(view, argument);
    const auto [samples, heads, lists, entries] = view.shape;
    if (view.rank != rank || (samples != 1 && samples != signature.samples) ||
        (heads != 1 && heads != signature.heads) || lists != query_blocks) {
      throw wrong_shape(argument, view, "expected [", signature.samples, " or 1, ", signature.heads,
                        " or 1, ", query_blocks, rank == 4 ? ", K]" : "]", ", for ", queries,
                        " queries in blocks of ", mask.query_block);
    }
  };
  check(mask.indices, {"mask.indices"}, 4);
  if (mask.counts) check(*mask.counts, {"mask.counts"}, 3);
  if (mask.indices.shape[3] > kMaxRows / std::max(query_blocks, 1)) {
    throw wrong_shape({"mask.indices"}, mask.indices, "at most ", kMaxRows,
                      " entries for each head are accepted");
  }
  const int keys = total_rows(forward.keys);
  if (const int key_blocks = ceil_div(keys, mask.key_block);
      mask.key_blocks.value_or(key_blocks) != key_blocks) {
    throw InvalidArgument(message("mask: is for ", mask.key_blocks.value_or(0), " blocks of ", mask.key_block,
                                  " keys, but the call's ", keys, " keys, those of past included, make ",
                                  key_blocks));
  }
}

std::optional<BlockIndices> lower_block_mask(const Problem& problem, const BlockMask& mask,
                                             const Forward& forward) {
  if (!problem.ranges.empty() || problem.dense_mask || problem.segments)
    throw Unsupported("block_mask: came with ranges, a dense mask or segments; it takes none of those");
  for (const int rows : {mask.query_block, mask.key_block}) {
    if (rows != kSmallBlock && rows != kLargeBlock)
      throw InvalidArgument(
          message("mask.block: is ", rows, "; expected ", kSmallBlock, " or ", kLargeBlock));
  }
  check_block_shapes(mask, forward);
  const Signature& signature = forward.signature;
  if (signature.samples == 0 || signature.heads == 0 || total_rows(forward.keys) == 0) return std::nullopt;

  const Input indices = strided_mask(mask.indices);
  const Input counts = mask.counts ? strided_mask(*mask.counts) : Input{};
  const bool by_sample = indices.sample_stride != 0 || counts.sample_stride != 0;
  const bool by_head = indices.head_stride != 0 || counts.head_stride != 0;
  return BlockIndices{.extent = {by_sample ? signature.samples : 1, static_cast<int>(mask.indices.shape[2]),
                                 by_head ? signature.heads : 1, static_cast<int>(mask.indices.shape[3])},
                      .indices = indices,
                      .counts = counts,
                      .query_block = mask.query_block,
                      .key_block = mask.key_block};
}

std::vector<ValueCheck> segment_checks(const Forward& forward, const Segmentation& segments) {
  static constexpr Requirement kOfQueries{"cu_seqlens_q", "ascending boundaries, from 0 to the rows of q"};
  static constexpr Requirement kOfKeys{"cu_seqlens_k", "ascending boundaries, from 0 to the rows of k"};
  const auto check = [&](const Requirement& requirement, const Input& starts, int rows) {
    return ValueCheck{.requirement = &requirement,
                      .values = starts,
                      .extent = list_extent(segments.count + 1),
                      .lowest = 0,
                      .highest = rows,
                      .must_ascend = true};
  };
  return {check(kOfQueries, segments.query_starts, total_rows(forward.queries)),
          check(kOfKeys, segments.key_starts, total_rows(forward.keys))};
}

std::vector<ValueCheck> block_checks(const Forward& forward, const BlockIndices& blocks) {
  static constexpr Requirement kOfIndices{"mask.indices", "0 to N - 1, for N blocks of keys"};
  static constexpr Requirement kOfCounts{"mask.counts", "0 to K, for lists of K entries"};
  const auto [samples, lists, heads, entries] = blocks.extent;
  return {{.requirement = &kOfCounts,
           .values = blocks.counts,
           .extent = {samples, lists, heads, blocks.counts.present() ? 1 : 0},
           .lowest = 0,
           .highest = entries},
          {.requirement = &kOfIndices,
           .values = blocks.indices,
           .extent = blocks.extent,
           .lowest = 0,
           .highest = ceil_div(total_rows(forward.keys), blocks.key_block) - 1,
           .counts = blocks.counts}};
}

int lower_reach(std::optional<std::int64_t> keys) {
  if (keys && *keys < 0)
    throw InvalidArgument(message("window: reaches ", *keys, " keys; expected 0 or more"));
  return static_cast<int>(std::min<std::int64_t>(keys.value_or(kFar), kFar));
}

}  // namespace

Ranges decode_mask(const RangeMask& mask, int queries, int keys) {
  Ranges ranges = Ranges::decode(mask.table());
  if (ranges.query_count() != queries || ranges.key_count() != keys) {
    throw InvalidArgument(message("mask: has q_len ", ranges.query_count(), " and k_len ", ranges.key_count(),
                                  ", but the call has ", queries, " queries and ", keys,
                                  " keys, those of past included"));
  }
  return ranges;
}

Input lower_row_mask(const std::optional<TensorView>& mask, const Extent& extent, const Argument& argument) {
  if (!mask) return {};
  check_view(*mask, argument);
  if (is_floating(mask->dtype))
    throw wrong_dtype(argument, *mask, "expected bool or an integer dtype (an additive mask is a 4-D mask)");
  if (mask->rank != 2 || (mask->shape[0] != 1 && mask->shape[0] != extent.samples) ||
      mask->shape[1] != extent.rows) {
    throw wrong_shape(argument, *mask, "expected [", extent.samples, ", ", extent.rows, "] or [1, ",
                      extent.rows, "]");
  }
  if (extent.rows == 0) return {};
  return {.data = mask->data,
          .dtype = mask->dtype,
          .sample_stride = stride_of(*mask, 0),
          .row_stride = mask->strides[1]};
}

Input lower_mask_tangent(const TensorView& tangent, const Problem& problem) {
  const Argument argument{"tangent of mask"};
  check_matches(tangent, argument, additive_mask_of(problem, argument));
  return strided_mask(tangent);
}

Output lower_mask_gradient(const MutableView& gradient, const Problem& problem, const Backward& backward) {
  const Argument argument{"gradient of mask"};
  const auto [samples, heads, queries, keys] = additive_mask_of(problem, argument).shape;
  check_matches(gradient, argument, DType::kFloat32, {samples, heads, queries, keys});
  if (samples * heads * queries * keys == 0) return {};
  const MutableView dense =
      MutableView::contiguous(gradient.data, gradient.dtype, {samples, heads, queries, keys});
  for (int axis = 0; axis < gradient.rank; ++axis) {
    if (stride_of(gradient, axis) != stride_of(dense, axis))
      throw InvalidArgument(message(argument, ": has gaps or axes out of order; expected contiguous memory"));
  }
  const Forward& forward = backward.forward;
  const bool is_shared = samples < forward.signature.samples || heads < forward.signature.heads ||
                         keys < total_rows(forward.keys);
  if (backward.deterministic && is_shared) {
    throw Unsupported(message(argument, ": has shape ", shape_text(gradient),
                              "; to be deterministic, expand the mask to every sample, head and key"));
  }
  return strided_mask(gradient);
}

std::vector<ValueCheck> value_checks(const Forward& forward) {
  if (forward.segments) return segment_checks(forward, *forward.segments);
  if (forward.blocks) return block_checks(forward, *forward.blocks);
  return {};
}

std::vector<CheckedResult> results_of(const Signature& signature, std::span<const QueryOperand> pieces) {
  std::vector<CheckedResult> results;
  for (const QueryOperand& piece : pieces) {
    const auto [samples, rows, heads, channels] = piece.extent;
    results.push_back({piece.out, signature.of_values(piece.extent)});
    if (piece.lse.present()) results.push_back({piece.lse, {samples, rows, heads, 1}});
  }
  return results;
}

void lower_masks(const Problem& problem, Forward& forward) {
  forward.reach = {lower_reach(problem.window.before), lower_reach(problem.window.after)};
  if (problem.causal) forward.reach.after = 0;
  forward.ranges = lower_ranges(problem.ranges, forward);
  if (problem.dense_mask) forward.dense_mask = lower_dense_mask(*problem.dense_mask, forward);
  mask_queries_instead(forward);
  if (problem.segments) forward.segments = lower_segments(problem, *problem.segments);
  if (problem.block_mask) forward.blocks = lower_block_mask(problem, *problem.block_mask, forward);
}

}  // namespace braid
