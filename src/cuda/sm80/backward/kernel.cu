// The mma.sync backward kernel: one persistent thread block on each SM.
#include "cuda/runtime/launch.cuh"
#include "cuda/sm80/backward/mainloop.cuh"

namespace braid::sm80::backward {
namespace {

template <typename Config>
__global__ void __launch_bounds__(kThreads, 1) backward_kernel(const __grid_constant__ Params params) {
  Mainloop<Config>(params, cuda::dynamic_shared<Shared<Config>>()).run();
}

}  // namespace

void launch_kernel(const cuda::KernelSpec& kernel, const Params& params, DType dtype, int blocks,
                   const cuda::Queue& queue) {
  cuda::visit_kernel<Pass::kBackward, cuda::Isa::kMma>(
      kernel, dtype, [&]<typename Element, cuda::KernelSpec kKernel>() {
        using Chosen = Config<Element, kKernel>;
        static_assert(sizeof(Shared<Chosen>) <= kKernel.shared_bytes());
        cuda::launch(backward_kernel<Chosen>, {dim3(blocks), kThreads, sizeof(Shared<Chosen>)}, queue,
                     params);
      });
}

}  // namespace braid::sm80::backward
