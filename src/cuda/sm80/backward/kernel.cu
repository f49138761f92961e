// The mma.sync backward kernel: one persistent block on each SM.
#include "cuda/launch.cuh"
#include "cuda/sm80/backward/mainloop.cuh"
#include "cuda/sm80/shapes.h"

namespace braid::sm80::backward {
namespace {

constexpr int kThreads = cuda::kKeyWarps * cuda::kWarpSize;

template <typename Config>
__global__ void __launch_bounds__(kThreads, 1) backward_kernel(const __grid_constant__ Params params) {
  static_assert(sizeof(Shared<Config>) <= kMostSharedBytes);
  extern __shared__ __align__(1024) std::byte memory[];
  Mainloop<Config>(params, *reinterpret_cast<Shared<Config>*>(memory)).run();
}

}  // namespace

void launch_kernel(const Params& params, DType dtype, int channels, int blocks, const cuda::Queue& queue) {
  visit_shape<kHalfShapes, kFloatShapes>(dtype, channels, [&]<typename Element, Shape kShape>() {
    using Kind = Config<Element, kShape>;
    cuda::launch(backward_kernel<Kind>, {dim3(blocks), kThreads, sizeof(Shared<Kind>)}, queue, params);
  });
}

}  // namespace braid::sm80::backward
