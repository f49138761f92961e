// Profiles each head from a sample of the rows that are seen. A true mean would take a trip through all of
// them, and be no better: a centre has only to be near, and an outlier should not move it.
#include "cuda/launch.cuh"
#include "cuda/sm90/eight_bit/piece_reader.cuh"

namespace braid::sm90::eight_bit {
namespace {

/// Each warp averages a few rows, and a centre is a median of medians of those means, by threes.
constexpr int kWarps = 27;
constexpr int kWarpDraws = 4;
constexpr int kDraws = kWarps * kWarpDraws;
constexpr int kThreads = kWarps * cuda::kWarpSize;

using Means = float[kWarps][kChannels];

template <int kCount = kWarps>
__device__ __forceinline__ float median_of(const Means& means, int channel, int first = 0) {
  if constexpr (kCount == 1) {
    return means[first][channel];
  } else {
    const auto third = [&](int index) {
      return median_of<kCount / 3>(means, channel, first + index * kCount / 3);
    };
    const float a = third(0);
    const float b = third(1);
    return fmaxf(fminf(a, b), fminf(fmaxf(a, b), third(2)));
  }
}

__device__ __forceinline__ float finite_or_zero(float x) { return isfinite(x) ? x : 0; }

struct Shared {
  int seen_before[kThreads];  ///< Each thread's run of keys.
  int warp_totals[kWarps];
  int drawn[kDraws];
  Means key_means;
  Means value_means;
  float value_centres[kChannels];
  std::uint32_t value_reaches[kChannels];  ///< The bits of the largest distance from the centre.
};

template <typename Element>
class Profiler {
 public:
  __device__ Profiler(const PrepassParams& params, Shared& shared)
      : params_(params),
        shared_(shared),
        sample_(static_cast<int>(blockIdx.x) / params.signature.key_heads),
        head_(static_cast<int>(blockIdx.x) % params.signature.key_heads),
        run_keys_(ceil_div(params.key_count, kThreads)) {}

  __device__ void run() {
    const int seen = count_seen();
    if (thread_ < kDraws && seen > 0) shared_.drawn[thread_] = key_of_rank(rank_to_draw(seen));
    for (int channel = cuda::lane_index(); channel < kChannels; channel += cuda::kWarpSize)
      shared_.key_means[warp_][channel] = shared_.value_means[warp_][channel] = 0;
    __syncthreads();

    Row values[kWarpDraws]{};
#pragma unroll
    for (int draw = 0; draw < kWarpDraws; ++draw) {
      if (seen > 0) values[draw] = add_to_means(shared_.drawn[draw * kWarps + warp_]);
    }
    __syncthreads();

    Profile& profile = params_.target.profile(sample_, head_);
    if (thread_ < kChannels) {
      profile.key_centres[thread_] = median_of(shared_.key_means, thread_);
      shared_.value_centres[thread_] = median_of(shared_.value_means, thread_);
      shared_.value_reaches[thread_] = 0;
    }
    __syncthreads();
    measure_reaches(values);
    __syncthreads();
    if (thread_ >= kChannels) return;

    // Values are rounded as floats. Unless a channel lies all to one side of 0, its small ones are best left
    // so.
    const float centre = shared_.value_centres[thread_];
    profile.value_centres[thread_] =
        fabsf(centre) > __uint_as_float(shared_.value_reaches[thread_]) ? centre : 0;
    profile.value_units[thread_] = unit_of(thread_);
  }

 private:
  [[nodiscard]] __device__ const Piece& piece_of(int key) const {
    const Piece* pieces = params_.pieces.data();
    return pieces[last_where(params_.pieces.size(), [&](int at) { return pieces[at].first_key <= key; })];
  }

  [[nodiscard]] __device__ bool sees(int key) const {
    const Piece& piece = piece_of(key);
    return is_seen(params_, piece, {sample_, key - piece.first_key, head_});
  }

  __device__ int count_seen() {
    int own = 0;
    for (int index = 0; index < run_keys_; ++index) own += sees(thread_ * run_keys_ + index) ? 1 : 0;

    const auto add = [](int a, int b) { return a + b; };
    int in_warp = 0;
    const int before = cuda::WarpTeam::scan(own, in_warp, add);
    shared_.warp_totals[warp_] = in_warp;
    __syncthreads();
    int total = 0;
    const int lane = cuda::lane_index();
    const int before_warps = cuda::WarpTeam::scan(lane < kWarps ? shared_.warp_totals[lane] : 0, total, add);
    shared_.seen_before[thread_] = __shfl_sync(cuda::kAllLanes, before_warps, warp_) + before;
    __syncthreads();
    return total;
  }

