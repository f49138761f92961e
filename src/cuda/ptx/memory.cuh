// Global loads, asynchronous copies (cp.async) and reductions (red).
#pragma once

#include "cuda/ptx/warp.cuh"

namespace braid::ptx {

/// For a pointer that was read from shared memory, which the compiler would treat as a generic address.
__device__ __forceinline__ float load_global(const float* source) {
  float value = 0;
  asm volatile("ld.global.ca.f32 %0, [%1];" : "=f"(value) : "l"(source));
  return value;
}

/// Copies 16 bytes to shared memory.
template <typename Entry>
__device__ __forceinline__ void copy_async(Entry* target, const Entry* source) {
  static_assert(sizeof(Entry) == 16 && alignof(Entry) == 16);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(target)), "l"(source)
               : "memory");
}

/// Copies 16 bytes to shared memory if `wanted`. Otherwise it writes zeros and reads nothing.
__device__ __forceinline__ void copy_or_clear_async(std::uint32_t target, const void* source, bool wanted) {
  asm volatile(
      "{\n"
      ".reg .pred ignored;\n"
      "setp.eq.b32 ignored, %2, 0;\n"
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, ignored;\n"
      "}" ::"r"(target),
      "l"(source), "r"(static_cast<int>(wanted))
      : "memory");
}

/// Waits for all this thread's copies.
__device__ __forceinline__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// NOLINTNEXTLINE(readability-non-const-parameter): the instruction writes to the sum.
__device__ __forceinline__ void add_to_global(float* sum, float more) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(sum), "f"(more) : "memory");
}

__device__ __forceinline__ void add_to_global(float4& sum, float4 more) {
  if constexpr (kHasHopperInstructions) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(&sum), "f"(more.x), "f"(more.y),
                 "f"(more.z), "f"(more.w)
                 : "memory");
  } else {
    add_to_global(&sum.x, more.x);
    add_to_global(&sum.y, more.y);
    add_to_global(&sum.z, more.z);
    add_to_global(&sum.w, more.w);
  }
}

/// A predicated reduction of two adjacent floats, which needs Hopper. See `store_if`.
// NOLINTNEXTLINE(readability-non-const-parameter): the instruction writes to the sums.
__device__ __forceinline__ void add_to_global_if(bool wanted, float* sums, float2 more) {
  asm volatile(
      "{\n"
      ".reg .pred wanted;\n"
      "setp.ne.b32 wanted, %0, 0;\n"
      "@wanted red.global.add.v2.f32 [%1], {%2, %3};\n"
      "}" ::"r"(static_cast<int>(wanted)),
      "l"(sums), "f"(more.x), "f"(more.y)
      : "memory");
}

}  // namespace braid::ptx
