#include "cuda/sm90/forward/kernel.cuh"

namespace braid::sm90::forward {

void launch_bfloat16_kernel(const Params& params, Variant variant, int blocks, const cuda::Queue& queue) {
  launch_kernel<__nv_bfloat16>(params, variant, blocks, queue);
}

}  // namespace braid::sm90::forward
