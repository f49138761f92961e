// The pre-pass: norm, RoPE and quantisation in one trip through memory. A thread block makes one Block, and
// each of its warps a run of 16 keys. Rows that are not seen become zeros.
#include "cuda/launch.cuh"
#include "cuda/ptx/bytes.cuh"
#include "cuda/sm90/eight_bit/block.cuh"
#include "cuda/sm90/eight_bit/piece_reader.cuh"

namespace braid::sm90::eight_bit {
namespace {

constexpr int kWarps = kBlockKeys / kRunKeys;
constexpr int kThreads = kWarps * cuda::kWarpSize;
constexpr int kKeysAtOnce = 4;

struct Shared {
  Block block;
  float value_peaks[kWarps];
};

/// Of sizes. Their bits are in the same order as they are, with NaN above all.
__device__ __forceinline__ float warp_peak(float size) {
  return __uint_as_float(
      __reduce_max_sync(cuda::kAllLanes, __float_as_uint(ptx::max_or_nan(size, kLeastPeak))));
}

template <typename Element>
class Quantizer {
 public:
  /// `first` is where this warp's run begins.
  __device__ Quantizer(const PrepassParams& params, Shared& shared, const Piece& piece, Site first)
      : params_(params), shared_(shared), piece_(piece), first_(first), first_key_(first.row % kBlockKeys) {}

  __device__ void run() {
    // Each row is two lines at most, and all are asked for at once.
    const int lane = cuda::lane_index();
    const Site own = clamped(piece_, first_, lane % kRunKeys);
    const int channel = lane / kRunKeys * (ptx::kLineBytes / sizeof(Element));
    if (channel < params_.signature.head_dim) ptx::prefetch(piece_.k.at<Element>(own) + channel);
    if (channel < params_.signature.value_dim) ptx::prefetch(piece_.v.at<Element>(own) + channel);

    const Site site{first_.sample, first_.row + lane, first_.head};
    const std::uint32_t seen = cuda::ballot(lane < kRunKeys && is_seen(params_, piece_, site));
    quantize_keys(seen);
    quantize_values(seen);
  }

 private:
  /// Each key has a scale of its own.
  __device__ void quantize_keys(std::uint32_t seen) const {
    const KeyReader<Element> reader(piece_, params_.signature.head_dim, first_.head);
    int2 channels[kSlots];
    Row centres;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      channels[slot] = reader.channels(slot);
      centres.slots[slot] = {profile().key_centres[channels[slot].x],
                             profile().key_centres[channels[slot].y]};
    }
#pragma unroll 1
    for (int done = 0; done < kRunKeys; done += kKeysAtOnce) {
      Row rows[kKeysAtOnce];
      reader.read(rows, {first_.sample, first_.row + done, first_.head});
#pragma unroll
      for (int index = 0; index < kKeysAtOnce; ++index) {
        const bool is_wanted = (seen >> (done + index) & 1) != 0;
        float peak = 0;
#pragma unroll
        for (int slot = 0; slot < kSlots; ++slot) {
          auto& [x, y] = rows[index].slots[slot];
          x = is_wanted ? x - centres.slots[slot].x : 0;
          y = is_wanted ? y - centres.slots[slot].y : 0;
          peak = ptx::max_or_nan(peak, ptx::max_or_nan(fabsf(x), fabsf(y)));
        }
        store_key(first_key_ + done + index, rows[index], channels, warp_peak(peak) * (1 / kLargestInteger));
      }
    }
  }

  __device__ void store_key(int key, Row row, const int2 (&channels)[kSlots], float scale) const {
    Lane::scale(row, ptx::reciprocal(scale));
    const auto [low, high] = row.slots;
    const std::uint32_t codes = ptx::pack_integers<std::int8_t>({low.x, low.y, high.x, high.y});
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      shared_.block.keys.at(key, channels[slot].x) = static_cast<std::int8_t>(codes >> 16 * slot);
      shared_.block.keys.at(key, channels[slot].y) = static_cast<std::int8_t>(codes >> (16 * slot + 8));
    }
    if (cuda::lane_index() == 0) shared_.block.key_scales[slot_of(key)] = scale;
  }