  /// One from each of kDraws equal parts. The golden ratio keeps them from falling in one column of an image.
  [[nodiscard]] __device__ int rank_to_draw(int seen) const {
    constexpr std::uint32_t kGolden = 0x9E3779B9;
    return static_cast<int>((std::int64_t{thread_} * seen + __umulhi(thread_ * kGolden, seen)) / kDraws);
  }

  /// Among the keys that are seen.
  [[nodiscard]] __device__ int key_of_rank(int rank) const {
    const int run = last_where(kThreads, [&](int at) { return shared_.seen_before[at] <= rank; });
    for (int key = run * run_keys_, left = rank - shared_.seen_before[run];; ++key) {
      if (sees(key) && left-- == 0) return key;
    }
  }

  /// Returns the key's values, halved. The mean of a constant channel is exact.
  __device__ Row add_to_means(int key) {
    const Piece& piece = piece_of(key);
    const Site site{sample_, key - piece.first_key, head_};
    cuda::ElementPair<Element> pairs[kSlots];
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot)
      pairs[slot] = read_values<Element>(piece, site, params_.signature.value_dim, slot);
    const KeyReader<Element> reader(piece, params_.signature.head_dim, head_);
    Row keys[1];
    reader.read(keys, site);

    const auto add = [&](Means& means, int2 channels, float2 pair) {
      means[warp_][channels.x] += finite_or_zero(pair.x) / kWarpDraws;
      means[warp_][channels.y] += finite_or_zero(pair.y) / kWarpDraws;
    };
    Row values;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      values.slots[slot] = {pairs[slot].widened().x / 2, pairs[slot].widened().y / 2};
      add(shared_.key_means, reader.channels(slot), keys[0].slots[slot]);
      add(shared_.value_means, {2 * cuda::pair_of(slot), 2 * cuda::pair_of(slot) + 1}, values.slots[slot]);
    }
    __syncwarp();  // The next piece may give the lanes other channels.
    return values;
  }

  __device__ void measure_reaches(const Row (&values)[kWarpDraws]) {
#pragma unroll
    for (int index = 0; index < 2 * kSlots; ++index) {
      const int channel = 2 * cuda::pair_of(index / 2) + index % 2;
      float reach = 0;
#pragma unroll
      for (const Row& row : values) {
        const float value = index % 2 == 0 ? row.slots[index / 2].x : row.slots[index / 2].y;
        reach = fmaxf(reach, finite_or_zero(fabsf(value - shared_.value_centres[channel])));
      }
      atomicMax(&shared_.value_reaches[channel], __float_as_uint(reach));
    }
  }

  /// A channel that did not vary in the sample may do so elsewhere, and is taken to be like the others. A
  /// whole warp calls this.
  [[nodiscard]] __device__ float unit_of(int channel) const {
    constexpr int kMantissaBits = 23;
    constexpr unsigned kOfOne = 127;
    const auto exponent_of = [&](int of) { return shared_.value_reaches[of] >> kMantissaBits; };
    unsigned sum = 0;
    unsigned count = 0;
    for (int other = cuda::lane_index(); other < kChannels; other += cuda::kWarpSize) {
      sum += exponent_of(other);
      count += exponent_of(other) > 0 ? 1 : 0;
    }
    sum = __reduce_add_sync(cuda::kAllLanes, sum);
    count = __reduce_add_sync(cuda::kAllLanes, count);
    const unsigned typical = count > 0 ? sum / count : kOfOne;
    const unsigned exponent = exponent_of(channel) > 0 ? exponent_of(channel) : typical;
    return __uint_as_float(min(exponent, 2 * kOfOne - 1) << kMantissaBits);  // Its inverse is normal too.
  }

  const PrepassParams& params_;
  Shared& shared_;
  int sample_;
  int head_;
  int run_keys_;
  int thread_ = static_cast<int>(threadIdx.x);
  int warp_ = cuda::warp_index();
};

template <typename Element>
__global__ void __launch_bounds__(kThreads) profile_kernel(const __grid_constant__ PrepassParams params) {
  __shared__ Shared shared;
  cuda::follow_previous_kernel();
  Profiler<Element>(params, shared).run();
}

}  // namespace

void launch_profile(const PrepassParams& params, const cuda::Queue& queue) {
  const Signature& signature = params.signature;
  const auto kernel =
      signature.dtype == DType::kFloat16 ? profile_kernel<__half> : profile_kernel<__nv_bfloat16>;
  cuda::launch_early(kernel, {dim3(signature.samples * signature.key_heads), kThreads}, queue, params);
}

}  // namespace braid::sm90::eight_bit
