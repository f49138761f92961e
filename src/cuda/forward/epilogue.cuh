// Stores a warp's rows of a finished tile.
#pragma once

#include "cuda/forward/assignment.cuh"
#include "cuda/outbox.cuh"
#include "cuda/softmax.cuh"

namespace braid::cuda {

__device__ __forceinline__ void store_lse(const QueryAssignment& assignment, int first_row,
                                          const Tally (&tallies)[kLaneRows], const SoftmaxScale& scale,
                                          bool keeps_remainders) {
  if (assignment.lse == nullptr || ptx::fresh_lane_index() % kQuadLanes != 0) return;
#pragma unroll
  for (int index = 0; index < kLaneRows; ++index) {
    const int row = first_row + warp_row(index);
    if (!assignment.live.has(row)) continue;
    float* const target = assignment.lse + row * assignment.lse_row_stride;
    target[0] = tallies[index].lse(scale);
    if (keeps_remainders) target[1] = tallies[index].remainder(scale);
  }
}

/// A mean of finite values leaves their range only by rounding.
template <typename Element, int kChannels>
__device__ __forceinline__ void store_output(const QueryAssignment& assignment, int first_row, int channels,
                                             const Accumulator<kChannels>& output, Outbox<Element>& outbox) {
  store_rows<Rounding::kClamped>(assignment.out, assignment.live, first_row, channels, output, outbox);
}

}  // namespace braid::cuda
