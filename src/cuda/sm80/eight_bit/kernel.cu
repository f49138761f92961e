// The 8-bit mma.sync kernel. Each tile has its own thread block, and each SM one of those.
#include "cuda/runtime/launch.cuh"
#include "cuda/sm80/eight_bit/mainloop.cuh"

namespace braid::sm80::eight_bit {
namespace {

template <typename Element, int kWidth>
__global__ void __launch_bounds__(kThreads, 1) eight_bit_kernel(const __grid_constant__ Params params) {
  if (cuda::any_lane(static_cast<int>(blockIdx.x) < params.plan.work_count()))
    Mainloop<Element, kWidth>(params, cuda::dynamic_shared<Shared<Element>>()).run();
}

}  // namespace

void launch_kernel(const cuda::KernelSpec& kernel, const Params& params, DType dtype, int tiles,
                   const cuda::Queue& queue) {
  cuda::visit_kernel<Pass::kEightBit, cuda::Isa::kMma>(
      kernel, dtype, [&]<typename Element, cuda::KernelSpec kKernel>() {
        static_assert(kKernel.tile_rows == kTileRows && kKernel.step_rows == kBlockKeys &&
                      kKernel.warps == kWarps);
        static_assert(kKernel.resident_warps(sizeof(Shared<Element>)) >= kFullWarps);
        cuda::launch(eight_bit_kernel<Element, kKernel.channels>,
                     {dim3(tiles), kThreads, sizeof(Shared<Element>)}, queue, params);
      });
}

}  // namespace braid::sm80::eight_bit