  /// They are floats, so one scale serves the block. A lane has four channels of the whole run, and so
  /// transposes them by writing each as one chunk.
  __device__ void quantize_values(std::uint32_t seen) const {
    cuda::ElementPair<Element> pairs[kRunKeys][kSlots];
#pragma unroll
    for (int key = 0; key < kRunKeys; ++key) {
      const int channels = (seen >> key & 1) != 0 ? params_.signature.value_dim : 0;
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot)
        pairs[key][slot] =
            read_values<Element>(piece_, {first_.sample, first_.row + key, first_.head}, channels, slot);
    }

    // Calls `visit(channel, its values by slot)`. Infinities become NaN, which no scale or rounding can hide.
    const auto for_each_channel = [&](auto visit) {
#pragma unroll
      for (int index = 0; index < 2 * kSlots; ++index) {
        const int channel = 2 * cuda::pair_of(index / 2) + index % 2;
        const float centre = profile().value_centres[channel];
        const float inverse = ptx::reciprocal(profile().value_units[channel]);
        float values[kRunKeys];
#pragma unroll
        for (int key = 0; key < kRunKeys; ++key) {
          const float2 pair = pairs[key][index / 2].widened();
          const float value = fmaf(index % 2 == 0 ? pair.x : pair.y, 0.5F, -centre);
          values[slot_of(key)] = (seen >> key & 1) != 0 ? fmaf(value, inverse, value * 0) : 0;
        }
        visit(channel, values);
      }
    };

    float peak = 0;
    for_each_channel([&](int /*channel*/, const float (&values)[kRunKeys]) {
#pragma unroll
      for (const float value : values) peak = fmaxf(peak, fabsf(value));
    });
    shared_.value_peaks[first_key_ / kRunKeys] = warp_peak(peak);
    __syncthreads();
    const float scale = warp_peak(shared_.value_peaks[cuda::lane_index() % kWarps]) * (1 / kLargestE4m3);
    if (threadIdx.x == 0) shared_.block.value_scale = scale;

    const float factor = ptx::reciprocal(scale);
    for_each_channel([&](int channel, const float (&values)[kRunKeys]) {
      const auto word = [&](int at) {
        return ptx::pack_e4m3(
            {values[at] * factor, values[at + 1] * factor, values[at + 2] * factor, values[at + 3] * factor});
      };
      reinterpret_cast<uint4&>(shared_.block.values.at(channel, first_key_)) = {word(0), word(4), word(8),
                                                                                word(12)};
    });
  }

  [[nodiscard]] __device__ const Profile& profile() const {
    return params_.target.profile(first_.sample, first_.head);
  }

  const PrepassParams& params_;
  Shared& shared_;
  const Piece& piece_;
  Site first_;
  int first_key_;  ///< In the block.
};

/// Neighbouring thread blocks take the heads of the same rows, which share their lines of the RoPE tables.
template <typename Element>
__global__ void __launch_bounds__(kThreads, 2) quantize_kernel(const __grid_constant__ PrepassParams params) {
  __shared__ Shared shared;
  cuda::follow_previous_kernel();
  const Quantized& target = params.target;
  const Site place =
      Extent{.rows = target.block_count(), .heads = target.key_heads}.head_at(static_cast<int>(blockIdx.x));
  const int* starts = target.block_starts.data();
  const int piece = last_where(params.pieces.size(), [&](int at) { return starts[at] <= place.row; });
  const int row = (place.row - starts[piece]) * kBlockKeys + cuda::warp_index() * kRunKeys;
  Quantizer<Element>(params, shared, params.pieces[piece], {place.sample, row, place.head}).run();
  __syncthreads();

  auto* const chunks = reinterpret_cast<uint4*>(target.block(place.sample, place.head, place.row));
  for (unsigned chunk = threadIdx.x; chunk < kBlockBytes / sizeof(uint4); chunk += kThreads)
    chunks[chunk] = reinterpret_cast<const uint4*>(&shared.block)[chunk];
}

}  // namespace

void launch_quantize(const PrepassParams& params, int head_blocks, const cuda::Queue& queue) {
  const Signature& signature = params.signature;
  const auto kernel =
      signature.dtype == DType::kFloat16 ? quantize_kernel<__half> : quantize_kernel<__nv_bfloat16>;
  cuda::launch_early(kernel, {dim3(signature.samples * head_blocks * signature.key_heads), kThreads}, queue,
                     params);
}

}  // namespace braid::sm90::eight_bit
