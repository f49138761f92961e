// Stores a warp's rows of a finished tile.
#pragma once

#include "cuda/sm90/forward/shared.cuh"

namespace braid::sm90::forward {

__device__ __forceinline__ void store_lse(const Assignment& assignment, int first_row, int channel,
                                          const float (&lse)[cuda::kLaneRows]) {
  if (assignment.lse == nullptr || ptx::fresh_lane_index() % cuda::kQuadLanes != 0) return;
#pragma unroll
  for (int index = 0; index < cuda::kLaneRows; ++index) {
    const int row = first_row + cuda::warp_row(index);
    if (assignment.live.has(row)) assignment.lse[row * assignment.lse_row_stride + channel] = lse[index];
  }
}

/// A mean of finite values leaves their range only by rounding, so it is clamped. x + 0 * x first turns a
/// true infinity into NaN, which survives that.
template <typename Element, int kChannels>
__device__ __forceinline__ void store_output(const Assignment& assignment, int first_row, int head_dim,
                                             const cuda::Accumulator<kChannels>& output,
                                             Outbox<Element>& outbox) {
  store_rows(assignment.out, assignment.live, first_row, head_dim, output, outbox, [](float low, float high) {
    return ptx::pack_finite<Element>(fmaf(low, 0, low), fmaf(high, 0, high));
  });
}

}  // namespace braid::sm90::forward
