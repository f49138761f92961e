#include <vector>

#include "cuda/sm90/attention.h"
#include "cuda/sm90/backward/config.h"
#include "cuda/sm90/backward/params.h"
#include "cuda/sm90/reserve_sms.h"

namespace braid::sm90::backward {
namespace {

decltype(Params::queries) query_table(const Backward& problem, int step_queries, cuda::Queue& queue) {
  std::vector<QuerySource> sources;
  sources.reserve(problem.results.size());
  for (const QueryOperand& piece : problem.forward.queries) {
    sources.push_back({make_map(piece.q, piece.extent, step_queries),
                       make_map(problem.results[sources.size()].out,
                                problem.forward.signature.of_values(piece.extent), step_queries)});
  }
  return {sources, queue};
}

decltype(Params::keys) key_table(const Backward& problem, cuda::Queue& queue) {
  std::vector<KeySource> sources;
  sources.reserve(problem.keys.size());
  for (const KeyOperand& piece : problem.forward.keys) {
    sources.push_back({make_map(piece.k, piece.extent, kTileRows),
                       make_map(piece.v, problem.forward.signature.of_values(piece.extent), kTileRows),
                       {piece.mask, problem.keys[sources.size()]}});
  }
  return {sources, queue};
}

/// Under a block mask, the tiles in flight are at scattered queries of one head. If its Q, dO and dQ do not
/// all fit in L2, it is best to keep dQ, which each step would otherwise both read from memory and write
/// back.
bool streams_queries(const Forward& problem, const cuda::Gpu& gpu) {
  const Signature& signature = problem.signature;
  const std::int64_t row_bytes = 2 * (signature.head_dim + signature.value_dim) + 4 * signature.head_dim;
  return problem.blocks && total_rows(problem.queries) * row_bytes > gpu.l2_bytes;
}

}  // namespace

Params make_params(const cuda::KernelSpec& kernel, const Backward& problem,
                   const cuda::BackwardParams& common, cuda::Queue& queue) {
  const Signature& signature = problem.forward.signature;
  const Extent all_queries{signature.samples, common.query_count, signature.heads, signature.head_dim};
  return {{make_map(problem.query_sums.as_input(), all_queries, kernel.step_rows),
           query_table(problem, kernel.step_rows, queue), key_table(problem, queue)},
          common};
}

void run(const cuda::KernelSpec& kernel, const Backward& problem, cuda::Queue& queue) {
  const Forward& forward = problem.forward;
  const Signature& signature = forward.signature;
  const cuda::BackwardLaunch launch =
      cuda::prepare_backward(kernel, problem, {cuda::sum_order(problem)}, queue);
  if (launch.blocks == 0) return;

  Params params = make_params(kernel, problem, launch.params, queue);
  params.streams_queries = streams_queries(forward, queue.gpu());
  for (; params.first_channel < signature.widest_dim(); params.first_channel += kernel.gradient_channels()) {
    if (params.first_channel > 0) queue.clear(params.tile_counter, launch.counter_bytes);
    reserve_sms(forward.round.spare_sms, queue);
    launch_kernel(kernel, params, signature.dtype, launch.blocks, queue);
  }
}

}  // namespace braid::sm90::backward
