// Kernel launches. From Hopper on, programmatic dependent launch (PDL) overlaps a launch with the end of the
// previous kernel, which hides the microseconds between them.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/runtime/kernel_table.h"
#include "cuda/runtime/queue.h"
#include "cuda/tile/element.cuh"

namespace braid::cuda {

struct Grid {
  dim3 blocks{};
  dim3 threads{};
  std::size_t shared_bytes = 0;
};

enum class Start : std::uint8_t { kSerialized, kEarly };

template <typename Params>
void launch(void (*kernel)(Params), Grid grid, const Queue& queue, const Params& params,
            Start start = Start::kSerialized) {
  constexpr std::size_t kDefaultSharedLimit = 48 * 1024;
  if (grid.shared_bytes > kDefaultSharedLimit)
    reserve_shared_memory(reinterpret_cast<const void*>(kernel), grid.shared_bytes);
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = grid.blocks;
  config.blockDim = grid.threads;
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = queue.stream();
  config.attrs = &early;
  config.numAttrs = start == Start::kEarly ? 1 : 0;
  check(cudaLaunchKernelEx(&config, kernel, params), "launch a kernel");
}

/// Launches with PDL, so the kernel must call `follow_previous_kernel` before it touches global memory. Code
/// compiled for an older GPU lacks that wait, even on a newer one, and is launched without PDL.
template <typename Params>
void launch_early(void (*kernel)(Params), Grid grid, const Queue& queue, const Params& params) {
  launch(kernel, grid, queue, params, queue.gpu().code >= 90 ? Start::kEarly : Start::kSerialized);
}

/// The same, for a kernel whose dynamic shared memory is a `Shared`.
template <typename Shared, typename Params>
void launch_with_shared(void (*kernel)(Params), int blocks, int threads, const Queue& queue,
                        const Params& params) {
  static_assert(sizeof(Shared) <= 227 * 1024);
  launch_early(kernel, {dim3(blocks), dim3(threads), sizeof(Shared)}, queue, params);
}

/// Calls `visit.operator()<Element, kernel>()`, which is instantiated for every such row and its dtypes.
template <Pass kPass, Isa kIsa, Feature kFeature = kNoFeatures, typename Visit>
void visit_kernel(const KernelSpec& kernel, DType dtype, Visit visit) {
  visit_kernel<kPass, kIsa, kFeature>(kernel, [&]<KernelSpec kKernel>() {
    visit_activation_type(dtype, [&]<typename Element>(Element) {
      if constexpr (sizeof(Element) == kKernel.element_bytes) visit.template operator()<Element, kKernel>();
    });
  });
}

/// The thread block's dynamic shared memory, which may take up to kMostBytes.
template <typename Shared, std::size_t kMostBytes = sizeof(Shared)>
__device__ __forceinline__ Shared& dynamic_shared() {
  static_assert(sizeof(Shared) <= kMostBytes);
  extern __shared__ __align__(1024) std::byte memory[];
  return *reinterpret_cast<Shared*>(memory);
}

__device__ __forceinline__ void follow_previous_kernel() {
  if constexpr (ptx::kHasHopperInstructions) {
    ptx::wait_for_previous_grid();
    ptx::allow_next_grid();
  }
}

}  // namespace braid::cuda
