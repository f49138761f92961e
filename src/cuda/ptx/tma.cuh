// The tensor memory accelerator.
#pragma once

#include <cuda.h>

#include "cuda/ptx/barrier.cuh"

namespace braid::ptx {

/// Copies the box at these coordinates, innermost first, and reports its bytes to `barrier`. Elements outside
/// the tensor arrive as zeros.
__device__ __forceinline__ void tma_load(void* target, const CUtensorMap& map, int4 at, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(shared_address(target)),
      "l"(&map), "r"(barrier.address()), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
      : "memory");
}

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

/// Needed before using a map in global memory, which TMA may have cached when that memory held another.
__device__ __forceinline__ void acquire_tensor_map(const CUtensorMap& map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(&map) : "memory");
}

}  // namespace braid::ptx
