// The Hopper tangent kernel. Its producer warps are those of the forward kernel.
#include "cuda/runtime/launch.cuh"
#include "cuda/sm90/forward/key_loader.cuh"
#include "cuda/sm90/tangent/mainloop.cuh"

namespace braid::sm90::tangent {
namespace {

template <typename Config>
__global__ void __launch_bounds__(forward::kThreads, 1)
    tangent_kernel(const __grid_constant__ Params params) {
  auto& shared = cuda::dynamic_shared<Shared<Config>>();
  if (threadIdx.x == 0) shared.init_barriers();
  __syncthreads();
  cuda::follow_previous_kernel();
  forward::run_warp_roles<forward::KeyLoader<Config>, Mainloop<Config>>(params, shared, cuda::warp_index());
}

}  // namespace

void launch_kernel(const cuda::KernelSpec& kernel, const Params& params, DType dtype, int blocks,
                   const cuda::Queue& queue) {
  cuda::visit_kernel<Pass::kForward, cuda::Isa::kWgmma, cuda::kTangents>(
      kernel, dtype, [&]<typename Element, cuda::KernelSpec kKernel>() {
        using Chosen = Config<Element, kKernel>;
        cuda::launch_with_shared<Shared<Chosen>>(tangent_kernel<Chosen>, blocks, forward::kThreads, queue,
                                                 params);
      });
}

}  // namespace braid::sm90::tangent
