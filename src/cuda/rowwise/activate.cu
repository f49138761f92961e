// An activation function, gated or not, and its gradients, each in one pass over memory.
#include "cuda/rowwise/row_share.cuh"
#include "cuda/rowwise/rowwise.h"
#include "cuda/runtime/launch.cuh"

namespace braid::cuda {
namespace {

/// Thread blocks are small, so that some on each SM load while others compute.
constexpr int kActivateWarps = 4;

template <typename Config>
__global__ void __launch_bounds__(kActivateWarps* kWarpSize)
    activate_kernel(const __grid_constant__ Activate job) {
  follow_previous_kernel();
  const Site site = job.extent.site_at(blockIdx.x);
  RowShare<Config> row(job.extent.channels);
  row.take_in(job.source, site, [](float /*value*/, float source) { return source; });
  visit_function(job, [&](auto function) {
    row.take_in(row, [&](float value, float /*same*/) { return function(value); });
  });
#pragma unroll 1
  for (const Input& factor : job.factors) {
    if (factor.present()) row.take_in(factor, site, [](float value, float other) { return value * other; });
  }
  row.store(job.out, site);
}

}  // namespace

void activate(const Activate& job, Queue& queue) {
  const auto operands = {job.source, job.factors[0], job.factors[1], job.out.as_input()};
  visit_row_config(job.extent.channels, operands, [&]<typename Config>(Config) {
    launch_early(activate_kernel<Config>, row_grid(job.extent, kActivateWarps), queue, job);
  });
}

}  // namespace braid::cuda
