// The ends of `regroup`: each head's first order and moments, and the probes.
#include "cuda/runtime/launch.cuh"
#include "cuda/sparse/rows.cuh"
#include "cuda/sparse/sparse.h"
#include "cuda/tile/thread_group.cuh"
#include "plan/regroup.h"

namespace braid::cuda {
namespace {

/// A thread block's mean of some rows. NaN and infinity count as 0, so they spoil no other row.
template <int kThreads>
class RowAverage {
 public:
  /// Averages `map(element, channel)` over `row_at(0)` to `row_at(count - 1)`. Thread c gets channel c.
  template <typename RowAt, typename Map>
  __device__ float run(int count, int channels, RowAt row_at, Map map) {
    const float share = 1 / static_cast<float>(max(count, 1));
    WideRun sums{};
#pragma unroll 4
    for (int row = held_row(); row < count; row += kRows) {
      const WideRun run = WideRun::of(load_held(row_at(row), channels));
      sums = WideRun::generate([&](int index) {
        return sums[index] + share * plan::finite_or_zero(map(run[index], held_channel() + index));
      });
    }
    __syncthreads();
    store_held(partials_[held_row()], sparse::kMaxChannels, sums.rounded<float>());
    __syncthreads();
    float mean = 0;
    for (int row = 0; row < kRows; ++row) mean += partials_[row][threadIdx.x % sparse::kMaxChannels];
    return mean;
  }

  template <typename RowAt>
  __device__ float run(int count, int channels, RowAt row_at) {
    return run(count, channels, row_at, [](float element, int /*channel*/) { return element; });
  }

 private:
  static_assert(kThreads >= sparse::kMaxChannels);
  static constexpr int kRows = kThreads / kSparseRowLanes;

  alignas(16) float partials_[kRows][sparse::kMaxChannels];
};

constexpr int kStartThreads = 1024;

/// A thread block for each head of the queries and then of the keys: its first order, and its moments.
template <typename Element>
__global__ void __launch_bounds__(kStartThreads, 1)
    start_order_kernel(const __grid_constant__ sparse::Sample sample) {
  __shared__ RowAverage<kStartThreads> average;
  __shared__ float channels[sparse::kMaxChannels];
  follow_previous_kernel();
  const int key_head = static_cast<int>(blockIdx.x) - sample.queries.heads;
  const int head = key_head < 0 ? static_cast<int>(blockIdx.x) : key_head;
  const sparse::Grouping& side = key_head < 0 ? sample.queries : sample.keys;
  const bool holds_channel = threadIdx.x < sparse::kMaxChannels;

  const int live = plan::order_live_first<WholeBlock<kStartThreads>>(side, head);
  const int count = min(live, sparse::kMomentSamples);
  const auto sample_of = [&](const sparse::Pieces<const void>& pieces) {
    return [=, rows = OrderedRows<Element>(pieces, side.order(head), live, head)](int index) {
      return rows[sampled<sparse::kMomentSamples>(index, live)];
    };
  };
  const float mean = average.run(count, sample.signature.head_dim, sample_of(side.rows));
  if (holds_channel) side.mean(head)[threadIdx.x] = mean;
  if (key_head < 0) return;

  const int value_dim = sample.signature.value_dim;
  const float value_mean = average.run(count, value_dim, sample_of(sample.values));
  if (holds_channel) channels[threadIdx.x] = value_mean;
  __syncthreads();
  const float variance = average.run(
      count, value_dim, sample_of(sample.values),
      [&](float value, int channel) { return (value - channels[channel]) * (value - channels[channel]); });
  if (holds_channel) channels[threadIdx.x] = variance;
  __syncthreads();
  if (threadIdx.x > 0) return;
  float total = 0;
  for (const float of_channel : channels) total += of_channel;
  sample.variances[head] = total;
}

/// A thread block for each probe, with a thread for each channel.
template <typename Element>
__global__ void __launch_bounds__(sparse::kMaxChannels, 8)
    make_probes_kernel(const __grid_constant__ sparse::Sample sample) {
  __shared__ RowAverage<sparse::kMaxChannels> average;
  follow_previous_kernel();
  const int head = static_cast<int>(blockIdx.x) / sample.queries.blocks();
  const int block = static_cast<int>(blockIdx.x) % sample.queries.blocks();
  const int first = block * sparse::kBlockRows;
  const int channels = sample.signature.head_dim;
  const OrderedRows<Element> queries(sample.queries, head);
  const float mean = average.run(min(queries.live() - first, sparse::kBlockRows), channels,
                                 [&](int index) { return queries[first + index]; });
  if (const auto channel = static_cast<int>(threadIdx.x); channel < channels)
    sample.probes.at<Element>({.row = block, .head = head})[channel] = static_cast<Element>(mean);
}

}  // namespace

void regroup(const sparse::Sample& sample, Queue& queue) {
  visit_activation_type(sample.signature.dtype, [&]<typename Element>(Element) {
    const dim3 heads(sample.queries.heads + sample.keys.heads);
    launch_early(start_order_kernel<Element>, {heads, kStartThreads}, queue, sample);
    describe_rows(sample, queue);
    bisect_rows(sample, queue);
    const dim3 probes(sample.queries.heads * sample.queries.blocks());
    launch_early(make_probes_kernel<Element>, {probes, sparse::kMaxChannels}, queue, sample);
  });
}

}  // namespace braid::cuda
