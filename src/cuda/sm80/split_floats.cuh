// Two ways to multiply fp32 numbers on tensor cores. Each takes six MMAs for a depth of 16.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/sm80/operands.cuh"

namespace braid::sm80 {

inline constexpr int kSplitDepth = 2 * cuda::kFragmentDepth<float>;

/// bf16x6: two fp32 fragments, split into three bf16 fragments whose sum is exact.
struct Bf16Split {
  static constexpr int kParts = 3;

  ptx::Fragment parts[kParts];  ///< Largest first. They are truncated, since rounding could overflow.

  template <Side>
  __device__ __forceinline__ static Bf16Split of(ptx::Fragment first, ptx::Fragment second) {
    constexpr std::uint32_t kUpperHalves = 0x7632;
    const auto rest_of = [](std::uint32_t bits) {
      return __float_as_uint(__uint_as_float(bits) - __uint_as_float(bits & 0xFFFF0000));
    };
    Bf16Split split;
#pragma unroll
    for (ptx::Fragment& part : split.parts) {
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        part.registers[index] = __byte_perm(first.registers[index], second.registers[index], kUpperHalves);
        first.registers[index] = rest_of(first.registers[index]);
        second.registers[index] = rest_of(second.registers[index]);
      }
    }
    return split;
  }

  /// Sums six of the nine partial products, smallest first. The other three are as small as fp32 rounding.
  [[nodiscard]] __device__ __forceinline__ float4 times(const Bf16Split& right, int half) const {
    float4 sums{};
#pragma unroll
    for (int order = kParts - 1; order >= 0; --order) {
#pragma unroll
      for (int own = 0; own <= order; ++own)
        ptx::mma<__nv_bfloat16>(sums, parts[own], half_of(right.parts[order - own], half));
    }
    return sums;
  }
};

/// 3xTF32: two fp32 fragments, each split into its leading 11 bits and the rest, of which the MMA reads 11
/// more. That loses up to 3 ulp, but takes 2 instructions for each number, where bf16x6 takes 5.5.
struct Tf32Split {
  ptx::Fragment leads[2];
  ptx::Fragment rests[2];

  /// The left operand is rounded, so that the dropped product of the two rests has no bias. The right is
  /// truncated, so that it cannot overflow.
  template <Side kSide>
  __device__ __forceinline__ static Tf32Split of(ptx::Fragment first, ptx::Fragment second) {
    constexpr std::uint32_t kLastBit = 1 << 13;
    Tf32Split split;
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      const std::uint32_t bits = (index < 4 ? first : second).registers[index % 4];
      const std::uint32_t lead = (bits + (kSide == Side::kLeft ? kLastBit / 2 : 0)) & ~(kLastBit - 1);
      split.leads[index / 4].registers[index % 4] = lead;
      split.rests[index / 4].registers[index % 4] =
          __float_as_uint(__uint_as_float(bits) - __uint_as_float(lead));
    }
    return split;
  }

  [[nodiscard]] __device__ __forceinline__ float4 times(const Tf32Split& right, int half) const {
    float4 sums{};
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      ptx::mma_tf32(sums, rests[part], half_of(right.leads[part], half));
      ptx::mma_tf32(sums, leads[part], half_of(right.rests[part], half));
    }
#pragma unroll
    for (int part = 0; part < 2; ++part) ptx::mma_tf32(sums, leads[part], half_of(right.leads[part], half));
    return sums;
  }
};

}  // namespace braid::sm80
