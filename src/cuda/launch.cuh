// Launches that overlap the end of the kernel before them, which hides the microseconds between two kernels.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/runtime.h"

namespace braid::cuda {

struct Grid {
  dim3 blocks{};
  int threads = 0;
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

__device__ __forceinline__ void follow_previous_kernel() {
  ptx::wait_for_previous_grid();
  ptx::allow_next_grid();
}

}  // namespace braid::cuda
