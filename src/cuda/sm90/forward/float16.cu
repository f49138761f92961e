#include "cuda/sm90/forward/kernel.cuh"

namespace braid::sm90::forward {

void launch_float16_kernel(const Params& params, Variant variant, int blocks, const cuda::Queue& queue) {
  launch_kernel<__half>(params, variant, blocks, queue);
}

}  // namespace braid::sm90::forward
