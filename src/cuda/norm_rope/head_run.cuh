// Norm and RoPE in one pass over memory: a warp takes a run of heads at one position, a few at a time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "cuda/norm_rope/norm_rope.h"
#include "cuda/norm_rope/transform.cuh"

namespace braid::cuda {

inline constexpr int kRewriteWarps = 4;
inline constexpr int kHeadsPerWarp = 12;

/// How a lane's two channels move: in one access when they are aligned neighbours, or one by one.
enum class Access : std::uint8_t { kPaired, kSingle };

/// What differs among the heads of a run. A warp loads all else once.
enum class Tables : std::uint8_t {
  kShared,
  kWeights,  ///< Of a norm across heads with no bias. They are laid out as the rows are, as in Wan.
  kPerHead,
};

template <typename ElementType, int kSlotCount, Access kAccessKind, Tables kTableKind>
struct RewriteConfig {
  using Element = ElementType;
  static constexpr int kSlots = kSlotCount;
  static constexpr Access kAccess = kAccessKind;
  static constexpr Tables kTables = kTableKind;
  static constexpr int kBlocksPerSm = kAccess == Access::kPaired && kTables != Tables::kPerHead ? 8 : 1;
  static constexpr bool kLoadsLittle =
      kTables == Tables::kShared || (kTables == Tables::kWeights && sizeof(Element) == 2);
  static constexpr int kHeadsAtOnce = (kLoadsLittle ? 4 : 2) / (kSlots > 2 ? 2 : 1);
};

template <typename Config>
class HeadRun {
 public:
  __device__ HeadRun(const Rewrite& job, Site first, const Moments* across_heads)
      : job_(job),
        lane_(job.transform, job.extent.channels),
        site_(first),
        end_(min(first.head + kHeadsPerWarp, job.extent.heads)),
        source_(job.source.at<Element>(first)),
        across_heads_(across_heads) {}

