// Stores a warp's rows of a result. Warps need nothing from each other here.
#pragma once

#include "cuda/sm90/tile.cuh"

namespace braid::sm90 {

template <typename Element>
using Outbox = SharedTile<Element, kWarpRows, kBoxChannels>;

/// Where a tile's rows go.
struct RowTarget {
  std::byte* first;
  std::int64_t row_bytes;

  template <typename Element>
  __device__ static RowTarget of(const Output& tensor, Site site) {
    return {reinterpret_cast<std::byte*>(tensor.at<Element>(site)),
            tensor.row_stride * std::int64_t{sizeof(Element)}};
  }
};

/// The rows pass through the warp's outbox, 64 channels at a time, to leave as whole cache lines. Unlike a
/// TMA store, this can leave out any row, so a tile may end anywhere in its piece. `pack` rounds two
/// channels.
template <typename Element, int kChannels, typename Pack>
__device__ __forceinline__ void store_rows(const RowTarget& tile, const plan::Bits& wanted, int first_row,
                                           int head_dim, const cuda::Accumulator<kChannels>& rows,
                                           Outbox<Element>& outbox, Pack pack) {
  constexpr int kChunk = sizeof(uint4) / sizeof(Element);
  constexpr int kRowLanes = kBoxChannels / kChunk;
  constexpr int kRowsAtOnce = cuda::kWarpSize / kRowLanes;

  const int lane = ptx::fresh_lane_index();
  const int lane_row = lane / kRowLanes;
  const int lane_channel = lane % kRowLanes * kChunk;
  const std::uint32_t stored =
      wanted.words[first_row / plan::kWordBits] >> (first_row % plan::kWordBits + lane_row);
  const std::int64_t row_bytes = tile.row_bytes;
  // NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): callers check, by a vote that it cannot follow.
  std::byte* const target = tile.first + (first_row + lane_row) * row_bytes + lane_channel * sizeof(Element);

#pragma unroll
  for (int box = 0; box < kChannels; box += kBoxChannels) {
#pragma unroll
    for (int channel = 0; channel < kBoxChannels; channel += 16)
      ptx::store_fragment(outbox.fragment_at(lane, 0, channel), rows.fragment((box + channel) / 16, pack));
    __syncwarp();
#pragma unroll
    for (int row = 0; row < kWarpRows; row += kRowsAtOnce) {
      const uint4 chunk = reinterpret_cast<const uint4&>(outbox.at(row + lane_row, lane_channel));
      ptx::store_if((stored >> row & 1) != 0 && box + lane_channel < head_dim,
                    target + row * row_bytes + box * sizeof(Element), chunk);
    }
    __syncwarp();
  }
}

}  // namespace braid::sm90
