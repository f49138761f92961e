#include "cuda/sm90/attention.h"
#include "cuda/sm90/tangent/params.h"

namespace braid::sm90::tangent {

void run(const cuda::KernelSpec& kernel, const Forward& problem, cuda::Queue& queue) {
  const auto [query_params, blocks] =
      forward::make_schedule(problem, {kernel.step_rows, kernel.channels}, queue);
  Params params{{query_params, forward::key_table(problem, kernel.step_rows, queue)},
                cuda::prepare_tangents(problem, queue)};
  if (cuda::exceeds_chunk(problem.keys, kernel.step_rows, problem.signature.dtype))
    params.chunks =
        queue.allocate(std::size_t{kTileRows} * blocks * cuda::tangent_row_bytes(kernel.channels));
  launch_kernel(kernel, params, problem.signature.dtype, blocks, queue);
}

}  // namespace braid::sm90::tangent
