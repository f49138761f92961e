#include <algorithm>
#include <vector>

#include "cuda/attention/plan_prepass.h"
#include "cuda/sm80/forward/params.h"
#include "plan/planner.h"

namespace braid::sm80::forward {

decltype(Params::queries) query_table(const Forward& problem, cuda::Queue& queue) {
  std::vector<QuerySource> sources;
  sources.reserve(problem.queries.size());
  for (const QueryOperand& piece : problem.queries)
    sources.push_back({piece.q, cuda::make_query_info(piece, queue)});
  return {sources, queue};
}

Launch prepare_launch(const cuda::KernelSpec& kernel, const Forward& problem, int chunk_row_bytes,
                      cuda::Queue& queue) {
  const int resident_blocks = blocks_per_sm(kernel) * queue.gpu().sms;
  const plan::PlanPrepass prepass = plan::make_plan(problem, {kernel.tile_rows}, resident_blocks, queue);
  cuda::complete(prepass, queue);

  std::vector<RowPair> keys;
  keys.reserve(problem.keys.size());
  for (const KeyOperand& piece : problem.keys) keys.push_back({piece.k, piece.v});

  const dim3 blocks(prepass.tiles, ceil_div(problem.signature.value_dim, kernel.channels));
  Params params{cuda::make_forward_params(problem, prepass.plan), query_table(problem, queue), {keys, queue}};
  if (cuda::exceeds_chunk(problem.keys, kernel.step_rows, problem.signature.dtype)) {
    const int count =
        static_cast<int>(std::min<std::int64_t>(std::int64_t{blocks.x} * blocks.y, resident_blocks));
    const std::size_t slot_bytes = std::size_t{1} * kernel.tile_rows * chunk_row_bytes;
    params.chunk_slots = {queue.allocate(count * slot_bytes), queue.allocate_array<int>(count), count};
    queue.clear(params.chunk_slots.locks, count * sizeof(int));
  }
  return {params, blocks};
}

void run(const cuda::KernelSpec& kernel, const Forward& problem, cuda::Queue& queue) {
  const auto [params, blocks] = prepare_launch(kernel, problem, kernel.carried_bytes(), queue);
  launch_kernel(kernel, params, problem.signature.dtype, blocks, queue);
}

}  // namespace braid::sm80::forward
