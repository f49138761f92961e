// Tiles in shared memory.
#pragma once

#include "cuda/tile/accumulator.cuh"
#include "cuda/tile/tiling.h"
#include "plan/bits.h"

namespace braid::cuda {

/// TMA's 128-byte swizzle: the tile is cut into boxes 128 bytes wide, in which the index of each 16-byte
/// chunk is XORed with row % 8, so that a column of chunks has no bank conflicts.
template <typename ElementType, int kRowCount, int kChannels>
class alignas(1024) SwizzledTile {
 public:
  using Element = ElementType;

  static constexpr int kRows = kRowCount;
  static constexpr int kChunk = sizeof(uint4) / sizeof(Element);
  static constexpr int kBoxWidth = kBoxRowBytes / sizeof(Element);
  static constexpr int kBoxes = ceil_div(kChannels, kBoxWidth);
  static constexpr int kBoxBytes = kRows * kBoxRowBytes;
  static constexpr int kWidth = kBoxes * kBoxWidth;  ///< The channels, and the rest of the last box.

  __device__ Element& at(unsigned row, unsigned channel) {
    return boxes_[channel / kBoxWidth][row][(channel % kBoxWidth) ^ (row % kSwizzleRows * kChunk)];
  }

  /// The address that a lane passes to ldmatrix or stmatrix for the fragment at (row, channel).
  __device__ Element* fragment_at(int lane, int row, int channel) {
    return &at(row + lane % 16, channel + lane / 16 * kChunk);
  }

  /// A warp stores a fragment of an accumulator.
  __device__ void store(const ptx::Fragment& fragment, int lane, int row, int channel) {
    const auto [a, b, c, d] = fragment.registers;
    if constexpr (sizeof(Element) == sizeof(float)) {
      *reinterpret_cast<uint2*>(pair_at(lane, row, channel)) = {a, c};
      *reinterpret_cast<uint2*>(pair_at(lane, row + 8, channel)) = {b, d};
    } else if constexpr (ptx::kHasHopperInstructions) {
      ptx::store_fragment(fragment_at(lane, row, channel), fragment);
    } else {
#pragma unroll
      for (int part = 0; part < 4; ++part)
        *reinterpret_cast<std::uint32_t*>(pair_at(lane, row + part % 2 * 8, channel + part / 2 * 8)) =
            fragment.registers[part];
    }
  }

  /// The inverse of `store`.
  __device__ ptx::Fragment load(int lane, int row, int channel) {
    if constexpr (sizeof(Element) == sizeof(float)) {
      const auto [a, c] = *reinterpret_cast<const uint2*>(pair_at(lane, row, channel));
      const auto [b, d] = *reinterpret_cast<const uint2*>(pair_at(lane, row + 8, channel));
      return {a, b, c, d};
    } else {
      return ptx::load_fragment(ptx::shared_address(fragment_at(lane, row, channel)));
    }
  }

  /// A warp loads its 16 rows, as the A operand of an MMA.
  __device__ __forceinline__ void load_rows(Operand<Element, kChannels>& rows, int first_row) {
    const int lane = ptx::fresh_lane_index();
#pragma unroll
    for (int channel = 0; channel < kChannels; channel += kFragmentDepth<Element>)
      rows.fragments[channel / kFragmentDepth<Element>] = load(lane, first_row, channel);
  }

  /// A warp zeroes these rows. The proxy fence orders all its writes to the tile before later wgmma and TMA.
  __device__ void clear_rows(const plan::Bits& rows) {
    const int lane = ptx::fresh_lane_index();
#pragma unroll
    for (int word = 0; word < kRows / plan::kWordBits; ++word) {
      if ((rows.words[word] >> lane & 1) == 0) continue;
#pragma unroll 4
      for (int channel = 0; channel < kChannels; channel += kChunk) {
        reinterpret_cast<uint4&>(at(word * plan::kWordBits + lane, channel)) = {};
      }
    }
    if constexpr (ptx::kHasHopperInstructions) ptx::fence_async_proxy();
  }

 protected:
  Element boxes_[kBoxes][kRows][kBoxWidth];

 private:
  /// A lane's two adjacent elements in the 8 x 8 accumulator fragment at (row, channel).
  __device__ Element* pair_at(int lane, int row, int channel) {
    return &at(row + lane / kQuadLanes, channel + lane % kQuadLanes * 2);
  }
};

/// Some rows of one head, in global memory.
template <typename Byte>
struct HeadRows {
  Byte* first;
  std::int64_t row_bytes;

  template <typename Element, typename Void>
  __device__ static HeadRows of(const BasicStrided<Void>& tensor, Site site) {
    return {reinterpret_cast<Byte*>(tensor.template at<Element>(site)),
            tensor.row_stride * std::int64_t{sizeof(Element)}};
  }
};

using RowSource = HeadRows<const std::byte>;
using RowTarget = HeadRows<std::byte>;

}  // namespace braid::cuda
