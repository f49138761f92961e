// Moves rows into their new order, with the keys' summaries, and the results back. Memory bounds all three.
#include "cuda/runtime/launch.cuh"
#include "cuda/sparse/rows.cuh"
#include "cuda/sparse/sparse.h"
#include "plan/combine.h"

namespace braid::cuda {
namespace {

/// A thread loads runs of this many rows before it stores any, to keep enough bytes in flight.
constexpr int kRowsInFlight = 4;

/// The means of a part's keys and values, weighted by an online softmax.
class PartSummary {
 public:
  __device__ __forceinline__ void add(float logit, const WideRun& key, const WideRun& value) {
    const float highest = fmaxf(max_, logit);
    const float earlier = total_ * __expf(max_ - highest);
    const float own = __expf(logit - highest);
    max_ = highest;
    total_ = earlier + own;
    const float old_share = __fdividef(earlier, total_);
    const float new_share = __fdividef(own, total_);
    key_ = WideRun::generate([&](int index) { return old_share * key_[index] + new_share * key[index]; });
    value_ =
        WideRun::generate([&](int index) { return old_share * value_[index] + new_share * value[index]; });
  }

  [[nodiscard]] __device__ const WideRun& key() const { return key_; }
  [[nodiscard]] __device__ const WideRun& value() const { return value_; }

