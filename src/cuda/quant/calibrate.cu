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
      return fmaxf(radius, finite_or_zero(fabsf(entry - (centres == nullptr ? 0 : centres[channel]))));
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

/// Dividing a channel of K by a unit, and multiplying Q's, changes no logit. The error is least if the two
/// then have the same size, as in SmoothQuant. But a side is shrunk no further than to its typical size,
/// since the other may be small in the sample only. Sizes within an octave are equal as far as the sample can
/// tell.
__device__ __forceinline__ float key_unit(float key_excess, float query_excess) {
  if (fabsf(key_excess - query_excess) < 1) return 1;
  return exp2f(clamp_to((key_excess - query_excess) / 2, -fmaxf(query_excess, 0), fmaxf(key_excess, 0)));
}

struct CalibrationShared {
  Sampler<kWarps, kWarps * kWarpDraws> sampler;
  Statistics of_keys;
  Statistics of_values;
  float key_centres[kChannels];
  float value_centres[kChannels];
  ChannelSizes query_radii;
  ChannelSizes key_radii;
  ChannelSizes value_radii;
  alignas(8) float rows[kWarps][kChannels];
};

template <typename Element>
class Calibrator {
 public:
  __device__ Calibrator(const CalibrationParams& params, CalibrationShared& shared)
      : params_(params.prepass),
        queries_(params.queries),
        shared_(shared),
        sample_(static_cast<int>(blockIdx.x) / params_.signature.key_heads),
        head_(static_cast<int>(blockIdx.x) % params_.signature.key_heads) {}

  __device__ void run() {
    measure_queries();
    measure_keys_and_values();
    if (channel_ >= kChannels) return;
    Calibration& calibration = params_.target.calibration(sample_, head_);
    calibration.key_centres[channel_] = shared_.key_centres[channel_];
    calibration.key_units[channel_] =
        key_unit(shared_.key_radii.excess(channel_), shared_.query_radii.excess(channel_));

    // A sink's value is often near 0, and must stay precise. So a channel is centred only if it lies to one
    // side.
    const float centre = shared_.value_centres[channel_];
    const float radius = shared_.value_radii.values[channel_];
    calibration.value_centres[channel_] = fabsf(centre) > radius ? centre : 0;

    // A channel that is constant in the sample may vary elsewhere. A unit's inverse must be normal too.
    const float typical = shared_.value_radii.typical();
    calibration.value_units[channel_] = fminf(radius < FLT_MIN ? typical : radius, 1 / FLT_MIN);
  }

 private:
  __device__ __forceinline__ void measure_queries() {
    const int group = params_.signature.heads / params_.signature.key_heads;
    Draws queries{};
    if (shared_.sampler.draw(queries_, {.sample = sample_})) {
#pragma unroll 1
      for (int draw = 0; draw < kWarpDraws; ++draw)
        push(queries, read_transformed(queries_, drawn(draw), head_ * group + (warp_ + draw) % group));
    }
    shared_.of_keys.store_radii(queries, nullptr);
    __syncthreads();
    if (channel_ < kChannels) shared_.query_radii.values[channel_] = shared_.of_keys.median(channel_);
  }

  __device__ __forceinline__ void measure_keys_and_values() {
    Draws keys{};
    Draws values{};
    if (shared_.sampler.draw(params_.keys, {.sample = sample_, .head = head_})) {
#pragma unroll 1
      for (int draw = 0; draw < kWarpDraws; ++draw)
        push(keys, read_transformed(params_.keys, drawn(draw), head_));
#pragma unroll
      for (int draw = 0; draw < kWarpDraws; ++draw) values[draw] = read_values(drawn(draw));
    }
    shared_.of_keys.store_means(keys);
    shared_.of_values.store_means(values);
    __syncthreads();
    if (channel_ < kChannels) {
      shared_.key_centres[channel_] = shared_.of_keys.median(channel_);
      shared_.value_centres[channel_] = shared_.of_values.median(channel_);
    }
    __syncthreads();
    shared_.of_keys.store_radii(keys, shared_.key_centres);
    shared_.of_values.store_radii(values, shared_.value_centres);
    __syncthreads();
    if (channel_ < kChannels) {
      shared_.key_radii.values[channel_] = shared_.of_keys.median(channel_);
      shared_.value_radii.values[channel_] = shared_.of_values.high(channel_);
    }
    __syncthreads();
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
  [[nodiscard]] __device__ __forceinline__ Row read_transformed(const Rows& source, int row, int head) const {
    const Piece& piece = source.piece_of(row);
    const Site site{sample_, row - piece.first_row, head};
    const Lane lane(piece.transform, params_.signature.head_dim);
    Row rows[] = {lane.gather(piece.x.at<Element>(site), 1)};
    const Row angles = lane.load_angles(site);
    Moments moments[1];
    if (piece.moments != nullptr) {
      moments[0] = piece.moments[sample_ * piece.rows + site.row];
    } else if (piece.transform.scope != NormScope::kNone) {
      lane.measure(rows, moments);
    }
    Lane::normalize(rows[0], moments[0], lane.load_weight(head), lane.load_bias(head));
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
  const Rows& queries_;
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
  cuda::launch_early(kernel, {dim3(signature.samples * signature.key_heads), kCalibrateThreads}, queue,
                     params);
}

}  // namespace braid::quant