  /// Calls `store(lane, site, row, channels)` for each head in turn. Past the end, `channels` is 0.
  template <typename Store>
  __device__ __forceinline__ void run(Store store) {
    // Loads are issued early and converted to fp32 late, since the conversion is what stalls on them.
    fetch(site_.head);
    angles_ = lane_.load_angles(site_);
    if constexpr (Config::kTables != Tables::kWeights) {
      weight_ = lane_.load_weight(0);
      bias_ = lane_.load_bias(0);
    }
#pragma unroll 1
    for (; site_.head < end_; site_.head += kHeads) {
      Row rows[kHeads];
      widen(rows);
      fetch(site_.head + kHeads);
      normalize(rows);
      rotate(rows);
#pragma unroll
      for (int index = 0; index < kHeads; ++index)
        store(lane_, site_of(index), rows[index], site_.head + index < end_ ? job_.extent.channels : 0);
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

  __device__ void widen(Row (&rows)[kHeads]) const {
#pragma unroll
    for (int index = 0; index < kHeads; ++index) {
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) rows[index].slots[slot] = fetched_[index][slot].widened();
    }
  }

  __device__ void normalize(Row (&rows)[kHeads]) const {
    if constexpr (Config::kTables == Tables::kWeights) {
      if (job_.transform.scope == NormScope::kNone) return;
      const Moments moments = *across_heads_;
#pragma unroll
      for (int index = 0; index < kHeads; ++index) {
        const Element* const weight = job_.transform.weight.at<Element>({.head = site_of(index).head});
        Lane::normalize(rows[index], moments, lane_.gather_pairs(weight), {});
      }
    } else if (job_.transform.scope == NormScope::kHead) {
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
    if (Config::kTables != Tables::kPerHead || job_.transform.cos.head_stride == 0) {
#pragma unroll
      for (int index = 0; index < kHeads; ++index) Lane::rotate(rows[index], angles_);
    } else {
#pragma unroll
      for (int index = 0; index < kHeads; ++index)
        Lane::rotate(rows[index], lane_.load_angles(site_of(index)));
    }
  }

  /// Indices past the end of the run are clamped, so that they read the last head's tables.
  [[nodiscard]] __device__ Site site_of(int index) const {
    return {site_.sample, site_.row, min(site_.head + index, end_ - 1)};
  }

  const Rewrite& job_;
  Lane lane_;
  Site site_;
  int end_;
  const Element* source_;  ///< The next head to fetch.
  const Moments* across_heads_;
  Pair fetched_[kHeads][kSlots];
  Row angles_;
  Row weight_;
  Row bias_;
};

/// Rounds and stores a lane's channels of the head at `head`, which has `channels` channels.
template <typename Config>
__device__ __forceinline__ void write_head(const LaneTransform<Config::kSlots>& lane,
                                           const Pairs<Config::kSlots>& row, int channels,
                                           typename Config::Element* head, std::int64_t stride) {
  using Element = typename Config::Element;
#pragma unroll
  for (int slot = 0; slot < Config::kSlots; ++slot) {
    if constexpr (Config::kAccess == Access::kPaired) {
      using Pair = ElementPair<Element>;
      if (2 * pair_of(slot) < channels)
        reinterpret_cast<Pair*>(head)[pair_of(slot)] = Pair::rounded(row.slots[slot]);
    } else {
      const auto [first, second] = lane.channels(slot);
      if (first < channels) head[first * stride] = Element(row.slots[slot].x);
      if (second < channels) head[second * stride] = Element(row.slots[slot].y);
    }
  }
}

/// The jobs of one launch, and the thread blocks of each.
template <int kJobs>
struct RewriteBatch {
  Rewrite jobs[kJobs];
  const Moments* moments[kJobs];
  int first_block[kJobs + 1];
  int count;
  int blocks;

  // What the most demanding job needs.
  bool is_wide;
  Access access;
  bool norms_each_head;
  Tables tables;

  void add(const Rewrite& job, Queue& queue) {
    const int runs = static_cast<int>(job.extent.positions()) * ceil_div(job.extent.heads, kHeadsPerWarp);
    jobs[count] = job;
    moments[count] = measure_across_heads(job.source, job.extent, job.transform, queue);
    blocks += ceil_div(runs, kRewriteWarps);
    first_block[++count] = blocks;
    is_wide |= job.extent.channels > 128;
    if (!is_paired(job)) access = Access::kSingle;
    norms_each_head |= job.transform.scope == NormScope::kHead;
    tables = std::max(tables, tables_of(job));
  }

  /// Calls `visit(index of the job, first site, moments)` for this warp's run, if it has one.
  template <typename Visit>
  __device__ __forceinline__ void with_own_run(Visit visit) const {
    const int block = static_cast<int>(blockIdx.x);
    int index = 0;
    while (block >= first_block[index + 1]) ++index;
    const Extent& extent = jobs[index].extent;

    const unsigned run = (block - first_block[index]) * kRewriteWarps + warp_index();
    const unsigned runs_per_position = ceil_div(extent.heads, kHeadsPerWarp);
    const int position = static_cast<int>(run / runs_per_position);
    if (position >= extent.positions()) return;
    const Site first{position / extent.rows, position % extent.rows,
                     static_cast<int>(run % runs_per_position) * kHeadsPerWarp};
    visit(index, first, moments[index] == nullptr ? nullptr : moments[index] + position);
  }

  /// Calls `visit` with the fastest RewriteConfig that serves all the jobs.
  template <typename Visit>
  void with_config(Visit visit) const {
    visit_activation_type(jobs[0].source.dtype, [&]<typename Element>(Element) {
      const auto narrow = [&]<Access kAccess>() {
        if (tables == Tables::kShared) return visit(RewriteConfig<Element, 2, kAccess, Tables::kShared>{});
        return visit(RewriteConfig<Element, 2, kAccess, Tables::kPerHead>{});
      };
      if (is_wide) {
        visit(RewriteConfig<Element, kMaxHeadDim / 64, Access::kSingle, Tables::kPerHead>{});
      } else if (access == Access::kPaired && tables == Tables::kWeights && !norms_each_head) {
        visit(RewriteConfig<Element, 2, Access::kPaired, Tables::kWeights>{});
      } else if (access == Access::kPaired) {
        narrow.template operator()<Access::kPaired>();
      } else {
        narrow.template operator()<Access::kSingle>();
      }
    });
  }

 private:
  static Tables tables_of(const Rewrite& job) {
    const RowTransform& transform = job.transform;
    if (transform.cos.head_stride != 0) return Tables::kPerHead;
    if (transform.scope != NormScope::kAllHeads) return Tables::kShared;
    const Input& weight = transform.weight;
    const bool is_like_rows =
        weight.present() && weight.dtype == job.source.dtype && is_aligned(weight, 2 * size_of(weight.dtype));
    return is_like_rows && !transform.bias.present() ? Tables::kWeights : Tables::kPerHead;
  }

  static bool is_paired(const Rewrite& job) {
    const int bytes = 2 * size_of(job.source.dtype);
    return job.transform.layout == RopeLayout::kInterleaved && job.extent.channels % 2 == 0 &&
           is_aligned(job.source, bytes) && (!job.target.present() || is_aligned(job.target, bytes));
  }
};

}  // namespace braid::cuda