 private:
  float max_ = -kInfinity;
  float total_ = 0;
  WideRun key_{};
  WideRun value_{};
};

struct KeyBatchParams {
  sparse::Sample sample;
  sparse::KeyBatch batch;
};

constexpr int kSummaryThreads = sparse::kBlockParts * kSparseRowLanes;

/// A thread block for each block of keys, and half a warp for each part.
template <typename Element>
__global__ void __launch_bounds__(kSummaryThreads, 8)
    summarize_kernel(const __grid_constant__ KeyBatchParams params) {
  follow_previous_kernel();
  const sparse::Sample& sample = params.sample;
  const sparse::KeyBatch& batch = params.batch;
  const int head_dim = sample.signature.head_dim;
  const int value_dim = sample.signature.value_dim;
  const int head = static_cast<int>(blockIdx.x) / sample.keys.blocks();
  const int part = static_cast<int>(blockIdx.x) % sample.keys.blocks() * sparse::kBlockParts + held_row();
  const int key_head = batch.first_head + head;
  const OrderedRows<Element> keys(sample.keys, key_head);
  const OrderedRows<Element> values(sample.values, sample.keys.order(key_head), keys.live(), key_head);
  const WideRun query =
      WideRun::generate([&](int index) { return sample.mean_query(key_head, held_channel() + index); });

  PartSummary summary;
  for (int first = part * sparse::kPartRows; first < (part + 1) * sparse::kPartRows; first += kRowsInFlight) {
    Run<Element> k[kRowsInFlight];
    Run<Element> v[kRowsInFlight];
#pragma unroll
    for (int row = 0; row < kRowsInFlight; ++row) {
      k[row] = load_held(keys[first + row], head_dim);
      v[row] = load_held(values[first + row], value_dim);
    }
#pragma unroll
    for (int row = 0; row < kRowsInFlight; ++row) {
      const Site site{.row = first + row, .head = head};
      const bool is_live = site.row < keys.live();
      store_held(batch.k.at<Element>(site), head_dim, k[row]);
      store_held(batch.v.at<Element>(site), value_dim, v[row]);
      if (head == 0 && held_channel() == 0) batch.mask[site.row] = is_live ? 1 : 0;

      const WideRun key = WideRun::of(k[row]);
      float logit = 0;
#pragma unroll
      for (int index = 0; index < kRunChannels; ++index) logit += query[index] * key[index];
      logit = lane_sum<kSparseRowLanes>(logit);
      if (is_live) summary.add(logit, key, WideRun::of(v[row]));
    }
  }
  const Site site{.row = part, .head = head};
  store_held(batch.summary_k.at<Element>(site), head_dim, summary.key().rounded<Element>());
  store_held(batch.summary_v.at<Element>(site), value_dim, summary.value().rounded<Element>());
}

constexpr int kCopyThreads = 128;

/// The rows that a thread block copies, and how many of those make a block.
constexpr int kCopiedRows = kCopyThreads / kSparseRowLanes * kRowsInFlight;
constexpr int kCopiesPerBlock = sparse::kBlockRows / kCopiedRows;

/// The first of this thread's rows of a batch.
__device__ __forceinline__ Site first_copied(const sparse::QueryBatch& batch) {
  const int copies = batch.blocks * kCopiesPerBlock;
  const auto copy = static_cast<int>(blockIdx.x);
  return {.row = copy % copies * kCopiedRows + held_row() * kRowsInFlight, .head = copy / copies};
}

template <typename Element>
__global__ void __launch_bounds__(kCopyThreads, 8)
    gather_queries_kernel(const __grid_constant__ QueryBatchParams params) {
  follow_previous_kernel();
  const auto& [sample, batch] = params;
  const int channels = sample.signature.head_dim;
  const Site first = first_copied(batch);
  const OrderedRows<Element> queries(sample.queries, batch.first_head + first.head);

  int rows[kRowsInFlight];
#pragma unroll
  for (int index = 0; index < kRowsInFlight; ++index)
    rows[index] = queries.row_at(batch.first_block * sparse::kBlockRows + first.row + index);
  Run<Element> runs[kRowsInFlight];
#pragma unroll
  for (int index = 0; index < kRowsInFlight; ++index)
    runs[index] = load_held(queries.locate(rows[index]), channels);
#pragma unroll
  for (int index = 0; index < kRowsInFlight; ++index)
    store_held(batch.q.at<Element>({.row = first.row + index, .head = first.head}), channels, runs[index]);
}

template <typename Element>
__global__ void __launch_bounds__(kCopyThreads, 4)
    combine_kernel(const __grid_constant__ QueryBatchParams params) {
  follow_previous_kernel();
  const auto& [sample, batch] = params;
  const int channels = sample.signature.value_dim;
  const Site first = first_copied(batch);
  const int out_head = batch.first_head + first.head;
  const int first_position = batch.first_block * sparse::kBlockRows + first.row;

  Run<Element> of_blocks[kRowsInFlight];
  Run<Element> of_summaries[kRowsInFlight];
#pragma unroll
  for (int index = 0; index < kRowsInFlight; ++index) {
    const Site site{.row = first.row + index, .head = first.head};
    of_blocks[index] = load_held(batch.of_blocks.out.at<Element>(site), channels);
    of_summaries[index] = load_held(batch.of_summaries.out.at<Element>(site), channels);
  }

  // Each lane works out the shares and the place of one of the rows, and the others get them from it.
  const int own = lane_index() % kRowsInFlight;
  const plan::Combination own_combination(batch, {.row = first.row + own, .head = first.head},
                                          first_position + own < *sample.queries.live);
  Element* own_target = nullptr;
  if (first_position + own < sample.queries.size) {
    const int row = sample.queries.order(out_head)[first_position + own];
    own_target = sample.out.at<Element>(row, out_head);
    if (const Output lse = sample.lse.from(row, out_head);
        lse.present() && held_channel() / kRunChannels == own)
      *lse.at<float>({}) = own_combination.lse();
  }
#pragma unroll
  for (int index = 0; index < kRowsInFlight; ++index) {
    const int lane = lane_index() - own + index;
    const plan::Combination::Shares shares = from_lane(own_combination.shares(), lane);
    const WideRun blocks = WideRun::of(of_blocks[index]);
    const WideRun summaries = WideRun::of(of_summaries[index]);
    const WideRun out =
        WideRun::generate([&](int channel) { return shares.mix(blocks[channel], summaries[channel]); });
    if (Element* const target = from_lane(own_target, lane))
      store_held(target, channels, out.rounded<Element>());
  }
}

}  // namespace

void summarize(const sparse::Sample& sample, const sparse::KeyBatch& batch, const Queue& queue) {
  visit_activation_type(sample.signature.dtype, [&]<typename Element>(Element) {
    launch_early(summarize_kernel<Element>, {dim3(batch.heads * sample.keys.blocks()), kSummaryThreads},
                 queue, {sample, batch});
  });
}

void gather_queries(const sparse::Sample& sample, const sparse::QueryBatch& batch, const Queue& queue) {
  visit_activation_type(sample.signature.dtype, [&]<typename Element>(Element) {
    launch_early(gather_queries_kernel<Element>, {dim3(batch.lists() * kCopiesPerBlock), kCopyThreads}, queue,
                 {sample, batch});
  });
}

void combine(const sparse::Sample& sample, const sparse::QueryBatch& batch, const Queue& queue) {
  visit_activation_type(sample.signature.dtype, [&]<typename Element>(Element) {
    launch_early(combine_kernel<Element>, {dim3(batch.lists() * kCopiesPerBlock), kCopyThreads}, queue,
                 {sample, batch});
  });
}

}  // namespace braid::cuda
