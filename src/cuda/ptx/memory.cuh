// Accesses to global memory that the thread does not wait for.
#pragma once

#include "cuda/ptx/warp.cuh"

namespace braid::ptx {

/// Copies 16 bytes to shared memory.
template <typename Entry>
__device__ __forceinline__ void copy_async(Entry* target, const Entry* source) {
  static_assert(sizeof(Entry) == 16 && alignof(Entry) == 16);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(target)), "l"(source)
               : "memory");
}

/// Waits for all this thread's copies.
__device__ __forceinline__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ __forceinline__ void add_to_global(float4& sum, float4 more) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(&sum), "f"(more.x), "f"(more.y),
               "f"(more.z), "f"(more.w)
               : "memory");
}

}  // namespace braid::ptx
