// The mma.sync tangent kernel. Its grid and its loads are those of the forward kernel.
#include "cuda/runtime/launch.cuh"
#include "cuda/sm80/tangent/mainloop.cuh"

namespace braid::sm80::tangent {
namespace {

template <typename Config>
__global__ void __launch_bounds__(Config::kWarps* cuda::kWarpSize, Config::kBlocksPerSm)
    tangent_kernel(const __grid_constant__ Params params) {
  if (cuda::any_lane(static_cast<int>(blockIdx.x) < params.plan.work_count()))
    Mainloop<Config>(params, cuda::dynamic_shared<Shared<Config>, kMostSharedBytes>()).run();
}

}  // namespace

void launch_kernel(const cuda::KernelSpec& kernel, const Params& params, DType dtype, dim3 blocks,
                   const cuda::Queue& queue) {
  cuda::visit_kernel<Pass::kForward, cuda::Isa::kMma, cuda::kTangents>(
      kernel, dtype, [&]<typename Element, cuda::KernelSpec kKernel>() {
        using Chosen = forward::Config<Element, kKernel>;
        cuda::launch(tangent_kernel<Chosen>,
                     {blocks, kKernel.warps * cuda::kWarpSize, sizeof(Shared<Chosen>)}, queue, params);
      });
}

}  // namespace braid::sm80::tangent
