#include <algorithm>
#include <vector>

#include "cuda/sm80/backward/params.h"

namespace braid::sm80::backward {
namespace {

Params make_params(const Backward& problem, const cuda::BackwardParams& common, cuda::Queue& queue) {
  const Forward& forward = problem.forward;
  std::vector<RowPair> queries;
  queries.reserve(forward.queries.size());
  for (const QueryOperand& piece : forward.queries)
    queries.push_back({piece.q, problem.results[queries.size()].out});
  std::vector<KeySource> keys;
  keys.reserve(forward.keys.size());
  for (const KeyOperand& piece : forward.keys)
    keys.push_back({{piece.k, piece.v}, {piece.mask, problem.keys[keys.size()]}});
  return {common, {queries, queue}, {keys, queue}, problem.query_sums};
}

/// Each release of the dQ semaphore stalls a warp that computes. So there are few, where the next tile is far
/// enough behind not to wait for them.
int choose_granularity(std::int64_t lag) {
  constexpr std::int64_t kMostQueries = 256;
  return static_cast<int>(std::clamp<std::int64_t>(lag / 2, 1, kMostQueries));
}

void add_row_bias_gradient(const Backward& problem, const cuda::Queue& queue) {
  Output target = problem.mask_gradient;
  for (std::size_t index = 0; index < problem.results.size(); ++index) {
    const QueryOperand& piece = problem.forward.queries[index];
    const Input& lse_gradient = problem.results[index].lse;
    if (lse_gradient.present() && piece.extent.elements() > 0)
      launch_kernel({piece.extent, piece.lse.as_input(), lse_gradient, target}, queue);
    target = target.from_row(piece.extent.rows);
  }
}

}  // namespace

void run(const cuda::KernelSpec& kernel, const Backward& problem, cuda::Queue& queue) {
  const cuda::BackwardLaunch launch =
      cuda::prepare_backward(kernel, problem, {cuda::sum_order(problem)}, queue);
  if (launch.blocks == 0) return;
  const Signature& signature = problem.forward.signature;
  Params params = make_params(problem, launch.params, queue);
  params.semaphore_granularity = choose_granularity(launch.lag);
  for (; params.first_channel < signature.widest_dim(); params.first_channel += kernel.channels) {
    if (params.first_channel > 0) queue.clear(params.tile_counter, launch.counter_bytes);
    launch_kernel(kernel, params, signature.dtype, launch.blocks, queue);
  }
}

void add_mask_gradient(const cuda::KernelSpec& kernel, const Backward& problem, cuda::Queue& queue) {
  if (problem.mask_gradient.channel_stride == 0) return add_row_bias_gradient(problem, queue);

  // Split-Q would let several thread blocks add to an entry that all queries share.
  const cuda::BackwardLaunch launch = cuda::prepare_backward(
      kernel, problem, {.may_split_tiles = problem.mask_gradient.row_stride != 0}, queue);
  if (launch.blocks == 0) return;
  const MaskGradientParams params{make_params(problem, launch.params, queue), problem.mask_gradient};
  launch_kernel(kernel, params, problem.forward.signature.dtype, launch.blocks, queue);
}

}  // namespace braid::sm80::backward
