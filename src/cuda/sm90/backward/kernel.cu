// The Hopper backward kernel: one persistent thread block per SM, with six warp roles.
#include "cuda/runtime/launch.cuh"
#include "cuda/sm90/backward/key_loader.cuh"
#include "cuda/sm90/backward/mainloop.cuh"
#include "cuda/sm90/backward/query_loader.cuh"
#include "cuda/sm90/backward/query_product.cuh"
#include "cuda/sm90/backward/semaphore.cuh"
#include "cuda/sm90/backward/sum_writer.cuh"

namespace braid::sm90::backward {
namespace {

template <typename Config>
__global__ void __launch_bounds__(kThreads, 1) backward_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<Config>*>(memory);
  if (threadIdx.x == 0) shared.init_barriers();
  __syncthreads();
  cuda::follow_previous_kernel();

  if (const int warp = cuda::warp_index(); warp < kGroupWarps) {
    ptx::shrink_registers<Config::kProducerRegisters>();
    if (warp == 0) load_queries(params, shared);
    if (warp == 1) load_keys(params, shared);
    if (warp == 2) SumWriter<Config>(params, shared).run();
    if (warp == 3) mirror_semaphores(params, shared);
  } else if (warp < 2 * kGroupWarps) {
    ptx::shrink_registers<Config::kProductRegisters>();
    QueryProduct<Config>(params, shared, warp - kGroupWarps).run();
  } else {
    ptx::grow_registers<Config::kMathRegisters>();
    Mainloop<Config>(params, shared, warp - 2 * kGroupWarps).run();
  }
}

}  // namespace

void launch_kernel(const cuda::KernelSpec& kernel, const Params& params, DType dtype, int blocks,
                   const cuda::Queue& queue) {
  cuda::visit_kernel<Pass::kBackward, cuda::Isa::kWgmma>(
      kernel, dtype, [&]<typename Element, cuda::KernelSpec kKernel>() {
        using Chosen = Config<Element, kKernel>;
        cuda::launch_with_shared<Shared<Chosen>>(backward_kernel<Chosen>, blocks, kThreads, queue, params);
      });
}

}  // namespace braid::sm90::backward
