// The values' pre-pass: quantises and transposes them. They are floats, so one scale serves a block. A thread
// block takes one, and each of its warps a run of 16 keys. A lane has four channels of the whole run, and so
// transposes them by writing each as one chunk. Rows that are not seen are not read.
#include "cuda/launch.cuh"
#include "cuda/ptx/bytes.cuh"
#include "cuda/sm90/eight_bit/piece.cuh"

namespace braid::sm90::eight_bit {
namespace {

constexpr int kWarps = kBlockKeys / kRunKeys;
constexpr int kThreads = kWarps * cuda::kWarpSize;

struct Shared {
  decltype(Block::values) values;
  float peaks[kWarps];
};

/// Takes a channel's profile out of its values.
class Channel {
 public:
  __device__ Channel(const Profile& profile, int channel)
      : centre_(profile.value_centres[channel]), inverse_(ptx::reciprocal(profile.value_units[channel])) {}

  /// Infinities become NaN, which no scale or rounding can hide.
  __device__ float operator()(float value) const {
    const float offset = fmaf(value, 0.5F, -centre_);
    return fmaf(offset, inverse_, offset * 0);
  }

 private:
  float centre_;
  float inverse_;
};

/// A lane's share of a run.
template <typename Element>
class Run {
 public:
  __device__ Run(const PrepassParams& params, const Piece& piece, Site first)
      : profile_(params.target.profile(first.sample, first.head)) {
    const int lane = cuda::lane_index();
    seen_ = cuda::ballot(lane < kRunKeys && is_seen(params, piece, {first.sample, first.row + lane, first.head}));
    const Element* row = piece.v.at<Element>(first);
    const std::int64_t stride = piece.v.row_stride;
#pragma unroll
    for (int key = 0; key < kRunKeys; ++key, row += stride) {
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot)
        pairs_[key][slot] = read_pair(row, sees(key) ? params.signature.value_dim : 0, slot);
    }
  }

  [[nodiscard]] __device__ float peak() const {
    float peak = 0;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const auto [lowest, highest] = extremes(slot);
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const Channel channel(profile_, 2 * cuda::pair_of(slot) + side);
        peak = fmaxf(peak, fmaxf(fabsf(channel(side_of(lowest, side))), fabsf(channel(side_of(highest, side)))));
      }
    }
    return peak;
  }

  __device__ void store(float factor, decltype(Block::values)& target, int first_key) const {
#pragma unroll
    for (int index = 0; index < 2 * kSlots; ++index) {
      const int number = 2 * cuda::pair_of(index / 2) + index % 2;
      const Channel channel(profile_, number);
      float values[kRunKeys];
#pragma unroll
      for (int key = 0; key < kRunKeys; ++key)
        values[slot_of(key)] = channel(side_of(pairs_[key][index / 2], index % 2)) * factor;
      const auto word = [&](int at) {
        return ptx::pack_e4m3({values[at], values[at + 1], values[at + 2], values[at + 3]});
      };
      reinterpret_cast<uint4&>(target.at(number, first_key)) = {word(0), word(4), word(8), word(12)};
    }
  }

 private:
  using Pair = cuda::ElementPair<Element>;

  struct Extremes {
    Pair lowest;
    Pair highest;
  };

  __device__ static float side_of(Pair pair, int side) { return side == 0 ? pair.widened().x : pair.widened().y; }

  [[nodiscard]] __device__ bool sees(int key) const { return (seen_ >> key & 1) != 0; }

  /// They are NaN if no key is seen.
  [[nodiscard]] __device__ Extremes extremes(int slot) const {
    using Two = std::conditional_t<std::is_same_v<Element, __half>, __half2, __nv_bfloat162>;
    constexpr std::uint32_t kNaNs = 0x7FFF7FFF;
    Extremes found{{kNaNs}, {kNaNs}};
    auto& lowest = reinterpret_cast<Two&>(found.lowest);
    auto& highest = reinterpret_cast<Two&>(found.highest);
#pragma unroll
    for (int key = 0; key < kRunKeys; ++key) {
      if (!sees(key)) continue;
      lowest = __hmin2(lowest, reinterpret_cast<const Two&>(pairs_[key][slot]));
      highest = __hmax2(highest, reinterpret_cast<const Two&>(pairs_[key][slot]));
    }
    return found;
  }

  const Profile& profile_;
  std::uint32_t seen_;
  Pair pairs_[kRunKeys][kSlots];
};

/// Neighbouring thread blocks take the heads of the same rows.
template <typename Element>
__global__ void __launch_bounds__(kThreads, 4)
    quantize_values_kernel(const __grid_constant__ PrepassParams params) {
  __shared__ Shared shared;
  cuda::follow_previous_kernel();
  const Quantized& target = params.target;
  const Site place =
      Extent{.rows = target.block_count, .heads = target.key_heads}.head_at(static_cast<int>(blockIdx.x));
  const Piece* pieces = params.pieces.data();
  const Piece& piece =
      pieces[last_where(params.pieces.size(), [&](int at) { return pieces[at].first_block <= place.row; })];
  const int first_key = cuda::warp_index() * kRunKeys;
  const Run<Element> run(params, piece,
                         {place.sample, (place.row - piece.first_block) * kBlockKeys + first_key, place.head});

  shared.peaks[cuda::warp_index()] = warp_peak(run.peak());
  __syncthreads();
  const float scale = warp_peak(shared.peaks[cuda::lane_index() % kWarps]) * (1 / kLargestE4m3);
  run.store(ptx::reciprocal(scale), shared.values, first_key);
  __syncthreads();

  Block* const block = target.block(place.sample, place.head, place.row);
  if (threadIdx.x == 0) block->value_scale = scale;
  auto* const chunks = reinterpret_cast<uint4*>(&block->values);
#pragma unroll
  for (unsigned done = 0; done < sizeof(shared.values) / sizeof(uint4); done += kThreads)
    chunks[done + threadIdx.x] = reinterpret_cast<const uint4*>(&shared.values)[done + threadIdx.x];
}

}  // namespace

void launch_quantize_values(const PrepassParams& params, const cuda::Queue& queue) {
  const Signature& signature = params.signature;
  const auto kernel = signature.dtype == DType::kFloat16 ? quantize_values_kernel<__half>
                                                         : quantize_values_kernel<__nv_bfloat16>;
  cuda::launch_early(kernel, {dim3(signature.samples * params.target.block_count * signature.key_heads), kThreads}, queue,
                     params);
}

}  // namespace braid::sm90::eight_bit
