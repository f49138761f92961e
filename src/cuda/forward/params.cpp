#include "cuda/forward/params.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numbers>

#include "cuda/rowwise/rowwise.h"
#include "cuda/tiling.h"

namespace braid::cuda {
namespace {

bool vanishes(float scale) { return std::abs(scale) < FLT_MIN; }

/// How many times a weight may double before the reference has to move. fp16 needs room below for faint
/// weights, and in fp32 the rounding of a large exponent would show.
int headroom(DType dtype) {
  if (dtype == DType::kFloat32) return 6;
  return dtype == DType::kFloat16 ? 11 : 15;
}

SoftmaxScale softmax_scale(const Forward& problem, float signed_scale) {
  // Weights run up to 2^highest. In fp16 they must stay in range. Otherwise range is no concern, but large
  // values must not overflow the output.
  const DType dtype = problem.signature.dtype;
  const int highest = dtype == DType::kFloat16 ? 15 : safe_weight_exponent(problem);
  const float scale = vanishes(signed_scale) ? 1 : std::abs(signed_scale);
  return {.natural = scale,
          .log2 = static_cast<float>(scale * std::numbers::log2e),
          .reference_exponent = static_cast<float>(highest - headroom(dtype)),
          .sum_limit = std::ldexp(1.0F, highest)};
}

}  // namespace

bool scales_first(const Forward& problem) {
  return problem.is_additive() || (problem.scale < FLT_MIN && !prepares_queries(problem.signature));
}

ForwardParams make_forward_params(const Forward& problem, const plan::Plan& plan) {
  const Signature& signature = problem.signature;
  const float late_scale = scales_first(problem) ? 1 : problem.scale;
  return {.plan = plan,
          .heads_per_key_head = signature.heads / signature.key_heads,
          .head_dim = signature.head_dim,
          .value_dim = signature.value_dim,
          .query_sign = vanishes(late_scale) ? 0 : std::copysign(1.0F, late_scale),
          .scale = softmax_scale(problem, late_scale),
          .scales_first = scales_first(problem),
          .keeps_remainders = problem.keeps_remainders,
          .logit_scale = problem.scale,
          .softcap = Softcap::of(problem),
          .round = problem.round};
}

QueryFacts gather_facts(const QueryOperand& piece, Queue& queue) {
  return {.transform = piece.transform,
          .moments = measure_across_heads(piece.q, piece.extent, piece.transform, queue),
          .rows = piece.extent.rows,
          .twin_layout = twin_layout(piece.transform),
          .out = piece.out,
          .lse = piece.lse,
          .mask = piece.mask};
}

int count_query_tiles(const Forward& problem, int tile_rows) {
  int tiles = problem.segments ? problem.segments->count + 2 : 0;
  for (const QueryOperand& piece : problem.queries) tiles += ceil_div(piece.extent.rows, tile_rows);
  return std::min(tiles, total_rows(problem.queries)) * problem.signature.heads * problem.signature.samples;
}

}  // namespace braid::cuda
