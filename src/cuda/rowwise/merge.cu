// Merges attention results over disjoint key sets, O = sum_i w_i O_i, and computes the gradients of that.
#include <algorithm>

#include "base/table.h"
#include "cuda/rowwise/rowwise.h"
#include "cuda/tile/element.cuh"
#include "ir/merge_weights.h"

namespace braid::cuda {
namespace {

constexpr int kMergeThreads = 256;

using MergeParts = Table<MergePart, 16>;

struct MergeParams {
  MergeParts parts;
  Extent extent;
  Output out;
  Output lse;
};

/// Each thread takes kVector channels at a time, and threadIdx.y selects the site.
template <typename Element, int kVector>
__global__ void __launch_bounds__(kMergeThreads) merge_kernel(const __grid_constant__ MergeParams params) {
  using Vector = cuda::Vector<Element, kVector>;
  const Extent& extent = params.extent;
  const int index = static_cast<int>(blockIdx.x * blockDim.y + threadIdx.y);
  if (index / extent.heads >= extent.positions()) return;
  const Site site = extent.head_at(index);
  const MergeWeights<float, MergeParts> weights(params.parts, site);
  if (threadIdx.x == 0) *params.lse.at<float>(site) = weights.lse();

  const int stride = static_cast<int>(blockDim.x) * kVector;
  for (int channel = static_cast<int>(threadIdx.x) * kVector; channel < extent.channels; channel += stride) {
    float totals[kVector] = {};
    for (int part = 0; part < params.parts.size(); ++part) {
      if (weights.ignores(part)) continue;
      const float weight = weights.of(part);
      const Input& out = params.parts[part].out;
      const Vector vector =
          *reinterpret_cast<const Vector*>(out.at<Element>(site) + channel * out.channel_stride);
#pragma unroll
      for (int at = 0; at < kVector; ++at) totals[at] += weight * static_cast<float>(vector.elements[at]);
    }
    Vector rounded;
#pragma unroll
    for (int at = 0; at < kVector; ++at) rounded.elements[at] = Element(totals[at]);
    *reinterpret_cast<Vector*>(params.out.at<Element>(site) + channel * params.out.channel_stride) = rounded;
  }
}

struct MergeBackwardParams {
  MergeParts parts;
  Table<MergePartGradients, 16> gradients;
  Extent extent;
  ResultGradients result;
};

/// One warp per site computes dO_i = w_i dO and dLSE_i = w_i (dO . O_i - sum_j w_j dO . O_j + dLSE). Each dO
/// . O_i is kept in dLSE_i's memory until the sum is known.
template <typename Element>
__global__ void __launch_bounds__(kMergeThreads)
    merge_backward_kernel(const __grid_constant__ MergeBackwardParams params) {
  const Extent& extent = params.extent;
  const int index = static_cast<int>(blockIdx.x) * (kMergeThreads / kWarpSize) + warp_index();
  if (index / extent.heads >= extent.positions()) return;
  const Site site = extent.head_at(index);
  const MergeWeights<float, MergeParts> weights(params.parts, site);
  const auto element = [&](const auto& tensor, int channel) -> auto& {
    return tensor.template at<Element>(site)[channel * tensor.channel_stride];
  };

  float baseline = -*params.result.lse.at<float>(site);
  for (int part = 0; part < params.parts.size(); ++part) {
    const bool counts = !weights.ignores(part);
    const float weight = counts ? weights.of(part) : 0;
    float dot = 0;
#pragma unroll 4
    for (int channel = lane_index(); channel < extent.channels; channel += kWarpSize) {
      const float gradient = counts ? static_cast<float>(element(params.result.out, channel)) : 0;
      dot += counts ? gradient * static_cast<float>(element(params.parts[part].out, channel)) : 0;
      element(params.gradients[part].out, channel) = Element(weight * gradient);
    }
    dot = lane_sum<kWarpSize>(dot);
    baseline = fmaf(weight, dot, baseline);
    if (lane_index() == 0) *params.gradients[part].lse.template at<float>(site) = dot;
  }
  for (int part = 0; lane_index() == 0 && part < params.parts.size(); ++part) {
    float& gradient = *params.gradients[part].lse.template at<float>(site);
    gradient = weights.ignores(part) ? 0 : weights.of(part) * (gradient - baseline);
  }
}

}  // namespace

void merge_backward(const MergeBackward& job, Queue& queue) {
  const MergeBackwardParams params{{job.parts, queue}, {job.gradients, queue}, job.extent, job.result};
  const int blocks =
      ceil_div(static_cast<int>(job.extent.positions()) * job.extent.heads, kMergeThreads / kWarpSize);
  visit_activation_type(job.result.out.dtype, [&]<typename Element>(Element) {
    merge_backward_kernel<Element><<<blocks, kMergeThreads, 0, queue.stream()>>>(params);
  });
  check(cudaGetLastError(), "launch the gradient of the merge");
}

void merge(const Merge& job, Queue& queue) {
  const MergeParams params{.parts = {job.parts, queue}, .extent = job.extent, .out = job.out, .lse = job.lse};
  visit_activation_type(job.out.dtype, [&]<typename Element>(Element) {
    constexpr int kWide = 16 / sizeof(Element);
    const bool wide =
        job.extent.channels % kWide == 0 && is_aligned(job.out, 16) &&
        std::ranges::all_of(job.parts, [](const MergePart& part) { return is_aligned(part.out, 16); });
    const int threads_per_site = std::clamp(job.extent.channels / (wide ? kWide : 1), 1, kWarpSize);
    const int sites_per_block = kMergeThreads / threads_per_site;
    const int blocks = ceil_div(static_cast<int>(job.extent.positions()) * job.extent.heads, sites_per_block);
    const auto kernel = wide ? merge_kernel<Element, kWide> : merge_kernel<Element, 1>;
    kernel<<<blocks, dim3(threads_per_site, sites_per_block), 0, queue.stream()>>>(params);
  });
  check(cudaGetLastError(), "launch the merge");
}

}  // namespace braid::cuda
