// Warp-level GEMMs of dual numbers, on tiles that alternate between channels and their tangents.
#pragma once

#include "cuda/attention/tangent/dual.cuh"
#include "cuda/sm80/product.cuh"

namespace braid::sm80::tangent {

/// Fragment loaders for a tile's primal channels and for their tangents. Neither counts the other's channels.
template <Side kSide, Depth kDepth, typename Tile>
__device__ __forceinline__ auto dual_operand(Tile& tile, int first_row = 0) {
  const auto packed = operand<kSide, kDepth>(tile, first_row);
  const auto part = [&](int first) {
    return [packed, first](int outer, int depth) {
      return kDepth == Depth::kChannels ? packed(outer, first + cuda::packed_channel(depth))
                                        : packed(first + cuda::packed_channel(outer), depth);
    };
  };
  return cuda::Dual<decltype(part(0))>{part(0), part(kTangentGroup)};
}

template <typename Element, int kColumns>
__device__ __forceinline__ auto dual_operand(const cuda::Dual<cuda::Operand<Element, kColumns>>& registers) {
  return cuda::Dual<decltype(operand(&registers.primal))>{operand(&registers.primal),
                                                          operand(&registers.tangent)};
}

/// C += A B and C' += A' B + A B'. The first two products share the fragments of B.
template <typename Element, int kDepth, int kColumns, typename Left, typename Right>
__device__ __forceinline__ void multiply_add_duals(cuda::Dual<cuda::Accumulator<kColumns>>& sums,
                                                   const cuda::Dual<Left>& left,
                                                   const cuda::Dual<Right>& right) {
  cuda::Accumulator<kColumns> blocks[] = {sums.primal, sums.tangent};
  const auto stacked = [&](int row, int depth) {
    return row == 0 ? left.primal(0, depth) : left.tangent(0, depth);
  };
  multiply_add<Exact<Element>, kDepth>(blocks, stacked, right.primal);
  multiply_add<Exact<Element>, kDepth>(blocks[1], left.primal, right.tangent);
  sums = {blocks[0], blocks[1]};
}

}  // namespace braid::sm80::tangent
