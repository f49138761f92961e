// Stores a warp's rows of a finished tile. Warps need nothing from each other here.
#pragma once

#include "cuda/sm90/shared.cuh"

namespace braid::sm90 {

__device__ __forceinline__ void store_lse(const Assignment& assignment, int first_row,
                                          const float (&lse)[cuda::kLaneRows]) {
  if (assignment.lse == nullptr || ptx::fresh_lane_index() % cuda::kQuadLanes != 0) return;
#pragma unroll
  for (int index = 0; index < cuda::kLaneRows; ++index) {
    const int row = first_row + cuda::warp_row(index);
    if (assignment.live.has(row)) assignment.lse[row * assignment.lse_row_stride] = lse[index];
  }
}

/// The rows pass through the warp's outbox, 64 channels at a time, to leave as whole cache lines. Unlike a
/// TMA store, this can leave out any row, so a tile may end anywhere in its piece.
template <typename Element, int kChannels>
__device__ __forceinline__ void store_output(const Assignment& assignment, int first_row, int head_dim,
                                             const cuda::Accumulator<kChannels>& output,
                                             SharedTile<Element, kWarpRows, kBoxChannels>& outbox) {
  constexpr int kChunk = sizeof(uint4) / sizeof(Element);
  constexpr int kRowLanes = kBoxChannels / kChunk;
  constexpr int kRowsAtOnce = cuda::kWarpSize / kRowLanes;

  // A mean of finite values leaves their range only by rounding, so it is clamped. x + 0 * x first turns a
  // true infinity into NaN, which survives that.
  const auto pack = [](float low, float high) {
    return ptx::pack_finite<Element>(fmaf(low, 0, low), fmaf(high, 0, high));
  };

  const int lane = ptx::fresh_lane_index();
  const int lane_row = lane / kRowLanes;
  const int lane_channel = lane % kRowLanes * kChunk;
  const std::uint32_t live =
      assignment.live.words[first_row / plan::kWordBits] >> (first_row % plan::kWordBits + lane_row);
  const std::int64_t row_bytes = assignment.out_row_bytes;
  std::byte* const target =
      assignment.out + (first_row + lane_row) * row_bytes + lane_channel * sizeof(Element);

#pragma unroll
  for (int box = 0; box < kChannels; box += kBoxChannels) {
#pragma unroll
    for (int channel = 0; channel < kBoxChannels; channel += 16) {
      ptx::store_fragment(&outbox.at(lane % 16, channel + lane / 16 * 8),
                          output.fragment((box + channel) / 16, pack));
    }
    __syncwarp();
#pragma unroll
    for (int row = 0; row < kWarpRows; row += kRowsAtOnce) {
      const uint4 chunk = reinterpret_cast<const uint4&>(outbox.at(row + lane_row, lane_channel));
      ptx::store_if((live >> row & 1) != 0 && box + lane_channel < head_dim,
                    target + row * row_bytes + box * sizeof(Element), chunk);
    }
    __syncwarp();
  }
}

}  // namespace braid::sm90
