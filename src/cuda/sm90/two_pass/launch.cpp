#include <vector>

#include "cuda/sm90/attention.h"
#include "cuda/sm90/reserve_sms.h"
#include "cuda/sm90/two_pass/params.h"

namespace braid::sm90::two_pass {
namespace {

/// The tile scheduler would otherwise write O and the LSE of hidden queries, which here are inputs.
Forward without_results(Forward problem) {
  for (QueryOperand& piece : problem.queries) piece.out = piece.lse = {};
  problem.signature.value_dim = 0;
  return problem;
}

decltype(QueryKernelParams::keys) exchanged_key_table(const Forward& problem, int step_keys,
                                                      cuda::Queue& queue) {
  std::vector<forward::KeySource> sources;
  sources.reserve(problem.keys.size());
  for (const KeyOperand& piece : problem.keys) {
    sources.push_back({.k = make_map(piece.v, problem.signature.of_values(piece.extent), step_keys),
                       .v = make_map(piece.k, piece.extent, step_keys)});
  }
  return {sources, queue};
}

decltype(QueryKernelParams::out_gradients) out_gradient_table(const Backward& problem, cuda::Queue& queue) {
  std::vector<CUtensorMap> maps;
  maps.reserve(problem.results.size());
  for (const QueryOperand& piece : problem.forward.queries) {
    maps.push_back(make_map(problem.results[maps.size()].out,
                            problem.forward.signature.of_values(piece.extent), kTileRows));
  }
  return {maps, queue};
}

void run_query_kernel(const cuda::KernelSpec& kernel, const Backward& problem,
                      const cuda::BackwardParams& common, cuda::Queue& queue) {
  const Forward& forward = problem.forward;
  const auto [query_params, blocks] =
      forward::make_schedule(without_results(forward), {kernel.step_rows, kernel.channels}, queue);
  const QueryKernelParams params{query_params,
                                 exchanged_key_table(forward, kernel.step_rows, queue),
                                 out_gradient_table(problem, queue),
                                 common.terms,
                                 problem.query_sums,
                                 common.query_count,
                                 common.scale_log2};
  reserve_sms(forward.round.spare_sms, queue);
  launch_query_kernel(kernel, params, forward.signature.dtype, blocks, queue);
}

}  // namespace

void run(const cuda::KernelSpec& kernel, const Backward& problem, cuda::Queue& queue) {
  const cuda::BackwardLaunch launch = cuda::prepare_backward(kernel, problem, {}, queue);
  if (launch.blocks == 0) return;

  // This goes first, since dK may overwrite K.
  if (launch.params.terms != nullptr) run_query_kernel(kernel, problem, launch.params, queue);

  const backward::Params params = backward::make_params(kernel, problem, launch.params, queue);
  reserve_sms(problem.forward.round.spare_sms, queue);
  launch_key_kernel(kernel, params, problem.forward.signature.dtype, launch.blocks, queue);
}

}  // namespace braid::sm90::two_pass
