// The 8-bit kernel. It has the warp roles of the 16-bit forward kernel, and shares its query warps' code.
#include "cuda/runtime/launch.cuh"
#include "cuda/sm90/eight_bit/block_loader.cuh"
#include "cuda/sm90/eight_bit/mainloop.cuh"

namespace braid::sm90::eight_bit {
namespace {

using forward::kThreads;

template <typename Config>
__global__ void __launch_bounds__(kThreads, 1) eight_bit_kernel(const __grid_constant__ Params params) {
  auto& shared = cuda::dynamic_shared<Shared<Config>>();
  shared.init();
  cuda::follow_previous_kernel();
  forward::run_warp_roles<BlockLoader<Config>, Mainloop<Config>>(params, shared, cuda::warp_index());
}

}  // namespace

void launch_kernel(const cuda::KernelSpec& kernel, const Params& params, DType dtype, int blocks,
                   const cuda::Queue& queue) {
  cuda::visit_kernel<Pass::kEightBit, cuda::Isa::kWgmma>(
      kernel, dtype, [&]<typename Element, cuda::KernelSpec kKernel>() {
        using Chosen = Config<Element, kKernel>;
        cuda::launch_with_shared<Shared<Chosen>>(eight_bit_kernel<Chosen>, blocks, kThreads, queue, params);
      });
}

}  // namespace braid::sm90::eight_bit
