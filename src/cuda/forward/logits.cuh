// What comes between the scores and their masks.
#pragma once

#include "cuda/accumulator.cuh"
#include "cuda/forward/params.h"

namespace braid::cuda {

/// Does nothing unless `params.changes_scores()`.
template <int kColumns>
__device__ __forceinline__ void change_scores(Accumulator<kColumns>& scores, const ForwardParams& params) {
  if (params.softcap.present())
    scores.for_each([&](float& score, int /*row*/, int /*index*/) { params.softcap.apply(score); });
  if (params.scales_first) scores.scale_rows({params.logit_scale, params.logit_scale});
}

}  // namespace braid::cuda
