// Warp-level MMA (mma.sync), with all operands in registers.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "cuda/ptx/warp.cuh"

namespace braid::ptx {

#define BRAID_MMA(shape, type)                                                                          \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                                           \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                            \
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)                                          \
      : "r"(left.registers[0]), "r"(left.registers[1]), "r"(left.registers[2]), "r"(left.registers[3]), \
        "r"(right.x), "r"(right.y))

/// sums += left * right, with shape m16n8k16.
template <typename Element>
__device__ __forceinline__ void mma(float4& sums, const Fragment& left, uint2 right) {
  if constexpr (std::is_same_v<Element, __half>) {  // NOLINT(bugprone-branch-clone): the instructions differ.
    BRAID_MMA("m16n8k16", "f16");
  } else {
    BRAID_MMA("m16n8k16", "bf16");
  }
}

/// The same in TF32, with shape m16n8k8. It ignores the last 13 bits of each fp32 number.
__device__ __forceinline__ void mma_tf32(float4& sums, const Fragment& left, uint2 right) {
  BRAID_MMA("m16n8k8", "tf32");
}

#undef BRAID_MMA

#define BRAID_MMA_BYTES(type)                                                            \
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32." type                             \
               ".s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+r"(sums.x), "+r"(sums.y), "+r"(sums.z), "+r"(sums.w)                  \
               : "r"(left.registers[0]), "r"(left.registers[1]), "r"(left.registers[2]), \
                 "r"(left.registers[3]), "r"(right.x), "r"(right.y))

/// The same with shape m16n8k32, where `right` is int8 and `left` holds LeftByte.
template <typename LeftByte = std::int8_t>
__device__ __forceinline__ void mma_bytes(int4& sums, const Fragment& left, uint2 right) {
  if constexpr (std::is_signed_v<LeftByte>) {  // NOLINT(bugprone-branch-clone): the instructions differ.
    BRAID_MMA_BYTES("s8");
  } else {
    BRAID_MMA_BYTES("u8");
  }
}

#undef BRAID_MMA_BYTES

}  // namespace braid::ptx
