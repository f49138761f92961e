// The mean and inverse standard deviation of each row over all its heads.
#include "cuda/norm_rope/norm_rope.h"
#include "cuda/tile/element.cuh"

namespace braid::cuda {
namespace {

constexpr int kMomentWarps = 4;

/// The sum of `term(x)` over one position, in every lane. Lanes read kVector elements at a time.
template <typename Element, int kVector, typename Term>
__device__ float sum_over_heads(const Input& tensor, const Extent& extent, Site site, Term term) {
  using Vector = cuda::Vector<Element, kVector>;
  const unsigned per_head = extent.channels / kVector;
  const unsigned count = extent.heads * per_head;
  float total = 0;
#pragma unroll 4
  for (unsigned index = lane_index(); index < count; index += kWarpSize) {
    site.head = static_cast<int>(index / per_head);
    const Element* first = tensor.at<Element>(site) + index % per_head * kVector * tensor.channel_stride;
    const Vector vector = *reinterpret_cast<const Vector*>(first);
#pragma unroll
    for (const Element element : vector.elements) total += term(static_cast<float>(element));
  }
  return lane_sum<kWarpSize>(total);
}

/// One warp for each position.
template <typename Element, int kVector>
__global__ void __launch_bounds__(kMomentWarps* kWarpSize)
    measure_kernel(const Input tensor, const Extent extent, NormKind kind, float eps, Moments* moments) {
  const int position = static_cast<int>(blockIdx.x) * kMomentWarps + warp_index();
  if (position >= extent.positions()) return;
  const Site site{position / extent.rows, position % extent.rows, 0};
  const float count = static_cast<float>(extent.heads) * static_cast<float>(extent.channels);
  const auto average = [&](auto term) {
    return sum_over_heads<Element, kVector>(tensor, extent, site, term) / count;
  };

  const float mean = kind == NormKind::kLayer ? average([](float x) { return x; }) : 0;
  const float variance = average([&](float x) { return (x - mean) * (x - mean); });
  if (lane_index() == 0) moments[position] = {mean, rsqrtf(variance + eps)};
}

}  // namespace

const Moments* measure_across_heads(const Input& tensor, const Extent& extent, const RowTransform& transform,
                                    Queue& queue) {
  if (transform.scope != NormScope::kAllHeads || extent.elements() == 0) return nullptr;
  auto* const moments = static_cast<Moments*>(queue.allocate(extent.positions() * sizeof(Moments)));
  const int blocks = ceil_div(static_cast<int>(extent.positions()), kMomentWarps);
  visit_activation_type(tensor.dtype, [&]<typename Element>(Element) {
    constexpr int kWide = 16 / sizeof(Element);
    const bool wide = is_aligned(tensor, 16) && extent.channels % kWide == 0;
    const auto kernel = wide ? measure_kernel<Element, kWide> : measure_kernel<Element, 1>;
    kernel<<<blocks, kMomentWarps * kWarpSize, 0, queue.stream()>>>(tensor, extent, transform.kind,
                                                                    transform.eps, moments);
  });
  check(cudaGetLastError(), "launch the norm across heads");
  return moments;
}

}  // namespace braid::cuda
