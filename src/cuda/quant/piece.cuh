// Helpers for reading a piece in the 8-bit pre-pass, where a warp holds one head of one row at a time.
#pragma once

#include "cuda/norm_rope/transform.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/quant/block.cuh"

namespace braid::quant {

inline constexpr int kSlots = kChannels / (2 * cuda::kWarpSize);
using Row = cuda::Pairs<kSlots>;
using Lane = cuda::LaneTransform<kSlots>;

/// Whether the row exists, and some query may see it.
__device__ __forceinline__ bool is_seen(const Rows& rows, const Piece& piece, Site site) {
  return site.row < piece.rows && is_live(piece.mask, site) &&
         is_live(rows.seen, {site.sample, piece.first_row + site.row, site.head});
}

inline constexpr int kRuns = kBlockKeys / kRunKeys;

/// A lane's `slot` is channels 2 * pair_of(slot) and the next.
template <typename Element>
__device__ __forceinline__ cuda::ElementPair<Element> read_pair(const Element* head, int channels, int slot) {
  using Pair = cuda::ElementPair<Element>;
  return 2 * cuda::pair_of(slot) < channels ? reinterpret_cast<const Pair*>(head)[cuda::pair_of(slot)]
                                            : Pair{};
}

__device__ __forceinline__ float4 four_from(const float (&channels)[kChannels], int first) {
  return reinterpret_cast<const float4&>(channels[first]);
}

/// Applies the calibration of four adjacent channels: x = (share * entry - centre) / unit.
template <typename Element>
class Normalizer {
 public:
  __device__ Normalizer(float share, float4 centres, float4 units)
      : share_(share),
        centres_(centres),
        inverses_{ptx::reciprocal(units.x), ptx::reciprocal(units.y), ptx::reciprocal(units.z),
                  ptx::reciprocal(units.w)} {}

  __device__ float4 operator()(uint2 bits) const {
    const auto [x, y] = cuda::ElementPair<Element>{bits.x}.widened();
    const auto [z, w] = cuda::ElementPair<Element>{bits.y}.widened();
    return {fmaf(x, share_, -centres_.x) * inverses_.x, fmaf(y, share_, -centres_.y) * inverses_.y,
            fmaf(z, share_, -centres_.z) * inverses_.z, fmaf(w, share_, -centres_.w) * inverses_.w};
  }

 private:
  float share_;
  float4 centres_;
  float4 inverses_;
};

/// The largest of `peak` and the magnitudes of `four`, or NaN.
__device__ __forceinline__ float raise_peak(float peak, float4 four) {
  using ptx::max_or_nan;
  return max_or_nan(
      peak, max_or_nan(max_or_nan(fabsf(four.x), fabsf(four.y)), max_or_nan(fabsf(four.z), fabsf(four.w))));
}

/// The warp's maximum of non-negative floats. They order like their bits, NaN highest.
__device__ __forceinline__ float warp_peak(float size) {
  return __uint_as_float(__reduce_max_sync(cuda::kAllLanes, __float_as_uint(size)));
}

/// The same over a key block. A whole warp calls this.
__device__ __forceinline__ float block_peak(const float (&peaks)[kBlockKeys]) {
  float highest = 0;
#pragma unroll
  for (int first = 0; first < kBlockKeys; first += cuda::kWarpSize)
    highest = ptx::max_or_nan(highest, peaks[first + cuda::lane_index()]);
  return warp_peak(highest);
}

/// The rows of a key block share an int8 scale unless max(peak) / geomean(peak) exceeds this. For Gaussian
/// rows it is about 1.5.
inline constexpr float kWidestSpread = 3;

/// The mean of the peaks' bits approximates their geometric mean. Those that are 0 do not count.
__device__ __forceinline__ float typical_peak(const float (&peaks)[kBlockKeys]) {
  unsigned sum = 0;
  unsigned count = 0;
#pragma unroll
  for (int first = 0; first < kBlockKeys; first += cuda::kWarpSize) {
    const float peak = peaks[first + cuda::lane_index()];
    sum += __float_as_uint(peak) / kBlockKeys;
    count += peak == 0 ? 0 : 1;
  }
  sum = __reduce_add_sync(cuda::kAllLanes, sum);
  count = __reduce_add_sync(cuda::kAllLanes, count);
  return __uint_as_float(sum / max(count, 1U) * kBlockKeys);
}

/// A lane moves this many 16-bit channels at a time, so a warp moves two rows.
inline constexpr int kChunk = 8;
inline constexpr int kKeyLanes = kChannels / kChunk;
inline constexpr int kKeysPerMove = cuda::kWarpSize / kKeyLanes;

/// A warp's 16 rows of a key block. Rows that no query sees are not read, and do not affect any scale.
struct Run {
  const Piece& piece;
  Site site;      ///< Of its first row.
  int first_key;  ///< The index of its first row within the key block.
  std::uint32_t seen;

  [[nodiscard]] __device__ bool sees(int key) const { return (seen >> key & 1) != 0; }

  /// Starts to copy the rows of K or V to their places in `block`, with zeros for those that are not seen.
  template <typename Element>
  __device__ void fetch(const Input& tensor, int channels, Element (&block)[kBlockKeys][kChannels]) const {
    const int channel = cuda::lane_index() % kKeyLanes * kChunk;
    const int first = cuda::lane_index() / kKeyLanes;
    const Element* source = tensor.at<Element>(site) + first * tensor.row_stride + channel;
#pragma unroll
    for (int done = 0; done < kRunKeys; done += kKeysPerMove, source += kKeysPerMove * tensor.row_stride) {
      ptx::copy_or_clear_async(ptx::shared_address(&block[first_key + first + done][channel]), source,
                               sees(first + done) && channel < channels);
    }
  }

  __device__ static void wait() {
    ptx::wait_for_copies();
    __syncwarp();
  }

  /// Waits for those rows, and writes the largest magnitude of each after its calibration: at least `least`,
  /// and not finite if the row is not. A row that is not seen gets 0. `halves` are for the lane's chunk.
  template <typename Element>
  __device__ __forceinline__ void find_peaks(const Element (&block)[kBlockKeys][kChannels],
                                             const Normalizer<Element> (&halves)[2], float least,
                                             float (&peaks)[kBlockKeys]) const {
    const int half = cuda::lane_index() / kKeyLanes;
    wait();
#pragma unroll 2
    for (int done = 0; done < kRunKeys; done += kKeysPerMove) {
      const auto [x, y, z, w] =
          reinterpret_cast<const uint4*>(block[first_key + done + half])[cuda::lane_index() % kKeyLanes];
      const float peak =
          sees(done + half) ? raise_peak(raise_peak(least, halves[0]({x, y})), halves[1]({z, w})) : 0;
      reinterpret_cast<float2&>(peaks[first_key + done]) = {warp_peak(half == 0 ? peak : 0),
                                                            warp_peak(half == 0 ? 0 : peak)};
    }
  }
};

}  // namespace braid::quant
