// Combines attention results over disjoint sets of keys.
#include <algorithm>
#include <cfloat>

#include "common/table.h"
#include "cuda/element.cuh"
#include "cuda/rowwise/rowwise.h"

namespace braid::cuda {
namespace {

constexpr int kThreads = 256;

struct MergeParams {
  Table<MergePart, 16> parts;
  Extent extent;
  Output out;
  Output lse;
};

/// Each thread takes kVector channels of one site; a site's threads are one row of the block.
template <typename Element, int kVector>
__global__ void __launch_bounds__(kThreads) merge_kernel(const __grid_constant__ MergeParams params) {
  struct alignas(kVector * sizeof(Element)) Vector {
    Element elements[kVector];
  };
  const Extent& extent = params.extent;
  const int index = static_cast<int>(blockIdx.x * blockDim.y + threadIdx.y);
  const int position = index / extent.heads;
  if (position >= extent.positions()) return;
  const Site site{position / extent.rows, position % extent.rows, index % extent.heads};
  const auto lse_of = [&](int part) { return *params.parts[part].lse.template at<float>(site); };

  float max = -FLT_MAX;
  for (int part = 0; part < params.parts.size(); ++part) max = fmaxf(max, lse_of(part));
  float sum = 0;
  for (int part = 0; part < params.parts.size(); ++part) sum += expf(lse_of(part) - max);
  if (threadIdx.x == 0) *params.lse.at<float>(site) = max + logf(sum);

  const int stride = static_cast<int>(blockDim.x) * kVector;
  for (int channel = static_cast<int>(threadIdx.x) * kVector; channel < extent.channels; channel += stride) {
    float totals[kVector] = {};
    for (int part = 0; part < params.parts.size(); ++part) {
      const float lse = lse_of(part);
      if (lse == -kInfinity) continue;
      const float weight = expf(lse - max) / sum;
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

}  // namespace

void merge(const Merge& job, Queue& queue) {
  const MergeParams params{.parts = {job.parts, queue}, .extent = job.extent, .out = job.out, .lse = job.lse};
  visit_activation_type(job.out.dtype, [&]<typename Element>(Element) {
    constexpr int kWide = 16 / sizeof(Element);
    const bool wide =
        job.extent.channels % kWide == 0 && is_aligned(job.out, 16) &&
        std::ranges::all_of(job.parts, [](const MergePart& part) { return is_aligned(part.out, 16); });
    const int threads_per_site = std::clamp(job.extent.channels / (wide ? kWide : 1), 1, kWarpSize);
    const int sites_per_block = kThreads / threads_per_site;
    const int blocks = ceil_div(static_cast<int>(job.extent.positions()) * job.extent.heads, sites_per_block);
    const auto kernel = wide ? merge_kernel<Element, kWide> : merge_kernel<Element, 1>;
    kernel<<<blocks, dim3(threads_per_site, sites_per_block), 0, queue.stream()>>>(params);
  });
  check(cudaGetLastError(), "launch the merge");
}

}  // namespace braid::cuda
