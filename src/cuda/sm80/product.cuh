// Warp-level GEMMs on mma.sync, in 16 bits or with fp32 accuracy.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/sm80/operands.cuh"
#include "cuda/sm80/split_floats.cuh"

namespace braid::sm80 {

/// The format in which a product's operands reach the tensor cores. Only in fp32 do these differ. An error in
/// a score is exponentiated, so scores need the exact one.
template <typename Element>
using Exact = std::conditional_t<std::is_same_v<Element, float>, Bf16Split, Element>;
template <typename Element>
using Fast = std::conditional_t<std::is_same_v<Element, float>, Tf32Split, Element>;

/// Tensor cores truncate as they accumulate, so each MMA chain covers only K = 16, and FADDs sum the chains.
template <typename Split, int kDepth, int kPitch, int kBlocks, int kColumns, typename Left, typename Right>
__device__ __forceinline__ void multiply_add_floats(cuda::Accumulator<kColumns> (&sums)[kBlocks], Left left,
                                                    Right right) {
  constexpr int kHalfDepth = kSplitDepth / 2;

  // Unrolled further, ptxas hoists the splits and spills.
  constexpr int kUnroll = kBlocks * kColumns > 32 ? 1 : 2;
#pragma unroll kUnroll
  for (int depth = 0; depth < kDepth; depth += kSplitDepth) {
    Split lefts[kBlocks];
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      lefts[block] = Split::template of<Side::kLeft>(left(block * kPitch, depth),
                                                     left(block * kPitch, depth + kHalfDepth));
    }
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      // Beside so many sums, there are no registers for ptxas to run far ahead.
      if (kBlocks * kColumns > 128 && column > 0 && column % 32 == 0) ptx::keep_order();
      const auto columns =
          Split::template of<Side::kRight>(right(column, depth), right(column, depth + kHalfDepth));
#pragma unroll
      for (int part = 0; part < 2 * kBlocks; ++part) {
        const float4 run = lefts[part / 2].times(columns, part % 2);
        sums[part / 2].with_four(column / 8 + part % 2, [&](float4& four) {
          four = {four.x + run.x, four.y + run.y, four.z + run.z, four.w + run.w};
        });
      }
    }
  }
}

/// sums += left * right. The 16-row blocks of `sums` lie kPitch rows apart in `left`. They share each
/// fragment of `right`, which saves shared-memory bandwidth.
template <typename Format, int kDepth, int kPitch = cuda::kWarpRows, int kBlocks, int kColumns, typename Left,
          typename Right>
__device__ __forceinline__ void multiply_add(cuda::Accumulator<kColumns> (&sums)[kBlocks], Left left,
                                             Right right) {
  if constexpr (std::is_same_v<Format, Bf16Split> || std::is_same_v<Format, Tf32Split>) {
    multiply_add_floats<Format, kDepth, kPitch>(sums, left, right);
  } else {
    static_assert(sizeof(Format) == 2);
#pragma unroll
    for (int depth = 0; depth < kDepth; depth += cuda::kFragmentDepth<Format>) {
      ptx::Fragment lefts[kBlocks];
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) lefts[block] = left(block * kPitch, depth);
#pragma unroll
      for (int column = 0; column < kColumns; column += 16) {
        const ptx::Fragment columns = right(column, depth);
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            sums[block].with_four(column / 8 + half, [&](float4& four) {
              ptx::mma<Format>(four, lefts[block], half_of(columns, half));
            });
          }
        }
      }
    }
  }
}

/// The same for one 16-row block.
template <typename Format, int kDepth, int kColumns, typename Left, typename Right>
__device__ __forceinline__ void multiply_add(cuda::Accumulator<kColumns>& sums, Left left, Right right) {
  cuda::Accumulator<kColumns> blocks[] = {sums};
  multiply_add<Format, kDepth>(blocks, left, right);
  sums = blocks[0];
}

}  // namespace braid::sm80
