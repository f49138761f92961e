// A warp's matrix products, in 16 bits or to the accuracy of fp32.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/sm80/operands.cuh"

namespace braid::sm80 {

__device__ __forceinline__ uint2 half_of(const ptx::Fragment& right, int half) {
  return {right.registers[2 * half], right.registers[2 * half + 1]};
}

/// Floats as sums of two TF32 numbers. The high part is cut off, since rounding it could overflow.
struct SplitFragment {
  ptx::Fragment high;
  ptx::Fragment low;

  __device__ static SplitFragment of(const ptx::Fragment& floats) {
    constexpr std::uint32_t kLastBit = 1 << 13;
    SplitFragment split;
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const std::uint32_t high = floats.registers[part] & ~(kLastBit - 1);
      split.high.registers[part] = high;
      split.low.registers[part] =
          __float_as_uint(__uint_as_float(floats.registers[part]) - __uint_as_float(high));
    }
    return split;
  }
};

/// Three TF32 products make one of floats. Tensor cores truncate as they accumulate, so they sum only a short
/// run of the depth, and ordinary additions the runs.
template <int kDepth, int kColumns, typename Left, typename Right>
__device__ __forceinline__ void multiply_add_floats(cuda::Accumulator<kColumns>& sums, Left left,
                                                    Right right) {
  constexpr int kFragmentDepth = cuda::kFragmentDepth<float>;
  constexpr int kRun = 2;
#pragma unroll
  for (int depth = 0; depth < kDepth; depth += kRun * kFragmentDepth) {
    SplitFragment lefts[kRun];
#pragma unroll
    for (int index = 0; index < kRun; ++index)
      lefts[index] = SplitFragment::of(left(depth + index * kFragmentDepth));
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      SplitFragment rights[kRun];
#pragma unroll
      for (int index = 0; index < kRun; ++index)
        rights[index] = SplitFragment::of(right(column, depth + index * kFragmentDepth));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float4 run{};
#pragma unroll
        for (int index = 0; index < kRun; ++index) {
          ptx::mma<float>(run, lefts[index].low, half_of(rights[index].high, half));
          ptx::mma<float>(run, lefts[index].high, half_of(rights[index].low, half));
        }
#pragma unroll
        for (int index = 0; index < kRun; ++index)
          ptx::mma<float>(run, lefts[index].high, half_of(rights[index].high, half));
        sums.with_four(column / 8 + half, [&](float4& four) {
          four = {four.x + run.x, four.y + run.y, four.z + run.z, four.w + run.w};
        });
      }
    }
  }
}

/// sums += left * right. The blocks of sums lie kPitch rows apart in `left`, and share each fragment of
/// `right`, which is what spares shared memory.
template <typename Element, int kDepth, int kPitch = cuda::kWarpRows, int kBlocks, int kColumns,
          typename Left, typename Right>
__device__ __forceinline__ void multiply_add(cuda::Accumulator<kColumns> (&sums)[kBlocks], Left left,
                                             Right right) {
  if constexpr (std::is_same_v<Element, float>) {
    static_assert(kBlocks == 1);
    multiply_add_floats<kDepth>(sums[0], [&](int depth) { return left(0, depth); }, right);
  } else {
#pragma unroll
    for (int depth = 0; depth < kDepth; depth += cuda::kFragmentDepth<Element>) {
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
              ptx::mma<Element>(four, lefts[block], half_of(columns, half));
            });
          }
        }
      }
    }
  }
}

/// The same for one block.
template <typename Element, int kDepth, int kColumns, typename Left, typename Right>
__device__ __forceinline__ void multiply_add(cuda::Accumulator<kColumns>& sums, Left left, Right right) {
  cuda::Accumulator<kColumns> blocks[] = {sums};
  multiply_add<Element, kDepth>(blocks, left, right);
  sums = blocks[0];
}

}  // namespace braid::sm80
