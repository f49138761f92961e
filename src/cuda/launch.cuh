// Launches that overlap the end of the kernel before them, which hides the microseconds between two kernels.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/runtime.h"

namespace braid::cuda {

struct Grid {
  dim3 blocks{};
  dim3 threads{};
  int shared_bytes = 0;
};

/// The kernel must call `follow_previous_kernel` before it touches global memory.
template <typename Params>
void launch_early(void (*kernel)(Params), Grid grid, const Queue& queue, const Params& params) {
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = grid.blocks;
  config.blockDim = grid.threads;
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = queue.stream();
  config.attrs = &early;
  config.numAttrs = 1;
  check(cudaLaunchKernelEx(&config, kernel, params), "launch a kernel");
}

/// The same, for a kernel whose dynamic shared memory is a `Shared`.
template <typename Shared, typename Params>
void launch_with_shared(void (*kernel)(Params), int blocks, int threads, const Queue& queue,
                        const Params& params) {
  static_assert(sizeof(Shared) <= 227 * 1024);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)),
        "reserve shared memory");
  launch_early(kernel, {dim3(blocks), dim3(threads), sizeof(Shared)}, queue, params);
}

__device__ __forceinline__ void follow_previous_kernel() {
  ptx::wait_for_previous_grid();
  ptx::allow_next_grid();
}

}  // namespace braid::cuda
