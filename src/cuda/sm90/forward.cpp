#include "cuda/sm90/forward.h"

#include <array>
#include <cfloat>
#include <cmath>
#include <numbers>

#include "common/message.h"
#include "common/weights.h"
#include "cuda/rowwise/rowwise.h"
#include "cuda/sm90/config.h"
#include "cuda/sm90/params.h"
#include "plan/planner.h"

namespace braid::sm90 {
namespace {

int tile_channels(const Signature& signature) { return round_up(signature.head_dim, kBoxChannels); }

/// Describes a tensor to TMA. A tensor with no rows is never fetched, and gets a blank map.
CUtensorMap make_map(const Input& tensor, const Extent& extent, int box_rows) {
  static const auto kEncode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      cuda::find_driver_function("cuTensorMapEncodeTiled"));
  CUtensorMap map{};
  if (extent.rows == 0) return map;
  const auto size = [](std::int64_t count) { return static_cast<cuuint64_t>(count); };
  const auto bytes = [&](std::int64_t stride) { return size(stride * size_of(tensor.dtype)); };
  const std::array sizes{size(extent.channels), size(extent.rows), size(extent.heads), size(extent.samples)};
  const std::array strides{bytes(tensor.row_stride), bytes(tensor.head_stride), bytes(tensor.sample_stride)};
  const std::array<cuuint32_t, 4> box{kBoxChannels, static_cast<cuuint32_t>(box_rows), 1, 1};
  const std::array<cuuint32_t, 4> steps{1, 1, 1, 1};
  cuda::check(kEncode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes.size(), const_cast<void*>(tensor.data),
                      sizes.data(), strides.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
              "describe a tensor");
  return map;
}

cuda::Table<QuerySource> query_table(const Forward& problem, cuda::Queue& queue) {
  std::vector<QuerySource> sources;
  sources.reserve(problem.queries.size());
  for (const QueryOperand& piece : problem.queries) {
    sources.push_back(
        {.q = make_map(piece.q, piece.extent, kTileRows),
         .facts = {.transform = piece.transform,
                   .moments = cuda::measure_across_heads(piece.q, piece.extent, piece.transform, queue),
                   .rows = piece.extent.rows,
                   .out = piece.out,
                   .lse = piece.lse}});
  }
  return {sources, queue};
}

cuda::Table<KeySource> key_table(const Forward& problem, cuda::Queue& queue) {
  std::vector<KeySource> sources;
  sources.reserve(problem.keys.size());
  for (const KeyOperand& piece : problem.keys) {
    sources.push_back(
        {make_map(piece.k, piece.extent, kStepKeys), make_map(piece.v, piece.extent, kStepKeys)});
  }
  return {sources, queue};
}

bool scale_vanishes(const Forward& problem) { return std::abs(problem.scale) < FLT_MIN; }

SoftmaxScale softmax_scale(const Forward& problem) {
  // Weights run from 2^exponent, at the reference, up to 2^highest. In fp16 they must stay in range, with
  // room below for faint ones. In bf16 range is no concern, but large values must not overflow the output.
  const bool half = problem.signature.dtype == DType::kFloat16;
  const int highest = half ? 15 : safe_weight_exponent(problem);
  const int exponent = highest - (half ? 11 : 15);
  const float scale = scale_vanishes(problem) ? 1 : std::abs(problem.scale);
  return {.natural = scale,
          .log2 = static_cast<float>(scale * std::numbers::log2e),
          .reference_exponent = static_cast<float>(exponent),
          .sum_limit = std::ldexp(1.0F, highest)};
}

}  // namespace

void require_support(const Signature& signature) {
  if (signature.dtype == DType::kFloat32) {
    throw Unsupported(
        "q: is float32, but on the GPU Braid takes bfloat16 or float16; cast it or use autocast");
  }
  if (signature.head_dim > 128 || signature.head_dim % 8 != 0) {
    throw Unsupported(message("q: has head dim ", signature.head_dim,
                              ", but on the GPU Braid takes multiples of 8 up to 128"));
  }
}

std::string describe(const Signature& signature) {
  return message("sm_90a wgmma, tiles of ", kTileRows, " queries x ", kStepKeys, " keys x ",
                 tile_channels(signature), " channels");
}

void attend(const Forward& problem, cuda::Queue& queue) {
  const Signature& signature = problem.signature;
  const plan::Plan plan =
      plan::plan_dense(plan::rows_of(problem.queries), plan::rows_of(problem.keys), kTileRows);
  const Params params{.queries = query_table(problem, queue),
                      .keys = key_table(problem, queue),
                      .bands = {plan.bands, queue},
                      .spans = {plan.spans, queue},
                      .tile_count = plan.tile_count,
                      .work_count = plan.tile_count * signature.heads * signature.samples,
                      .heads = signature.heads,
                      .heads_per_key_head = signature.heads / signature.key_heads,
                      .head_dim = signature.head_dim,
                      .query_sign = scale_vanishes(problem) ? 0 : std::copysign(1.0F, problem.scale),
                      .scale = softmax_scale(problem)};
  launch_forward(params, signature.dtype, tile_channels(signature), queue);
}

}  // namespace braid::sm90
