// Tensors into the messages for all ranks, with norm and RoPE on the way, and out of them.
#include <algorithm>
#include <bit>
#include <vector>

#include "cuda/launch.cuh"
#include "cuda/rowwise/head_run.cuh"
#include "cuda/team.cuh"

namespace braid::cuda {
namespace {

/// The queries, keys and values of two streams, for eight ranks, fit in the arguments of one launch.
constexpr int kParcelsPerLaunch = 6;
constexpr int kShortRoutes = 64;

/// Packing needs a few more registers than a plain rewrite.
constexpr int kPackBlocksPerSm = 6;

struct Shipment {
  RewriteBatch<kParcelsPerLaunch> batch;
  HeadFormat formats[kParcelsPerLaunch];
  int first_route[kParcelsPerLaunch + 1];
  Table<Route, kShortRoutes> routes;

  /// Takes as many as fit from the front of `parcels`.
  static Shipment take(std::span<const Parcel>& parcels, Queue& queue) {
    Shipment shipment{};
    std::vector<Route> routes;
    for (; !parcels.empty() && shipment.batch.count < kParcelsPerLaunch; parcels = parcels.subspan(1)) {
      const int index = shipment.batch.count;
      routes.insert(routes.end(), parcels[0].routes.begin(), parcels[0].routes.end());
      shipment.batch.add(parcels[0].rewrite, queue);
      shipment.formats[index] = parcels[0].format;
      shipment.first_route[index + 1] = static_cast<int>(routes.size());
    }
    shipment.routes = {routes, queue};
    return shipment;
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each_copy(int parcel, Site site, Visit visit) const {
    braid::for_each_copy(routes.data() + first_route[parcel], first_route[parcel + 1] - first_route[parcel],
                         formats[parcel], batch.jobs[parcel].extent.samples, site, visit);
  }
};

static_assert(sizeof(Shipment) <= 4096, "larger arguments launch slowly");

/// The lanes look up a run's heads side by side, which takes as long as looking up one. Few heads go to more
/// than one rank, and only those are looked up again.
class Addresses {
 public:
  __device__ Addresses(const Shipment& shipment, int parcel, Site first)
      : shipment_(shipment), parcel_(parcel) {
    static_assert(kHeadsPerWarp <= kWarpSize);
    first.head += (lane_index() - first.head) & (kWarpSize - 1);
    int copies = 0;
    shipment.for_each_copy(parcel, first, [&](std::byte* head) {
      own_ = head;
      ++copies;
    });
    shared_heads_ = ballot(copies > 1);
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each(Site site, Visit visit) const {
    const int lane = site.head % kWarpSize;
    if ((shared_heads_ >> lane & 1) != 0) return shipment_.for_each_copy(parcel_, site, visit);
    visit(std::bit_cast<std::byte*>(__shfl_sync(kAllLanes, std::bit_cast<std::uintptr_t>(own_), lane)));
  }

 private:
  const Shipment& shipment_;
  int parcel_;
  std::byte* own_ = nullptr;  ///< Of the head whose number, modulo the size of the warp, is this lane's.
  std::uint32_t shared_heads_;
};

/// As integers, the magnitudes of floats keep their order, and NaN is the largest.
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
    pack_kernel(const __grid_constant__ Shipment shipment) {
  follow_previous_kernel();
  shipment.batch.with_own_run([&](int parcel, Site first, const Moments* moments) {
    const Addresses addresses(shipment, parcel, first);
    const HeadFormat format = shipment.formats[parcel];
    HeadRun<Config> heads(shipment.batch.jobs[parcel], first, moments);
    heads.run([&](const auto& lane, Site site, const auto& row, int channels) {
      if (channels == 0) return;
      addresses.for_each(site, [&](std::byte* head) {
        if (format.coding == Coding::kEightBit) return write_codes<Config>(lane, row, channels, format, head);
        write_head<Config>(lane, row, channels, reinterpret_cast<typename Config::Element*>(head), 1);
      });
    });
  });
}

template <typename Element, int kCount>
struct alignas(kCount * sizeof(Element)) Vector {
  Element elements[kCount];
};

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
    unpack_kernel(const __grid_constant__ Shipment shipment) {
  follow_previous_kernel();
  shipment.batch.with_own_run([&](int parcel, Site first, const Moments* /*moments*/) {
    const Rewrite& job = shipment.batch.jobs[parcel];
    const HeadFormat format = shipment.formats[parcel];
    const unsigned per_head = job.extent.channels / kCount;
    const unsigned count = min(kHeadsPerWarp, job.extent.heads - first.head) * per_head;
    for (unsigned item = lane_index(); item < count; item += kWarpSize) {
      const Site site{first.sample, first.row, first.head + static_cast<int>(item / per_head)};
      const int index = static_cast<int>(item % per_head);
      float sums[kCount] = {};
      shipment.for_each_copy(parcel, site, [&](std::byte* head) {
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

bool unpacks_wide(const Rewrite& job) {
  return job.extent.channels * size_of(job.target.dtype) % 16 == 0 && is_aligned(job.target, 16);
}

Grid grid_of(const Shipment& shipment) { return {dim3(shipment.batch.blocks), kRewriteWarps * kWarpSize}; }

}  // namespace

void pack(std::span<const Parcel> parcels, Queue& queue) {
  while (!parcels.empty()) {
    const Shipment shipment = Shipment::take(parcels, queue);
    shipment.batch.with_config([&]<typename Config>(Config) {
      launch_early(pack_kernel<Config>, grid_of(shipment), queue, shipment);
    });
  }
}

void unpack(std::span<const Parcel> parcels, Queue& queue) {
  while (!parcels.empty()) {
    const Shipment shipment = Shipment::take(parcels, queue);
    const std::span jobs(shipment.batch.jobs, shipment.batch.count);
    visit_activation_type(jobs[0].target.dtype, [&]<typename Element>(Element) {
      const bool wide = std::ranges::all_of(jobs, unpacks_wide);
      launch_early(wide ? unpack_kernel<Element, 16 / sizeof(Element)> : unpack_kernel<Element, 1>,
                   grid_of(shipment), queue, shipment);
    });
  }
}

}  // namespace braid::cuda
