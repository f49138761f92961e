#include "cuda/attention/forward/params.h"

#include <cmath>

#include "cuda/norm_rope/norm_rope.h"
#include "cuda/tile/tiling.h"

namespace braid::cuda {

bool scales_first(const Forward& problem) {
  const bool folds_sign = prepares_queries(problem.signature) && !problem.has_tangents;
  return problem.is_additive() || (problem.scale <= 0 && !folds_sign);
}

ForwardParams make_forward_params(const Forward& problem, const plan::Plan& plan) {
  const Signature& signature = problem.signature;
  const float late_scale = scales_first(problem) ? 1 : problem.scale;
  return {.plan = plan,
          .heads_per_key_head = signature.heads / signature.key_heads,
          .head_dim = signature.head_dim,
          .value_dim = signature.value_dim,
          .query_sign = late_scale == 0 ? 0 : std::copysign(1.0F, late_scale),
          .scale = SoftmaxScale::of(late_scale == 0 ? 1 : std::abs(late_scale)),
          .scales_first = scales_first(problem),
          .keeps_remainders = problem.keeps_remainders,
          .logit_scale = problem.scale,
          .key_count = static_cast<float>(total_rows(problem.keys)),
          .softcap = Softcap::of(problem),
          .round = problem.round};
}

QueryInfo make_query_info(const QueryOperand& piece, Queue& queue) {
  return {.transform = piece.transform,
          .moments = measure_across_heads(piece.q, piece.extent, piece.transform, queue),
          .rows = piece.extent.rows,
          .two_row_layout = two_row_layout(piece.transform),
          .out = piece.out,
          .lse = piece.lse,
          .mask = piece.mask};
}

}  // namespace braid::cuda
