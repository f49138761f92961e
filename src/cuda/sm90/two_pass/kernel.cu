// The two kernels of the Hopper backward pass for a fixed order of sums. One has tiles of queries and
// computes dQ, and the other has tiles of keys and computes dK and dV. So each row of a gradient has one
// writer.
#include "cuda/runtime/launch.cuh"
#include "cuda/sm90/backward/key_loader.cuh"
#include "cuda/sm90/backward/query_loader.cuh"
#include "cuda/sm90/forward/key_loader.cuh"
#include "cuda/sm90/two_pass/key_mainloop.cuh"
#include "cuda/sm90/two_pass/query_mainloop.cuh"

namespace braid::sm90::two_pass {
namespace {

constexpr int kThreads = cuda::kWarpSize * (kGroupWarps + kMathWarps);

/// Its key loader and tile scheduler are those of the forward kernel.
template <typename Config>
__global__ void __launch_bounds__(kThreads, 1)
    query_kernel(const __grid_constant__ QueryKernelParams params) {
  auto& shared = cuda::dynamic_shared<QueryShared<Config>>();
  if (threadIdx.x == 0) shared.init_barriers();
  __syncthreads();
  cuda::follow_previous_kernel();

  if (const int warp = cuda::warp_index(); warp < kGroupWarps) {
    ptx::shrink_registers<forward::kProducerRegisters>();
    if (warp == 0) {
      forward::KeyLoader<Config, QueryKernelParams>(params, shared).run();
    } else {
      load_query_operands(params, shared, warp - 1);
    }
  } else {
    ptx::grow_registers<forward::kMathRegisters>();
    QueryMainloop<Config>(params, shared, warp - kGroupWarps).run();
  }
}

/// Its loaders are those of the one-pass kernel.
template <typename Config>
__global__ void __launch_bounds__(kThreads, 1) key_kernel(const __grid_constant__ backward::Params params) {
  auto& shared = cuda::dynamic_shared<KeyShared<Config>>();
  if (threadIdx.x == 0) shared.init_barriers();
  __syncthreads();
  cuda::follow_previous_kernel();

  if (const int warp = cuda::warp_index(); warp < kGroupWarps) {
    ptx::shrink_registers<Config::kProducerRegisters>();
    if (warp == 0) backward::load_queries(params, shared);
    if (warp == 1) backward::load_keys(params, shared);
  } else {
    ptx::grow_registers<Config::kMathRegisters>();
    KeyMainloop<Config>(params, shared, warp - kGroupWarps).run();
  }
}

}  // namespace

void launch_query_kernel(const cuda::KernelSpec& kernel, const QueryKernelParams& params, DType dtype,
                         int blocks, const cuda::Queue& queue) {
  cuda::visit_kernel<Pass::kBackward, cuda::Isa::kWgmma, cuda::kTwoPasses>(
      kernel, dtype, [&]<typename Element, cuda::KernelSpec kKernel>() {
        using Chosen = QueryConfig<Element, kKernel>;
        cuda::launch_with_shared<QueryShared<Chosen>>(query_kernel<Chosen>, blocks, kThreads, queue, params);
      });
}

void launch_key_kernel(const cuda::KernelSpec& kernel, const backward::Params& params, DType dtype,
                       int blocks, const cuda::Queue& queue) {
  cuda::visit_kernel<Pass::kBackward, cuda::Isa::kWgmma, cuda::kTwoPasses>(
      kernel, dtype, [&]<typename Element, cuda::KernelSpec kKernel>() {
        using Chosen = KeyConfig<Element, kKernel>;
        cuda::launch_with_shared<KeyShared<Chosen>>(key_kernel<Chosen>, blocks, kThreads, queue, params);
      });
}

}  // namespace braid::sm90::two_pass
