#include "cuda/sm80/tangent/params.h"

namespace braid::sm80::tangent {

void run(const cuda::KernelSpec& kernel, const Forward& problem, cuda::Queue& queue) {
  const auto [params, blocks] =
      forward::prepare_launch(kernel, problem, cuda::tangent_row_bytes(kernel.channels), queue);
  launch_kernel(kernel, {params, cuda::prepare_tangents(problem, queue)}, problem.signature.dtype, blocks,
                queue);
}

}  // namespace braid::sm80::tangent
