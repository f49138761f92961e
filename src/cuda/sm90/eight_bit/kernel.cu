// The 8-bit kernel. Its warps have the roles of the exact one's, and the query warps are the very same.
#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/sm90/eight_bit/block_loader.cuh"
#include "cuda/sm90/eight_bit/mainloop.cuh"

namespace braid::sm90::eight_bit {
namespace {

using forward::kThreads;

template <typename Config>
__global__ void __launch_bounds__(kThreads, 1) eight_bit_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<Config>*>(memory);
  shared.init();
  cuda::follow_previous_kernel();

  const int warp = cuda::warp_index();
  if (warp < kGroupWarps) {
    ptx::shrink_registers<forward::kFeederRegisters>();
    if (warp < 1) {
      BlockLoader<Config>(params, shared).run();
    } else {
      forward::load_queries(params, shared, warp - 1);
    }
  } else {
    ptx::grow_registers<forward::kMathRegisters>();
    Mainloop<Config>(params, shared, warp - kGroupWarps).run();
  }
}

template <typename Config>
void launch(const Params& params, int blocks, const cuda::Queue& queue) {
  cuda::launch_with_shared<Shared<Config>>(eight_bit_kernel<Config>, blocks, kThreads, queue, params);
}

template <typename Element>
void launch_for(const Params& params, int blocks, const cuda::Queue& queue) {
  if (std::max(params.head_dim, params.value_dim) <= kChannels / 2)
    return launch<Config<Element, kChannels / 2>>(params, blocks, queue);
  launch<Config<Element, kChannels>>(params, blocks, queue);
}

}  // namespace

void launch_kernel(const Params& params, DType dtype, int blocks, const cuda::Queue& queue) {
  if (dtype == DType::kFloat16) return launch_for<__half>(params, blocks, queue);
  launch_for<__nv_bfloat16>(params, blocks, queue);
}

}  // namespace braid::sm90::eight_bit
