// Quantises a warp's run of values. In the end a lane takes four channels of all 16 rows, so it transposes V
// by writing each channel as one 16-byte chunk.
//
// One scale serves a whole key block, unless a row is very large. E4M3 has the range for far larger rows than
// int8.
#pragma once

#include "cuda/ptx/bytes.cuh"
#include "cuda/quant/piece.cuh"

namespace braid::quant {

template <typename Element>
class ValueRun {
 public:
  struct Shared {
    union {
      alignas(16) Element rows[kBlockKeys][kChannels];
      decltype(Block::values) codes;
    };
    alignas(8) float peaks[kBlockKeys];
    float factors[kBlockKeys];  ///< They take a row to its codes.
  };

  __device__ ValueRun(const PrepassParams& params, const Run& run, Shared& shared)
      : params_(params),
        run_(run),
        shared_(shared),
        is_e4m3_(ptx::kHasHopperInstructions && params.value_format == ValueFormat::kE4m3) {}

  /// All threads of the thread block call this.
  __device__ void quantize(StoredBlock& target) const {
    run_.fetch(run_.piece.v, params_.signature.value_dim, shared_.rows);
    const int channel = cuda::lane_index() % kKeyLanes * kChunk;
    run_.find_peaks(shared_.rows, {normalizer(channel), normalizer(channel + kChunk / 2)}, kLeastRowPeak,
                    shared_.peaks);
    __syncthreads();
    choose_scales(target);
    __syncwarp();
    transpose();
    __syncthreads();

    auto* const chunks = reinterpret_cast<uint4*>(&target.block.values);
#pragma unroll
    for (unsigned done = 0; done < sizeof(shared_.codes) / sizeof(uint4); done += kRuns * cuda::kWarpSize)
      chunks[done + threadIdx.x] = reinterpret_cast<const uint4*>(&shared_.codes)[done + threadIdx.x];
  }

 private:
  /// A row's peak is near 1. Beside one above this, the others would lose bits in E4M3.
  static constexpr float kLargestCommonPeak = 256;

  /// The denominator sums weights times the inverses of the scales, and must not overflow.
  static constexpr float kLeastRowPeak = 0x1p-60F;

  [[nodiscard]] __device__ Normalizer<Element> normalizer(int first) const {
    const Calibration& calibration = params_.target.calibration(run_.site.sample, run_.site.head);
    return {0.5F, four_from(calibration.value_centres, first), four_from(calibration.value_units, first)};
  }

  __device__ __forceinline__ void choose_scales(StoredBlock& target) const {
    const float highest = block_peak(shared_.peaks);
    const bool is_common =
        highest <= (is_e4m3_ ? kLargestCommonPeak : kWidestSpread * typical_peak(shared_.peaks));
    const int key = run_.first_key + cuda::lane_index() % kRunKeys;
    const float scale = ptx::max_or_nan(is_common ? highest : shared_.peaks[key], kLeastRowPeak) *
                        (is_e4m3_ ? 1 / kLargestE4m3 : 1 / kLargestInteger);
    const float inverse = ptx::reciprocal(scale);
    shared_.factors[key] = inverse;
    if (threadIdx.x == 0) target.block.common_value_scale = is_common ? scale : 0;
    if (is_common && is_e4m3_) return;
    target.row_scales.logs[slot_of(key)] = __logf(scale);
    target.row_scales.inverses[slot_of(key)] = fmaf(scale, 0, inverse);
  }

  [[nodiscard]] __device__ std::uint32_t encode(float4 four) const {
    if constexpr (ptx::kHasHopperInstructions) {
      if (is_e4m3_) return ptx::pack_e4m3(four);
    }
    return ptx::pack_integers<std::int8_t>(four);
  }

  __device__ __forceinline__ void transpose() const {
    const int channel = cuda::lane_index() * 4;
    const Normalizer<Element> normalize = normalizer(channel);
    const auto row = [&](int key) {
      const float factor = shared_.factors[run_.first_key + key];
      const auto [x, y, z, w] =
          normalize(reinterpret_cast<const uint2&>(shared_.rows[run_.first_key + key][channel]));
      return float4{x * factor, y * factor, z * factor, w * factor};
    };
    std::uint32_t words[4][4];  // [channel][four slots]
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const float4 a = row(2 * word);
      const float4 b = row(2 * word + 1);
      const float4 c = row(2 * word + 8);
      const float4 d = row(2 * word + 9);
      words[0][word] = encode({a.x, b.x, c.x, d.x});
      words[1][word] = encode({a.y, b.y, c.y, d.y});
      words[2][word] = encode({a.z, b.z, c.z, d.z});
      words[3][word] = encode({a.w, b.w, c.w, d.w});
    }
    __syncthreads();  // The codes replace the rows.
#pragma unroll
    for (int own = 0; own < 4; ++own) {
      const auto [x, y, z, w] = words[own];
      reinterpret_cast<uint4&>(shared_.codes.at(channel + own, run_.first_key)) = {x, y, z, w};
    }
  }

  const PrepassParams& params_;
  const Run& run_;
  Shared& shared_;
  bool is_e4m3_;
};

}  // namespace braid::quant
