// Changes to the scores between Q K^T and masking.
#pragma once

#include "cuda/attention/forward/params.h"
#include "cuda/tile/accumulator.cuh"

namespace braid::cuda {

/// Turns infinite scores into NaN, by x + 0 * x. Call it before adding a dense mask, after which a score that
/// overflowed to -inf would look masked.
template <int kColumns>
__device__ __forceinline__ void expose_overflow(Accumulator<kColumns>& scores) {
  scores.for_each([](float& score, int /*row*/, int /*index*/) { score = fmaf(score, 0, score); });
}

/// Scales the scores, and adds to each column its bias from shared memory.
template <int kColumns>
__device__ __forceinline__ void add_key_biases(Accumulator<kColumns>& scores, float scale,
                                               const float (&biases)[kColumns]) {
  const auto* const pairs = reinterpret_cast<const float2*>(biases + scores.first_column());
#pragma unroll
  for (int index = 0; index < kColumns / 8; ++index) {
    const float2 pair = pairs[index * kQuadLanes];
    scores.with_four(index, [&](float4& four) {
      four = {fmaf(four.x, scale, pair.x), fmaf(four.y, scale, pair.y), fmaf(four.z, scale, pair.x),
              fmaf(four.w, scale, pair.y)};
    });
  }
}

/// Applies the softcap, and then the scale if `scales_first`.
template <int kColumns>
__device__ __forceinline__ void change_scores(Accumulator<kColumns>& scores, const ForwardParams& params) {
  if (params.softcap.present())
    scores.for_each([&](float& score, int /*row*/, int /*index*/) { params.softcap.apply(score); });
  if (params.scales_first) scores.scale_rows({params.logit_scale, params.logit_scale});
}

}  // namespace braid::cuda
