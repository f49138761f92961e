// Packs tensors into all-to-all messages, with norm and RoPE fused in, and unpacks them.
#include <algorithm>
#include <bit>
#include <vector>

#include "cuda/norm_rope/head_run.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/tile/thread_group.cuh"

namespace braid::cuda {
namespace {

/// The queries, keys and values of two streams, for eight ranks, fit in the arguments of one launch.
constexpr int kPackJobsPerLaunch = 6;
constexpr int kShortRoutes = 64;

/// Packing needs a few more registers than `rewrite_kernel`.
constexpr int kPackBlocksPerSm = 6;

struct PackBatch {
  RewriteBatch<kPackJobsPerLaunch> batch;
  HeadFormat formats[kPackJobsPerLaunch];
  int first_route[kPackJobsPerLaunch + 1];
  Table<Route, kShortRoutes> routes;

  /// Takes as many as fit from the front of `jobs`.
  static PackBatch take(std::span<const PackJob>& jobs, Queue& queue) {
    PackBatch packs{};
    std::vector<Route> routes;
    for (; !jobs.empty() && packs.batch.count < kPackJobsPerLaunch; jobs = jobs.subspan(1)) {
      const int index = packs.batch.count;
      routes.insert(routes.end(), jobs[0].routes.begin(), jobs[0].routes.end());
      packs.batch.add(jobs[0].rewrite, queue);
      packs.formats[index] = jobs[0].format;
      packs.first_route[index + 1] = static_cast<int>(routes.size());
    }
    packs.routes = {routes, queue};
    return packs;
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each_copy(int number, Site site, Visit visit) const {
    braid::for_each_copy(routes.data() + first_route[number], first_route[number + 1] - first_route[number],
                         formats[number], batch.jobs[number].extent.samples, site, visit);
  }
};

static_assert(sizeof(PackBatch) <= 4096, "larger arguments launch slowly");

/// The message addresses of a run's heads. Each lane looks up one head, so all cost as much as one. Only the
/// few heads that go to several ranks are looked up again.
class Addresses {
 public:
  __device__ Addresses(const PackBatch& packs, int number, Site first) : packs_(packs), number_(number) {
    static_assert(kHeadsPerWarp <= kWarpSize);
    first.head += (lane_index() - first.head) & (kWarpSize - 1);
    int copies = 0;
    packs.for_each_copy(number, first, [&](std::byte* head) {
      own_ = head;
      ++copies;
    });
    shared_heads_ = ballot(copies > 1);
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each(Site site, Visit visit) const {
    if (is_shared(site)) return packs_.for_each_copy(number_, site, visit);
    visit(any_of(site));
  }

  [[nodiscard]] __device__ bool is_shared(Site site) const {
    return (shared_heads_ >> site.head % kWarpSize & 1) != 0;
  }

  /// The whole warp must call it, but each lane may ask for another head.
  [[nodiscard]] __device__ std::byte* any_of(Site site) const {
    const auto own = std::bit_cast<std::uintptr_t>(own_);
    return std::bit_cast<std::byte*>(__shfl_sync(kAllLanes, own, site.head % kWarpSize));
  }

 private:
  const PackBatch& packs_;
  int number_;
  std::byte* own_ = nullptr;  ///< The address of the head with head % 32 == lane.
  std::uint32_t shared_heads_;
};

/// The row's amax. Compared as integers, non-negative floats keep their order and NaN is the largest.
template <int kSlots>
__device__ float peak_of(const Pairs<kSlots>& row) {
  unsigned peak = 0;
#pragma unroll
  for (const float2 pair : row.slots)
    peak = max(peak, max(__float_as_uint(fabsf(pair.x)), __float_as_uint(fabsf(pair.y))));
  return __uint_as_float(__reduce_max_sync(kAllLanes, peak));
}

template <typename Config>
__device__ void write_codes(const LaneTransform<Config::kSlots>& lane, const Pairs<Config::kSlots>& row,
                            int channels, HeadFormat format, std::byte* head) {
  const Quantizer quantizer(peak_of(row));
  auto* const codes = reinterpret_cast<std::int8_t*>(head);
#pragma unroll
  for (int slot = 0; slot < Config::kSlots; ++slot) {
    const char2 pair{quantizer.code_of(row.slots[slot].x), quantizer.code_of(row.slots[slot].y)};
    if constexpr (Config::kAccess == Access::kPaired) {
      if (2 * pair_of(slot) < channels) reinterpret_cast<char2*>(codes)[pair_of(slot)] = pair;
    } else {
      const auto [first, second] = lane.channels(slot);
      if (first < channels) codes[first] = pair.x;
      if (second < channels) codes[second] = pair.y;
    }
  }
  if (lane_index() == 0) format.step_of(head) = quantizer.step();
}

template <typename Config>
__global__ void __launch_bounds__(kRewriteWarps* kWarpSize, min_of(Config::kBlocksPerSm, kPackBlocksPerSm))
    pack_kernel(const __grid_constant__ PackBatch packs) {
  follow_previous_kernel();
  packs.batch.with_own_run([&](int number, Site first, const Moments* moments) {
    const Addresses addresses(packs, number, first);
    const HeadFormat format = packs.formats[number];
    HeadRun<Config> heads(packs.batch.jobs[number], first, moments);
    heads.run([&](const auto& lane, Site site, const auto& row, int channels) {
      if (channels == 0) return;
      addresses.for_each(site, [&](std::byte* head) {
        if (format.coding == Coding::kEightBit) return write_codes<Config>(lane, row, channels, format, head);
        write_head<Config>(lane, row, channels, reinterpret_cast<typename Config::Element*>(head), 1);
      });
    });
  });
}

/// Adds the `index`th kCount elements of a head, times `factor`.
template <typename Element, int kCount>
__device__ void add_vector(const std::byte* head, int index, float factor, float (&sums)[kCount]) {
  const Vector<Element, kCount> vector = reinterpret_cast<const Vector<Element, kCount>*>(head)[index];
#pragma unroll
  for (int at = 0; at < kCount; ++at)
    sums[at] = fmaf(static_cast<float>(vector.elements[at]), factor, sums[at]);
}

/// Each lane moves kCount channels at a time.
template <typename Element, int kCount>
__global__ void __launch_bounds__(kRewriteWarps* kWarpSize)
    unpack_kernel(const __grid_constant__ PackBatch packs) {
  follow_previous_kernel();
  packs.batch.with_own_run([&](int number, Site first, const Moments* /*moments*/) {
    const Rewrite& job = packs.batch.jobs[number];
    const HeadFormat format = packs.formats[number];
    const unsigned per_head = job.extent.channels / kCount;
    const unsigned count = min(kHeadsPerWarp, job.extent.heads - first.head) * per_head;
    for (unsigned item = lane_index(); item < count; item += kWarpSize) {
      const Site site{first.sample, first.row, first.head + static_cast<int>(item / per_head)};
      const int index = static_cast<int>(item % per_head);
      float sums[kCount] = {};
      packs.for_each_copy(number, site, [&](std::byte* head) {
        if (format.coding == Coding::kExact) return add_vector<Element>(head, index, 1, sums);
        add_vector<std::int8_t>(head, index, format.step_of(head), sums);
      });
      Vector<Element, kCount> vector;
#pragma unroll
      for (int at = 0; at < kCount; ++at) vector.elements[at] = Element(sums[at]);
      Element* const target = job.target.at<Element>(site) + index * kCount * job.target.channel_stride;
      *reinterpret_cast<Vector<Element, kCount>*>(target) = vector;
    }
  });
}

enum class Direction : std::uint8_t { kPack, kUnpack };

/// For heads that only move. A lane loads several words of 16 bytes before it stores any.
template <Direction kDirection>
__global__ void __launch_bounds__(kRewriteWarps* kWarpSize, kPackBlocksPerSm)
    copy_kernel(const __grid_constant__ PackBatch packs) {
  constexpr int kWordsAtOnce = 6;  // A whole run, in 16 bits at head dim 128.
  follow_previous_kernel();
  packs.batch.with_own_run([&](int number, Site first, const Moments* /*moments*/) {
    const Rewrite& job = packs.batch.jobs[number];
    const Addresses addresses(packs, number, first);
    const unsigned per_head = packs.formats[number].bytes / sizeof(uint4);
    const unsigned count = min(kHeadsPerWarp, job.extent.heads - first.head) * per_head;
    const auto site_of = [&](unsigned word) {
      return Site{first.sample, first.row, first.head + static_cast<int>(word / per_head)};
    };
#pragma unroll 1
    for (unsigned start = 0; start < count; start += kWordsAtOnce * kWarpSize) {
      const auto word_of = [&](int index) { return start + index * kWarpSize + lane_index(); };
      uint4 words[kWordsAtOnce];
#pragma unroll
      for (int index = 0; index < kWordsAtOnce; ++index) {
        const unsigned word = min(word_of(index), count - 1);
        const void* const head = kDirection == Direction::kPack ? job.source.from_site(site_of(word)).data
                                                                : addresses.any_of(site_of(word));
        words[index] = static_cast<const uint4*>(head)[word % per_head];
      }
#pragma unroll
      for (int index = 0; index < kWordsAtOnce; ++index) {
        const unsigned word = word_of(index);
        const Site site = site_of(word);
        const auto store = [&](void* head) {
          if (word < count) static_cast<uint4*>(head)[word % per_head] = words[index];
        };
        if constexpr (kDirection == Direction::kUnpack) {
          store(job.target.from_site(site).data);
        } else if (std::byte* const head = addresses.any_of(site); !addresses.is_shared(site)) {
          store(head);
        } else {
          packs.for_each_copy(number, site, store);
        }
      }
    }
  });
}

/// Whether `copy_kernel` can run the job, whose `tensor` is its source or its target.
bool only_moves(const PackJob& job, const Input& tensor) {
  return job.rewrite.transform.is_identity() && job.format.coding == Coding::kExact &&
         job.format.bytes % sizeof(uint4) == 0 && is_aligned(tensor, sizeof(uint4));
}

bool packs_by_copy(const PackJob& job) { return only_moves(job, job.rewrite.source); }

bool unpacks_by_copy(const PackJob& job) {
  const auto overlap = [](const Route& first, const Route& second) {
    return first.end_head > second.first_head;
  };
  return only_moves(job, job.rewrite.target.as_input()) &&
         std::ranges::adjacent_find(job.routes, overlap) == job.routes.end();
}

bool unpacks_wide(const Rewrite& job) {
  return job.extent.channels * size_of(job.target.dtype) % 16 == 0 && is_aligned(job.target, 16);
}

Grid grid_of(const PackBatch& packs) { return {dim3(packs.batch.blocks), kRewriteWarps * kWarpSize}; }

}  // namespace

void pack(std::span<const PackJob> jobs, Queue& queue) {
  const bool copies = std::ranges::all_of(jobs, packs_by_copy);
  while (!jobs.empty()) {
    const PackBatch packs = PackBatch::take(jobs, queue);
    if (copies) {
      launch_early(copy_kernel<Direction::kPack>, grid_of(packs), queue, packs);
      continue;
    }
    packs.batch.with_config(
        [&]<typename Config>(Config) { launch_early(pack_kernel<Config>, grid_of(packs), queue, packs); });
  }
}

void unpack(std::span<const PackJob> jobs, Queue& queue) {
  const bool copies = std::ranges::all_of(jobs, unpacks_by_copy);
  while (!jobs.empty()) {
    const PackBatch packs = PackBatch::take(jobs, queue);
    if (copies) {
      launch_early(copy_kernel<Direction::kUnpack>, grid_of(packs), queue, packs);
      continue;
    }
    const std::span rewrites(packs.batch.jobs, packs.batch.count);
    visit_activation_type(rewrites[0].target.dtype, [&]<typename Element>(Element) {
      const bool wide = std::ranges::all_of(rewrites, unpacks_wide);
      launch_early(wide ? unpack_kernel<Element, 16 / sizeof(Element)> : unpack_kernel<Element, 1>,
                   grid_of(packs), queue, packs);
    });
  }
}

}  // namespace braid::cuda
