#include <vector>

#include "cuda/attention/tangent/params.h"
#include "cuda/runtime/launch.cuh"

namespace braid::cuda {
namespace {

constexpr int kClearThreads = 256;

struct ClearParams {
  Extent extent;
  Output lse_tangent;
};

__global__ void __launch_bounds__(kClearThreads)
    clear_lse_tangent_kernel(const __grid_constant__ ClearParams params) {
  follow_previous_kernel();
  const int index = static_cast<int>(blockIdx.x * kClearThreads + threadIdx.x);
  if (index / params.extent.heads < params.extent.positions())
    *params.lse_tangent.at<float>(params.extent.head_at(index)) = 0;
}

}  // namespace

TangentParams prepare_tangents(const Forward& problem, Queue& queue) {
  std::vector<Output> lse_tangents;
  lse_tangents.reserve(problem.queries.size());
  for (const QueryOperand& piece : problem.queries) {
    lse_tangents.push_back(piece.lse_tangent);
    const int sites = static_cast<int>(piece.extent.positions()) * piece.extent.heads;
    if (!piece.lse_tangent.present() || !piece.mask.present() || sites == 0) continue;
    launch_early(clear_lse_tangent_kernel, {dim3(ceil_div(sites, kClearThreads)), kClearThreads}, queue,
                 {piece.extent, piece.lse_tangent});
  }
  return {{lse_tangents, queue}, problem.dense_mask_tangent};
}

}  // namespace braid::cuda
