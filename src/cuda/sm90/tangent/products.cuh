// wgmma products on tiles whose boxes alternate between channels and their tangents.
#pragma once

#include "cuda/attention/tangent/dual.cuh"
#include "cuda/sm90/tile.cuh"

namespace braid::sm90::tangent {

/// Every other box of a tile: its primal channels, or their tangents.
template <typename Tile>
class TilePart {
 public:
  __device__ TilePart(Tile& tile, int first_row, int first_channel)
      : descriptor_(&tile.at(0, first_channel) + first_row * Tile::kBoxWidth, 2 * Tile::kBoxBytes) {}

  /// `channel` does not count the tangents.
  [[nodiscard]] __device__ std::uint64_t at(int row, int channel) const {
    static_assert(Tile::kBoxWidth == kTangentGroup);
    return descriptor_.advanced(channel / kTangentGroup * 2 * Tile::kBoxBytes + row * cuda::kBoxRowBytes +
                                channel % kTangentGroup * sizeof(typename Tile::Element));
  }

 private:
  ptx::MatrixDescriptor descriptor_;
};

template <typename Tile>
__device__ __forceinline__ cuda::Dual<TilePart<Tile>> parts_of(Tile& tile, int first_row = 0) {
  return {{tile, first_row, 0}, {tile, first_row, kTangentGroup}};
}

/// Issues product = left * right^T, plus product if `accumulate`.
template <int kDepth, int kColumns, typename Left, typename Right>
__device__ __forceinline__ void multiply_by_transpose(cuda::Accumulator<kColumns>& product,
                                                      const TilePart<Left>& left,
                                                      const TilePart<Right>& right, bool accumulate) {
#pragma unroll
  for (int channel = 0; channel < kDepth; channel += 16) {
    ptx::wgmma<typename Left::Element, ptx::Major::kDepth>(product.values, left.at(0, channel),
                                                           right.at(0, channel), accumulate || channel > 0);
  }
}

/// Issues sum += left * right.
template <int kChannels, typename Element, int kDepth, typename Right>
__device__ __forceinline__ void multiply_add(cuda::Accumulator<kChannels>& sum,
                                             const cuda::Operand<Element, kDepth>& left,
                                             const TilePart<Right>& right) {
#pragma unroll
  for (int row = 0; row < kDepth; row += 16) {
    ptx::wgmma<Element, ptx::Major::kColumns, kChannels>(sum.values, left.fragments[row / 16],
                                                         right.at(row, 0), true);
  }
}

}  // namespace braid::sm90::tangent
