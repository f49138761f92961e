#include "cuda/sm90/forward.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <numbers>

#include "common/message.h"
#include "common/weights.h"
#include "cuda/rowwise/rowwise.h"
#include "cuda/sm90/config.h"
#include "cuda/sm90/params.h"
#include "cuda/survey.h"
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

decltype(Params::queries) query_table(const Forward& problem, cuda::Queue& queue) {
  std::vector<QuerySource> sources;
  sources.reserve(problem.queries.size());
  for (const QueryOperand& piece : problem.queries) {
    sources.push_back(
        {.q = make_map(piece.q, piece.extent, kTileRows),
         .facts = {.transform = piece.transform,
                   .moments = cuda::measure_across_heads(piece.q, piece.extent, piece.transform, queue),
                   .rows = piece.extent.rows,
                   .out = piece.out,
                   .lse = piece.lse,
                   .mask = piece.mask}});
  }
  return {sources, queue};
}

decltype(Params::keys) key_table(const Forward& problem, cuda::Queue& queue) {
  std::vector<KeySource> sources;
  sources.reserve(problem.keys.size());
  for (const KeyOperand& piece : problem.keys) {
    sources.push_back(
        {make_map(piece.k, piece.extent, kStepKeys), make_map(piece.v, piece.extent, kStepKeys)});
  }
  return {sources, queue};
}

bool vanishes(float scale) { return std::abs(scale) < FLT_MIN; }

SoftmaxScale softmax_scale(const Forward& problem, float signed_scale) {
  // Weights run from 2^exponent, at the reference, up to 2^highest. In fp16 they must stay in range, with
  // room below for faint ones. In bf16 range is no concern, but large values must not overflow the output.
  const bool half = problem.signature.dtype == DType::kFloat16;
  const int highest = half ? 15 : safe_weight_exponent(problem);
  const int exponent = highest - (half ? 11 : 15);
  const float scale = vanishes(signed_scale) ? 1 : std::abs(signed_scale);
  return {.natural = scale,
          .log2 = static_cast<float>(scale * std::numbers::log2e),
          .reference_exponent = static_cast<float>(exponent),
          .sum_limit = std::ldexp(1.0F, highest)};
}

/// The host cannot count the tiles of segments. Blocks that find none leave at once.
int count_blocks(const Forward& problem, int processors) {
  if (problem.segments) return processors;
  int tiles = 0;
  for (const QueryOperand& piece : problem.queries) tiles += ceil_div(piece.extent.rows, kTileRows);
  return std::min(tiles * problem.signature.heads * problem.signature.samples, processors);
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
  const int blocks = count_blocks(problem, queue.attribute(cudaDevAttrMultiProcessorCount));
  const plan::Survey survey = plan::make_plan(problem, kTileRows, blocks, queue);
  const bool is_additive = problem.dense_mask.present() && problem.dense_mask.dtype != DType::kBool;
  const float late_scale = is_additive ? 1 : problem.scale;
  const Params params{.queries = query_table(problem, queue),
                      .keys = key_table(problem, queue),
                      .plan = survey.plan,
                      .claimed = survey.plan.is_open ? nullptr : cuda::run_survey(survey, queue),
                      .is_self_contained = survey.plan.is_self_contained() &&
                                           problem.queries.size() <= kShortQueries &&
                                           problem.keys.size() <= kShortKeys,
                      .heads_per_key_head = signature.heads / signature.key_heads,
                      .head_dim = signature.head_dim,
                      .query_sign = vanishes(late_scale) ? 0 : std::copysign(1.0F, late_scale),
                      .scale = softmax_scale(problem, late_scale),
                      .is_additive = is_additive,
                      .logit_scale = problem.scale};
  launch_forward(params, signature.dtype, tile_channels(signature), blocks, queue);
}

}  // namespace braid::sm90
