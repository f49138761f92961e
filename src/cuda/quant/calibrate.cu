// Calibrates each head from a sample of its visible rows. True statistics would cost a pass over all of them
// and be no better: they need only be close, and an outlier should not move them.
#include <cfloat>

#include "cuda/quant/sampler.cuh"
#include "cuda/runtime/launch.cuh"

namespace braid::quant {
namespace {

/// Each warp reduces four rows to one, and those are reduced by medians of three.
constexpr int kWarps = 27;
constexpr int kWarpDraws = 4;
constexpr int kCalibrateThreads = kWarps * cuda::kWarpSize;

using Draws = Row[kWarpDraws];

__device__ __forceinline__ float finite_or_zero(float x) { return isfinite(x) ? x : 0; }

/// A statistic of each warp's rows, for each channel.
struct Statistics {
  float values[kWarps][kChannels];

  /// A lane must hold the channels of `read_pair`. `reduce(so far, entry, channel)` starts from 0.
  template <typename Reduce>
  __device__ __forceinline__ void store(const Draws& rows, Reduce reduce) {
#pragma unroll
    for (int index = 0; index < 2 * kSlots; ++index) {
      const int channel = 2 * cuda::pair_of(index / 2) + index % 2;
      float result = 0;
      for (const Row& row : rows)
        result =
            reduce(result, finite_or_zero(index % 2 == 0 ? row.slots[index / 2].x : row.slots[index / 2].y),
                   channel);
      values[threadIdx.x / cuda::kWarpSize][channel] = result;
    }
  }

  /// The mean of a constant channel is exact.
  __device__ __forceinline__ void store_means(const Draws& rows) {
    store(rows, [](float mean, float entry, int /*channel*/) { return mean + entry / kWarpDraws; });
  }

  /// The largest distance from `centres`.
  __device__ __forceinline__ void store_radii(const Draws& rows, const float* centres) {
    store(rows, [&](float radius, float entry, int channel) {
      return fmaxf(radius, finite_or_zero(fabsf(entry - centres[channel])));
    });
  }

  template <int kCount = kWarps>
  [[nodiscard]] __device__ __forceinline__ float median(int channel, int first = 0) const {
    if constexpr (kCount == 1) {
      return values[first][channel];
    } else {
      const auto third = [&](int index) { return median<kCount / 3>(channel, first + index * kCount / 3); };
      const float a = third(0);
      const float b = third(1);
      return fmaxf(fminf(a, b), fminf(fmaxf(a, b), third(2)));
    }
  }

  /// Near the top, but not moved by one warp's outlier.
  [[nodiscard]] __device__ float high(int channel) const {
    float highest = 0;
    for (int first = 0; first < kWarps; first += 3) highest = fmaxf(highest, median<3>(channel, first));
    return highest;
  }
};

/// A size for each channel, never negative.
struct ChannelSizes {
  float values[kChannels];

  /// About the geometric mean of those that are not 0, or else 1. A whole warp calls this.
  [[nodiscard]] __device__ float typical() const {
    unsigned sum = 0;
    unsigned count = 0;
    for (int channel = cuda::lane_index(); channel < kChannels; channel += cuda::kWarpSize) {
      if (values[channel] < FLT_MIN) continue;
      sum += __float_as_uint(values[channel]) / kChannels;
      ++count;
    }
    sum = __reduce_add_sync(cuda::kAllLanes, sum);
    count = __reduce_add_sync(cuda::kAllLanes, count);
    return count == 0 ? 1 : __uint_as_float(sum / count * kChannels);
  }

  /// In octaves above the typical size. A whole warp calls this.
  [[nodiscard]] __device__ float excess(int channel) const {
    constexpr float kMostOctaves = 24;
    return clamp_to(log2f(values[channel] / typical()), -kMostOctaves, kMostOctaves);
  }
};

/// Each has its own thread block.
enum Operand : std::uint8_t { kQueries, kKeys, kValues, kOperands };

struct CalibrationShared {
  Sampler<kWarps, kWarps * kWarpDraws> sampler;
  Statistics statistics;
  float centres[kChannels];
  ChannelSizes radii;
  alignas(8) float rows[kWarps][kChannels];
};

template <typename Element>
class Calibrator {
 public:
  __device__ Calibrator(const CalibrationParams& params, CalibrationShared& shared)
      : params_(params.prepass),
        source_(blockIdx.y == kQueries ? params.queries : params_.keys),
        shared_(shared),
        sample_(static_cast<int>(blockIdx.x) / params_.signature.key_heads),
        head_(static_cast<int>(blockIdx.x) % params_.signature.key_heads) {}

  __device__ void run() {
    measure();
    if (channel_ >= kChannels) return;
    Calibration& calibration = params_.target.calibration(sample_, head_);
    const float centre = shared_.centres[channel_];
    if (blockIdx.y == kKeys) calibration.key_centres[channel_] = centre;
    if (blockIdx.y != kValues) {
      (blockIdx.y == kKeys ? calibration.key_excesses : calibration.query_excesses)[channel_] =
          shared_.radii.excess(channel_);
      return;
    }

    // A sink's value is often near 0, and must stay precise. So a channel is centred only if it lies to one
    // side.
    const float radius = shared_.radii.values[channel_];
    calibration.value_centres[channel_] = fabsf(centre) > radius ? centre : 0;

    // A channel that is constant in the sample may vary elsewhere. A unit's inverse must be normal too.
    const float typical = shared_.radii.typical();
    calibration.value_units[channel_] = fminf(radius < FLT_MIN ? typical : radius, 1 / FLT_MIN);
  }

