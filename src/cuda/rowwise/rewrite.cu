// Norm and RoPE from one tensor to another, in one trip through memory.
#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/rowwise/rowwise.h"
#include "cuda/rowwise/transform.cuh"

namespace braid::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kHeadsPerWarp = 12;
constexpr int kJobsPerLaunch = 4;

/// How a lane's two channels move: in one access when they are aligned neighbours, or one by one.
enum class Access : std::uint8_t { kPaired, kSingle };

/// Whether all heads may share the weights and angles that a warp loads once.
enum class Tables : std::uint8_t { kShared, kPerHead };

template <typename ElementType, int kSlotCount, Access kAccessKind, Tables kTableKind>
struct RewriteConfig {
  using Element = ElementType;
  static constexpr int kSlots = kSlotCount;
  static constexpr Access kAccess = kAccessKind;
  static constexpr Tables kTables = kTableKind;
  static constexpr int kBlocksPerSm = kAccess == Access::kPaired && kTables == Tables::kShared ? 8 : 1;
  static constexpr int kHeadsAtOnce = (kTables == Tables::kShared ? 4 : 2) / (kSlots > 2 ? 2 : 1);
};

struct Batch {
  Rewrite jobs[kJobsPerLaunch];
  const Moments* moments[kJobsPerLaunch];
  int first_block[kJobsPerLaunch + 1];
};

/// A warp rewrites a run of heads at one position, a few at a time.
template <typename Config>
class HeadRun {
 public:
  __device__ HeadRun(const Rewrite& job, Site first, const Moments* across_heads)
      : job_(job),
        lane_(job.transform, job.extent.channels),
        site_(first),
        end_(min(first.head + kHeadsPerWarp, job.extent.heads)),
        source_(job.source.at<Element>(first)),
        target_(job.target.at<Element>(first)),
        across_heads_(across_heads) {}

  __device__ void run() {
    // Loads are asked for as early as they can be, and widened as late, since that is what waits for them.
    fetch(site_.head);
    angles_ = lane_.load_angles(site_);
    weight_ = lane_.load_weight(0);
    bias_ = lane_.load_bias(0);
#pragma unroll 1
    for (; site_.head < end_; site_.head += kHeads) {
      Row rows[kHeads];
      widen(rows);
      fetch(site_.head + kHeads);
      normalize(rows);
      rotate(rows);
      store(rows);
    }
  }

 private:
  static constexpr int kSlots = Config::kSlots;
  static constexpr int kHeads = Config::kHeadsAtOnce;
  using Element = typename Config::Element;
  using Lane = LaneTransform<kSlots>;
  using Row = typename Lane::Row;
  using Pair = ElementPair<std::conditional_t<Config::kAccess == Access::kPaired, Element, float>>;

  __device__ void fetch(int first_head) {
#pragma unroll
    for (int index = 0; index < kHeads; ++index, source_ += job_.source.head_stride) {
      const int channels = first_head + index < end_ ? job_.extent.channels : 0;
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) fetched_[index][slot] = read(slot, channels);
    }
  }

  [[nodiscard]] __device__ Pair read(int slot, int channels) const {
    if constexpr (Config::kAccess == Access::kPaired) {
      return 2 * pair_of(slot) < channels ? reinterpret_cast<const Pair*>(source_)[pair_of(slot)] : Pair{};
    } else {
      const auto one = [&](int channel) {
        return channel < channels ? static_cast<float>(source_[channel * job_.source.channel_stride]) : 0.0F;
      };
      return Pair::rounded({one(lane_.channels(slot).x), one(lane_.channels(slot).y)});
    }
  }

  __device__ void write(int slot, int channels, float2 pair) {
    if constexpr (Config::kAccess == Access::kPaired) {
      if (2 * pair_of(slot) < channels) reinterpret_cast<Pair*>(target_)[pair_of(slot)] = Pair::rounded(pair);
    } else {
      const auto [first, second] = lane_.channels(slot);
      if (first < channels) target_[first * job_.target.channel_stride] = Element(pair.x);
      if (second < channels) target_[second * job_.target.channel_stride] = Element(pair.y);
    }
  }

  __device__ void widen(Row (&rows)[kHeads]) const {
#pragma unroll
    for (int index = 0; index < kHeads; ++index) {
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) rows[index].slots[slot] = fetched_[index][slot].widened();
    }
  }

  __device__ void normalize(Row (&rows)[kHeads]) const {
    if (job_.transform.scope == NormScope::kHead) {
      Moments moments[kHeads];
      lane_.measure(rows, moments);
#pragma unroll
      for (int index = 0; index < kHeads; ++index)
        Lane::normalize(rows[index], moments[index], weight_, bias_);
    } else if (Config::kTables == Tables::kPerHead && job_.transform.scope == NormScope::kAllHeads) {
#pragma unroll
      for (int index = 0; index < kHeads; ++index) {
        const int head = site_of(index).head;
        Lane::normalize(rows[index], *across_heads_, lane_.load_weight(head), lane_.load_bias(head));
      }
    }
  }

  __device__ void rotate(Row (&rows)[kHeads]) const {
    if (job_.transform.pairs == 0) return;
    if (Config::kTables == Tables::kShared || job_.transform.cos.head_stride == 0) {
#pragma unroll
      for (int index = 0; index < kHeads; ++index) Lane::rotate(rows[index], angles_);
    } else {
#pragma unroll
      for (int index = 0; index < kHeads; ++index)
        Lane::rotate(rows[index], lane_.load_angles(site_of(index)));
    }
  }

  __device__ void store(const Row (&rows)[kHeads]) {
#pragma unroll
    for (int index = 0; index < kHeads; ++index, target_ += job_.target.head_stride) {
      const int channels = site_.head + index < end_ ? job_.extent.channels : 0;
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) write(slot, channels, rows[index].slots[slot]);
    }
  }

  /// Places past the end of the run borrow the last head's tables.
  [[nodiscard]] __device__ Site site_of(int index) const {
    return {site_.sample, site_.row, min(site_.head + index, end_ - 1)};
  }

  const Rewrite& job_;
  Lane lane_;
  Site site_;
  int end_;
  const Element* source_;  ///< The next head to fetch.
  Element* target_;        ///< The next head to store.
  const Moments* across_heads_;
  Pair fetched_[kHeads][kSlots];
  Row angles_;
  Row weight_;
  Row bias_;
};

