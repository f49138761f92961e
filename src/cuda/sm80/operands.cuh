// Fragment loaders for mma.sync. Each returns the fragment at (outer, depth): `outer` is the M index of the
// left (A) operand or the N index of the right (B), and `depth` is K. A B fragment is two n8 halves.
#pragma once

#include "cuda/tile/swizzled_tile.cuh"

namespace braid::sm80 {

enum class Side : std::uint8_t { kLeft, kRight };

/// The axis of a tile that is the GEMM's K dimension.
enum class Depth : std::uint8_t { kChannels, kRows };

__device__ __forceinline__ uint2 half_of(const ptx::Fragment& right, int half) {
  return {right.registers[2 * half], right.registers[2 * half + 1]};
}

/// A tile in shared memory, from (first_row, first_channel) on. `first_channel` must share no bit with the
/// channel offsets asked for, so that each fragment's address is the lane's base ^ constant + constant.
template <Side kSide, Depth kDepth, typename Tile>
class SharedOperand {
 public:
  __device__ SharedOperand(Tile& tile, int first_row, int first_channel) {
    const int lane = ptx::fresh_lane_index();
    if constexpr (kGathers) {
      address_ = ptx::shared_address(
          &tile.at(first_row + lane % cuda::kQuadLanes * 2, first_channel + lane / cuda::kQuadLanes));
    } else {
      const int lower = kRowsFirst ? lane / 8 % 2 : lane / 16;
      const int right = kRowsFirst ? lane / 16 : lane / 8 % 2;
      address_ = ptx::shared_address(
          &tile.at(first_row + lower * 8 + lane % 8, first_channel + right * Tile::kChunk));
    }
  }

  __device__ ptx::Fragment operator()(int outer, int depth) const {
    if constexpr (kDepth == Depth::kChannels) {
      return ptx::load_fragment(moved(outer, depth));
    } else if constexpr (!kGathers) {
      return ptx::load_transposed_fragment(moved(depth, outer));
    } else {
      ptx::Fragment fragment;
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        const int row = kRowsFirst ? part % 2 : part / 2;
        const int half = kRowsFirst ? part / 2 : part % 2;
        fragment.registers[part] = ptx::load_shared_word(moved(depth + row, outer + half * 8));
      }
      return fragment;
    }
  }

 private:
  using Element = typename Tile::Element;

  /// ldmatrix cannot transpose floats.
  static constexpr bool kGathers = kDepth == Depth::kRows && std::is_same_v<Element, float>;

  /// Whether a fragment's second register holds later rows of the tile than its first, or later channels.
  static constexpr bool kRowsFirst = (kSide == Side::kLeft) == (kDepth == Depth::kChannels);

  [[nodiscard]] __device__ std::uint32_t moved(unsigned rows, unsigned channels) const {
    const unsigned in_box =
        channels % Tile::kBoxWidth * sizeof(Element) ^ rows % cuda::kSwizzleRows * sizeof(uint4);
    return (address_ ^ in_box) + channels / Tile::kBoxWidth * Tile::kBoxBytes + rows * cuda::kBoxRowBytes;
  }

  std::uint32_t address_;
};

template <Side kSide, Depth kDepth, typename Tile>
__device__ __forceinline__ auto operand(Tile& tile, int first_row = 0, int first_channel = 0) {
  return SharedOperand<kSide, kDepth, Tile>(tile, first_row, first_channel);
}

/// An A operand of 16-row blocks in registers. Registers cannot be indexed dynamically, hence the selects.
template <typename Element, int kColumns>
__device__ __forceinline__ auto operand(const cuda::Operand<Element, kColumns>* blocks) {
  return [blocks](int row, int depth) {
    const auto& fragments = blocks[row / cuda::kWarpRows].fragments;
    ptx::Fragment chosen = fragments[0];
#pragma unroll
    for (int index = 1; index < kColumns / cuda::kFragmentDepth<Element>; ++index) {
      if (depth == index * cuda::kFragmentDepth<Element>) chosen = fragments[index];
    }
    return chosen;
  };
}

}  // namespace braid::sm80
