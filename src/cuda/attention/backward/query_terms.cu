// The backward preprocess kernel: each query's LSE and delta = rowsum(dO * O) - dLSE, in one pass.
#include "cuda/attention/backward/params.h"
#include "cuda/rowwise/run.cuh"
#include "cuda/runtime/launch.cuh"

namespace braid::cuda {
namespace {

constexpr int kTermThreads = 256;
constexpr int kTermLanes = 16;

struct TermsParams {
  Extent extent;  ///< Of the output.
  int head_dim;
  Input out;
  Input lse;
  ResultGradients gradients;
  Output sums;  ///< The fp32 dQ accumulator. It and `terms` start at the piece's first row.
  QueryTerms* terms;
  int all_rows;
  bool clears_sums;
};

template <typename Element>
__global__ void __launch_bounds__(kTermThreads) terms_kernel(const __grid_constant__ TermsParams params) {
  follow_previous_kernel();
  const Extent& extent = params.extent;
  const int index = static_cast<int>(blockIdx.x * blockDim.y + threadIdx.y);
  const bool exists = index / extent.heads < extent.positions();
  const Site site = extent.head_at(exists ? index : 0);
  const float lse = *params.lse.at<float>(site);
  const float lse_gradient = params.gradients.lse.present() ? *params.gradients.lse.at<float>(site) : 0;

  float delta = 0;
  for (unsigned run = threadIdx.x; run * kRunChannels < extent.channels; run += kTermLanes) {
    const auto out = reinterpret_cast<const Run<Element>*>(params.out.at<Element>(site))[run];
    const auto gradient = reinterpret_cast<const Run<Element>*>(params.gradients.out.at<Element>(site))[run];
#pragma unroll
    for (int pair = 0; pair < kRunChannels / 2; ++pair) {
      const float2 a = out.pairs[pair].widened();
      const float2 b = gradient.pairs[pair].widened();
      delta = fmaf(a.x, b.x, fmaf(a.y, b.y, delta));
    }
  }
  delta = lane_sum<kTermLanes>(delta) - lse_gradient;
  if (!exists) return;

  auto* const sums = reinterpret_cast<float4*>(params.sums.at<float>(site));
  for (unsigned four = threadIdx.x; params.clears_sums && four * 4 < params.head_dim; four += kTermLanes)
    sums[four] = {};
  if (threadIdx.x != 0) return;
  params.terms[(site.sample * extent.heads + site.head) * params.all_rows + site.row] =
      QueryTerms::of(lse, params.gradients.refined_at(site), delta);
}

__global__ void __launch_bounds__(kTermThreads) large_lse_kernel(const __grid_constant__ LargeLseScan job) {
  follow_previous_kernel();
  const unsigned position = blockIdx.x * kTermThreads + threadIdx.x;
  if (position < job.extent.positions()) job.run(job.extent.site_at(position));
}

}  // namespace

void find_large_lses(const LargeLseScan& job, const Queue& queue) {
  const int blocks = ceil_div(static_cast<int>(job.extent.positions()), kTermThreads);
  if (blocks > 0) launch_early(large_lse_kernel, {dim3(blocks), dim3(kTermThreads)}, queue, job);
}

const QueryTerms* prepare_queries(const Backward& problem, Queue& queue) {
  const Signature& signature = problem.forward.signature;
  const int all_rows = total_rows(problem.forward.queries);
  if (all_rows == 0 || signature.heads == 0) return nullptr;
  auto* const terms =
      queue.allocate_array<QueryTerms>(std::size_t{1} * signature.samples * signature.heads * all_rows);
  void (*kernel)(TermsParams) = nullptr;
  visit_activation_type(signature.dtype, [&]<typename Element>(Element) { kernel = terms_kernel<Element>; });
  int first_row = 0;
  for (std::size_t index = 0; index < problem.results.size(); ++index) {
    const QueryOperand& piece = problem.forward.queries[index];
    if (piece.extent.rows == 0) continue;
    const int sites = static_cast<int>(piece.extent.positions()) * signature.heads;
    launch_early(
        kernel,
        {dim3(ceil_div(sites, kTermThreads / kTermLanes)), dim3(kTermLanes, kTermThreads / kTermLanes)},
        queue,
        {signature.of_values(piece.extent), signature.head_dim, piece.out.as_input(), piece.lse.as_input(),
         problem.results[index], problem.query_sums.from_row(first_row), terms + first_row, all_rows,
         problem.forward.round.is_first});
    first_row += piece.extent.rows;
  }
  return terms;
}

}  // namespace braid::cuda
