// Norm and RoPE from one tensor to another, in one trip through memory.
#include <algorithm>

#include "cuda/rowwise/rowwise.h"
#include "cuda/rowwise/transform.cuh"

namespace braid::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kJobsPerLaunch = 4;

/// How a lane's two channels move: in one access when they are aligned neighbours, or one by one.
enum class Access : std::uint8_t { kPaired, kSingle };

/// A warp takes several heads of one position. They share its angles, and their loads are in flight together.
template <typename ElementType, int kSlotCount, Access kAccessKind>
struct RewriteConfig {
  using Element = ElementType;
  static constexpr int kSlots = kSlotCount;
  static constexpr int kHeads = 16 / kSlots;
  static constexpr Access kAccess = kAccessKind;
};

struct Batch {
  Rewrite jobs[kJobsPerLaunch];
  const Moments* moments[kJobsPerLaunch];
  int first_block[kJobsPerLaunch + 1];
};

template <typename Element>
struct alignas(2 * sizeof(Element)) Neighbours {
  Element first;
  Element second;
};

template <typename Config, typename Element = typename Config::Element>
__device__ Pairs<Config::kSlots> load_head(const LaneTransform<Config::kSlots>& lane, const Rewrite& job,
                                           const Element* head) {
  if constexpr (Config::kAccess == Access::kSingle) {
    return lane.gather(head, job.source.channel_stride);
  } else {
    Pairs<Config::kSlots> row;
#pragma unroll
    for (int slot = 0; slot < Config::kSlots; ++slot) {
      const int pair = pair_of(slot);
      Neighbours<Element> loaded{};
      if (2 * pair < job.extent.channels) loaded = reinterpret_cast<const Neighbours<Element>*>(head)[pair];
      row.slots[slot] = {static_cast<float>(loaded.first), static_cast<float>(loaded.second)};
    }
    return row;
  }
}

template <typename Config, typename Element = typename Config::Element>
__device__ void store_head(const LaneTransform<Config::kSlots>& lane, const Rewrite& job, Element* head,
                           const Pairs<Config::kSlots>& row) {
#pragma unroll
  for (int slot = 0; slot < Config::kSlots; ++slot) {
    const Neighbours<Element> rounded{Element(row.slots[slot].x), Element(row.slots[slot].y)};
    if constexpr (Config::kAccess == Access::kSingle) {
      const auto [first, second] = lane.channels(slot);
      if (first < job.extent.channels) head[first * job.target.channel_stride] = rounded.first;
      if (second < job.extent.channels) head[second * job.target.channel_stride] = rounded.second;
    } else {
      const int pair = pair_of(slot);
      if (2 * pair < job.extent.channels) reinterpret_cast<Neighbours<Element>*>(head)[pair] = rounded;
    }
  }
}

template <typename Config>
__global__ void __launch_bounds__(kWarps* kWarpSize) rewrite_kernel(const __grid_constant__ Batch batch) {
  using Element = typename Config::Element;
  using Lane = LaneTransform<Config::kSlots>;
  using Row = typename Lane::Row;
  constexpr int kHeads = Config::kHeads;

  const int block = static_cast<int>(blockIdx.x);
  int index = 0;
  while (block >= batch.first_block[index + 1]) ++index;
  const Rewrite& job = batch.jobs[index];
  const RowTransform& transform = job.transform;
  const int task = (block - batch.first_block[index]) * kWarps + warp_index();
  const int groups = ceil_div(job.extent.heads, kHeads);
  const int position = task / groups;
  if (position >= job.extent.positions()) return;

  // In a short last group, the spare places repeat the last head and are not stored.
  const Site first{position / job.extent.rows, position % job.extent.rows, task % groups * kHeads};
  const int last = job.extent.heads - 1 - first.head;
  const Lane lane(transform, job.extent.channels);
  const Element* source = job.source.at<Element>(first);
  Row rows[kHeads];
#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    rows[head] = load_head<Config>(lane, job, source + min(head, last) * job.source.head_stride);
  }

  Row angles = lane.load_angles(first);

  if (transform.scope == NormScope::kHead) {
    const Row weight = lane.load_weight(0);
    const Row bias = lane.load_bias(0);
    Moments moments[kHeads];
    lane.measure(rows, moments);
#pragma unroll
    for (int head = 0; head < kHeads; ++head) Lane::normalize(rows[head], moments[head], weight, bias);
  } else if (transform.scope == NormScope::kAllHeads) {
    const Moments moments = batch.moments[index][position];
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      const int at = first.head + min(head, last);
      Lane::normalize(rows[head], moments, lane.load_weight(at), lane.load_bias(at));
    }
  }

  if (transform.pairs > 0) {
    const bool per_head = transform.cos.head_stride != 0;
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      if (per_head && head > 0 && head <= last)
        angles = lane.load_angles({first.sample, first.row, first.head + head});
      Lane::rotate(rows[head], angles);
    }
  }

  Element* target = job.target.at<Element>(first);
#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    if (head <= last) store_head<Config>(lane, job, target + head * job.target.head_stride, rows[head]);
  }
}

template <typename Config>
void launch(std::span<const Rewrite> jobs, Queue& queue) {
  Batch batch{};
  for (std::size_t index = 0; index < jobs.size(); ++index) {
    const Rewrite& job = jobs[index];
    const int tasks = static_cast<int>(job.extent.positions()) * ceil_div(job.extent.heads, Config::kHeads);
    batch.jobs[index] = job;
    batch.moments[index] = measure_across_heads(job.source, job.extent, job.transform, queue);
    batch.first_block[index + 1] = batch.first_block[index] + ceil_div(tasks, kWarps);
  }
  rewrite_kernel<Config><<<batch.first_block[jobs.size()], kWarps * kWarpSize, 0, queue.stream()>>>(batch);
  check(cudaGetLastError(), "launch norm and RoPE");
}

bool is_narrow(const Rewrite& job) { return job.extent.channels <= 128; }

bool is_paired(const Rewrite& job) {
  const int bytes = 2 * size_of(job.source.dtype);
  return job.transform.layout == RopeLayout::kInterleaved && job.extent.channels % 2 == 0 &&
         is_aligned(job.source, bytes) && is_aligned(job.target, bytes);
}

}  // namespace

void rewrite(std::span<const Rewrite> jobs, Queue& queue) {
  while (!jobs.empty()) {
    const auto some = jobs.first(std::min<std::size_t>(jobs.size(), kJobsPerLaunch));
    jobs = jobs.subspan(some.size());
    visit_activation_type(some[0].source.dtype, [&]<typename Element>(Element) {
      if (!std::ranges::all_of(some, is_narrow)) {
        launch<RewriteConfig<Element, kMaxHeadDim / 64, Access::kSingle>>(some, queue);
      } else if (std::ranges::all_of(some, is_paired)) {
        launch<RewriteConfig<Element, 2, Access::kPaired>>(some, queue);
      } else {
        launch<RewriteConfig<Element, 2, Access::kSingle>>(some, queue);
      }
    });
  }
}

}  // namespace braid::cuda
