// Rounds four floats into the bytes of one register, from the lowest up.
#pragma once

#include <cstdint>
#include <type_traits>

namespace braid::ptx {

/// To the nearest `Byte`, which is a signed or an unsigned integer. NaN becomes 0. ptxas makes two
/// instructions of all this.
template <typename Byte>
__device__ __forceinline__ std::uint32_t pack_integers(float4 four) {
  const auto shift_in = [](std::uint32_t word, float low, float high) {
    const int2 pair{__float2int_rn(low), __float2int_rn(high)};
    if constexpr (std::is_signed_v<Byte>) {  // NOLINT(bugprone-branch-clone): the instructions differ.
      asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(pair.y), "r"(pair.x));
    } else {
      asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(pair.y), "r"(pair.x));
    }
    return word;
  };
  return shift_in(shift_in(0, four.z, four.w), four.x, four.y);
}

/// To the nearest finite E4M3 float. NaN stays.
__device__ __forceinline__ std::uint32_t pack_e4m3(float4 four) {
  std::uint32_t word = 0;
  asm("{\n"
      ".reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high};\n"
      "}"
      : "=r"(word)
      : "f"(four.x), "f"(four.y), "f"(four.z), "f"(four.w));
  return word;
}

}  // namespace braid::ptx
