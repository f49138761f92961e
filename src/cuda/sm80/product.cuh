// A warp's matrix products, in 16 bits or to the accuracy of fp32.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/sm80/operands.cuh"

namespace braid::sm80 {

__device__ __forceinline__ uint2 half_of(const ptx::Fragment& right, int half) {
  return {right.registers[2 * half], right.registers[2 * half + 1]};
}

/// A short run of an operand's depth, with each float as the sum of two TF32 numbers. Tensor cores truncate as
/// they accumulate, so they sum only a run, and ordinary additions the runs.
struct SplitRun {
  static constexpr int kFragments = 2;
  static constexpr int kDepth = kFragments * cuda::kFragmentDepth<float>;

  ptx::Fragment high[kFragments];  ///< Cut off, since rounding could overflow.
  ptx::Fragment low[kFragments];

  template <typename Source>
  __device__ __forceinline__ static SplitRun of(Source source, int outer, int depth) {
    constexpr std::uint32_t kLastBit = 1 << 13;
    SplitRun run;
#pragma unroll
    for (int index = 0; index < kFragments; ++index) {
      const ptx::Fragment floats = source(outer, depth + index * cuda::kFragmentDepth<float>);
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        const std::uint32_t high = floats.registers[part] & ~(kLastBit - 1);
        run.high[index].registers[part] = high;
        run.low[index].registers[part] =
            __float_as_uint(__uint_as_float(floats.registers[part]) - __uint_as_float(high));
      }
    }
    return run;
  }

  /// Three TF32 products make one of floats. The small ones come first.
  [[nodiscard]] __device__ __forceinline__ float4 times(const SplitRun& right, int half) const {
    float4 sums{};
#pragma unroll
    for (int index = 0; index < kFragments; ++index) {
      ptx::mma<float>(sums, low[index], half_of(right.high[index], half));
      ptx::mma<float>(sums, high[index], half_of(right.low[index], half));
    }
#pragma unroll
    for (int index = 0; index < kFragments; ++index)
      ptx::mma<float>(sums, high[index], half_of(right.high[index], half));
    return sums;
  }
};

template <int kDepth, int kPitch, int kBlocks, int kColumns, typename Left, typename Right>
__device__ __forceinline__ void multiply_add_floats(cuda::Accumulator<kColumns> (&sums)[kBlocks], Left left,
                                                    Right right) {
#pragma unroll
  for (int depth = 0; depth < kDepth; depth += SplitRun::kDepth) {
    SplitRun lefts[kBlocks];
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) lefts[block] = SplitRun::of(left, block * kPitch, depth);
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      const SplitRun columns = SplitRun::of(right, column, depth);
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

/// sums += left * right. The blocks of sums lie kPitch rows apart in `left`, and share each fragment of
/// `right`, which is what spares shared memory.
template <typename Element, int kDepth, int kPitch = cuda::kWarpRows, int kBlocks, int kColumns,
          typename Left, typename Right>
__device__ __forceinline__ void multiply_add(cuda::Accumulator<kColumns> (&sums)[kBlocks], Left left,
                                             Right right) {
  if constexpr (std::is_same_v<Element, float>) {
    multiply_add_floats<kDepth, kPitch>(sums, left, right);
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