 private:
  /// Finds the channels' centres, which for the queries are 0, and their radii.
  __device__ __forceinline__ void measure() {
    Draws rows{};
    if (shared_.sampler.draw(source_, {.sample = sample_, .head = head_})) read(rows);
    Statistics& statistics = shared_.statistics;
    statistics.store_means(rows);
    __syncthreads();
    if (channel_ < kChannels)
      shared_.centres[channel_] = blockIdx.y == kQueries ? 0 : statistics.median(channel_);
    __syncthreads();
    statistics.store_radii(rows, shared_.centres);
    __syncthreads();
    if (channel_ < kChannels)
      shared_.radii.values[channel_] =
          blockIdx.y == kValues ? statistics.high(channel_) : statistics.median(channel_);
    __syncthreads();
  }

  __device__ __forceinline__ void read(Draws& rows) const {
    if (blockIdx.y == kValues) {
#pragma unroll
      for (int draw = 0; draw < kWarpDraws; ++draw) rows[draw] = read_values(drawn(draw));
      return;
    }
    prefetch(cuda::lane_index() % kWarpDraws);
#pragma unroll 1
    for (int draw = 0; draw < kWarpDraws; ++draw) push(rows, read_transformed(draw));
  }

  /// The queries come from all the heads that share this one.
  [[nodiscard]] __device__ Site site_of(const Piece& piece, int draw) const {
    const int group = blockIdx.y == kQueries ? params_.signature.heads / params_.signature.key_heads : 1;
    return {sample_, drawn(draw) - piece.first_row, head_ * group + (warp_ + draw) % group};
  }

  /// The rows are read one after another, so all but the first should come from L2.
  __device__ void prefetch(int draw) const {
    const Piece& piece = source_.piece_of(drawn(draw));
    const int channel = cuda::lane_index() / kWarpDraws * (kChannels * kWarpDraws / cuda::kWarpSize);
    if (channel < params_.signature.head_dim)
      ptx::prefetch(piece.x.at<Element>(site_of(piece, draw)) + channel);
  }

  /// A warp's rows lie far apart.
  [[nodiscard]] __device__ int drawn(int draw) const { return shared_.sampler[draw * kWarps + warp_]; }

  /// Registers cannot be indexed by a loop's counter.
  __device__ __forceinline__ static void push(Draws& rows, const Row& row) {
#pragma unroll
    for (int draw = kWarpDraws - 1; draw > 0; --draw) rows[draw] = rows[draw - 1];
    rows[0] = row;
  }

  /// Returns v / 2.
  [[nodiscard]] __device__ Row read_values(int key) const {
    const Piece& piece = params_.keys.piece_of(key);
    const Element* head = piece.v.at<Element>({sample_, key - piece.first_row, head_});
    Row values;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot)
      values.slots[slot] = read_pair(head, params_.signature.value_dim, slot).widened();
    Lane::scale(values, 0.5F);
    return values;
  }

  /// A row after its norm and RoPE. Without moments, a norm across heads is taken over this head alone.
  [[nodiscard]] __device__ __forceinline__ Row read_transformed(int draw) const {
    const Piece& piece = source_.piece_of(drawn(draw));
    const Site site = site_of(piece, draw);
    const Lane lane(piece.transform, params_.signature.head_dim);
    Row rows[] = {lane.gather(piece.x.at<Element>(site), 1)};
    const Row angles = lane.load_angles(site);
    Moments moments[1];
    if (piece.moments != nullptr) {
      moments[0] = piece.moments[sample_ * piece.rows + site.row];
    } else if (piece.transform.scope != NormScope::kNone) {
      lane.measure(rows, moments);
    }
    Lane::normalize(rows[0], moments[0], lane.load_weight(site.head), lane.load_bias(site.head));
    Lane::rotate(rows[0], angles);

    // Which channels a lane holds depends on the layout of RoPE.
    float* const channels = shared_.rows[warp_];
    __syncwarp();
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      channels[lane.channels(slot).x] = rows[0].slots[slot].x;
      channels[lane.channels(slot).y] = rows[0].slots[slot].y;
    }
    __syncwarp();
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot)
      rows[0].slots[slot] = read_pair(channels, params_.signature.head_dim, slot).widened();
    return rows[0];
  }

  const PrepassParams& params_;
  const Rows& source_;
  CalibrationShared& shared_;
  int sample_;
  int head_;
  int channel_ = static_cast<int>(threadIdx.x);  ///< The first threads each finish one.
  int warp_ = cuda::warp_index();
};

template <typename Element>
__global__ void __launch_bounds__(kCalibrateThreads, 1)
    calibrate_kernel(const __grid_constant__ CalibrationParams params) {
  __shared__ CalibrationShared shared;
  cuda::follow_previous_kernel();
  Calibrator<Element>(params, shared).run();
}

}  // namespace

void launch_calibrate(const CalibrationParams& params, const cuda::Queue& queue) {
  const Signature& signature = params.prepass.signature;
  const auto kernel =
      signature.dtype == DType::kFloat16 ? calibrate_kernel<__half> : calibrate_kernel<__nv_bfloat16>;
  cuda::launch_early(kernel, {dim3(signature.samples * signature.key_heads, kOperands), kCalibrateThreads},
                     queue, params);
}

}  // namespace braid::quant
