// The mma.sync forward kernel. It is not persistent: each tile has its own thread block.
#include "cuda/runtime/launch.cuh"
#include "cuda/sm80/forward/mainloop.cuh"

namespace braid::sm80::forward {
namespace {

template <typename Config>
__global__ void __launch_bounds__(Config::kWarps* cuda::kWarpSize, Config::kBlocksPerSm)
    forward_kernel(const __grid_constant__ Params params) {
  if (cuda::any_lane(static_cast<int>(blockIdx.x) < params.plan.work_count()))
    Mainloop<Config>(params, cuda::dynamic_shared<Shared<Config>>()).run();
}

}  // namespace

void launch_kernel(const cuda::KernelSpec& kernel, const Params& params, DType dtype, dim3 blocks,
                   const cuda::Queue& queue) {
  cuda::visit_kernel<Pass::kForward, cuda::Isa::kMma>(
      kernel, dtype, [&]<typename Element, cuda::KernelSpec kKernel>() {
        using Chosen = Config<Element, kKernel>;
        static_assert(kKernel.resident_warps(sizeof(Shared<Chosen>)) >= kFullWarps);
        cuda::launch(forward_kernel<Chosen>,
                     {blocks, kKernel.warps * cuda::kWarpSize, sizeof(Shared<Chosen>)}, queue, params);
      });
}

}  // namespace braid::sm80::forward