template <typename Config>
__global__ void __launch_bounds__(kWarps* kWarpSize, Config::kBlocksPerSm)
    rewrite_kernel(const __grid_constant__ Batch batch) {
  follow_previous_kernel();
  const int block = static_cast<int>(blockIdx.x);
  int index = 0;
  while (block >= batch.first_block[index + 1]) ++index;
  const Rewrite& job = batch.jobs[index];

  const unsigned run = (block - batch.first_block[index]) * kWarps + warp_index();
  const unsigned runs_per_position = ceil_div(job.extent.heads, kHeadsPerWarp);
  const int position = static_cast<int>(run / runs_per_position);
  if (position >= job.extent.positions()) return;
  const Site first{position / job.extent.rows, position % job.extent.rows,
                   static_cast<int>(run % runs_per_position) * kHeadsPerWarp};
  const Moments* moments = batch.moments[index];
  HeadRun<Config>(job, first, moments == nullptr ? nullptr : moments + position).run();
}

template <typename Config>
void launch(std::span<const Rewrite> jobs, Queue& queue) {
  Batch batch{};
  for (std::size_t index = 0; index < jobs.size(); ++index) {
    const Rewrite& job = jobs[index];
    const int runs = static_cast<int>(job.extent.positions()) * ceil_div(job.extent.heads, kHeadsPerWarp);
    batch.jobs[index] = job;
    batch.moments[index] = measure_across_heads(job.source, job.extent, job.transform, queue);
    batch.first_block[index + 1] = batch.first_block[index] + ceil_div(runs, kWarps);
  }
  launch_early(rewrite_kernel<Config>, {dim3(batch.first_block[jobs.size()]), kWarps * kWarpSize}, queue,
               batch);
}

bool is_narrow(const Rewrite& job) { return job.extent.channels <= 128; }

bool is_paired(const Rewrite& job) {
  const int bytes = 2 * size_of(job.source.dtype);
  return job.transform.layout == RopeLayout::kInterleaved && job.extent.channels % 2 == 0 &&
         is_aligned(job.source, bytes) && is_aligned(job.target, bytes);
}

bool shares_tables(const Rewrite& job) {
  return job.transform.scope != NormScope::kAllHeads && job.transform.cos.head_stride == 0;
}

template <typename Element, Access kAccess>
void launch_narrow(std::span<const Rewrite> jobs, Queue& queue) {
  if (std::ranges::all_of(jobs, shares_tables))
    return launch<RewriteConfig<Element, 2, kAccess, Tables::kShared>>(jobs, queue);
  return launch<RewriteConfig<Element, 2, kAccess, Tables::kPerHead>>(jobs, queue);
}

}  // namespace

void rewrite(std::span<const Rewrite> jobs, Queue& queue) {
  while (!jobs.empty()) {
    const auto some = jobs.first(std::min<std::size_t>(jobs.size(), kJobsPerLaunch));
    jobs = jobs.subspan(some.size());
    visit_activation_type(some[0].source.dtype, [&]<typename Element>(Element) {
      if (!std::ranges::all_of(some, is_narrow)) {
        launch<RewriteConfig<Element, kMaxHeadDim / 64, Access::kSingle, Tables::kPerHead>>(some, queue);
      } else if (std::ranges::all_of(some, is_paired)) {
        launch_narrow<Element, Access::kPaired>(some, queue);
      } else {
        launch_narrow<Element, Access::kSingle>(some, queue);
      }
    });
  }
}

}  // namespace braid::cuda
