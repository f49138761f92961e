// A warp's Q, quantised to int8 in its registers.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/quant/block.cuh"

namespace braid::quant {

/// logit = (int8 dot product) * (the key's scale) * factor + bias. Factors are never negative.
struct RowTerms {
  float factors[cuda::kLaneRows];
  float biases[cuda::kLaneRows];
};

using QueryCodes = cuda::Operand<std::int8_t, kChannels>;

/// What the codes of a warp's queries leave out. Few steps need it, so it waits in shared memory.
class QueryResiduals {
 public:
  static constexpr int kFragments = kChannels / cuda::kFragmentDepth<std::int8_t>;

  __device__ __forceinline__ void store(const QueryCodes& residuals) {
#pragma unroll
    for (int index = 0; index < kFragments; ++index) {
      const auto [x, y, z, w] = residuals.fragments[index].registers;
      fragments_[index][ptx::fresh_lane_index()] = {x, y, z, w};
    }
  }

  __device__ ptx::Fragment operator[](int index) const {
    const auto [x, y, z, w] = fragments_[index][ptx::fresh_lane_index()];
    return {{x, y, z, w}};
  }

 private:
  uint4 fragments_[kFragments][cuda::kWarpSize];
};

struct Queries {
  static constexpr int kDepth = cuda::kFragmentDepth<std::int8_t>;

  QueryCodes codes;
  RowTerms terms;

  /// Quantises each row with its own scale, and returns the residuals. The keys were centred, so bias =
  /// logit_scale * (q . key centre), computed from the unquantised q.
  template <typename Tile>
  __device__ __forceinline__ QueryCodes take(Tile& tile, int first_row, const Calibration& calibration,
                                             float logit_scale) {
    using Pair = cuda::ElementPair<typename Tile::Element>;
    constexpr int kFours = kChannels / 16;  // A lane has four of every 16 channels.
    const int first_channel = ptx::fresh_lane_index() % cuda::kQuadLanes * 4;
    float4 fours[cuda::kLaneRows][kFours];
    float peaks[] = {kLeastPeak, kLeastPeak};
    float biases[cuda::kLaneRows] = {};
#pragma unroll
    for (int four = 0; four < kFours; ++four) {
      const int channel = first_channel + four * 16;
      const auto centres = reinterpret_cast<const float4&>(calibration.key_centres[channel]);
      const auto units = reinterpret_cast<const float4&>(calibration.key_units[channel]);
#pragma unroll
      for (int row = 0; row < cuda::kLaneRows; ++row) {
        const auto words = reinterpret_cast<const uint2&>(tile.at(first_row + cuda::warp_row(row), channel));
        const auto [x, y] = Pair{words.x}.widened();
        const auto [z, w] = Pair{words.y}.widened();
        biases[row] += x * centres.x + y * centres.y + z * centres.z + w * centres.w;  // Propagates NaN.
        const float4 own = fours[row][four] = {x * units.x, y * units.y, z * units.z, w * units.w};
        peaks[row] =
            fmaxf(peaks[row], fmaxf(fmaxf(fabsf(own.x), fabsf(own.y)), fmaxf(fabsf(own.z), fabsf(own.w))));
      }
    }
    QueryCodes residuals;
#pragma unroll
    for (int row = 0; row < cuda::kLaneRows; ++row) {
      const float scale = cuda::lane_max<cuda::kQuadLanes>(peaks[row]) * (1 / kLargestInteger);
      const float inverse = copysignf(ptx::reciprocal(scale), logit_scale);
#pragma unroll
      for (int four = 0; four < kFours; ++four) {
        const Codes own = Codes::of(fours[row][four], inverse);
        codes.set_four(row, 4 * four, own.codes);
        residuals.set_four(row, 4 * four, own.residuals);
      }
      terms.factors[row] = scale * fabsf(logit_scale);
      terms.biases[row] = cuda::lane_sum<cuda::kQuadLanes>(biases[row]) * logit_scale;
    }
    return residuals;
  }

  /// The error of a logit grows with its key, and an attention sink's decides a whole row. So for a block's
  /// largest keys, this adds the products of each side's residuals with the other's codes.
  __device__ __forceinline__ void refine(cuda::Accumulator<kBlockKeys>& logits, Block& block,
                                         const QueryResiduals& residuals) const {
    const auto* stored = block.stored->key_residuals;
#pragma unroll 1
    for (std::uint32_t groups = cuda::uniform(block.refined_groups); groups != 0;
         groups &= groups - 1, ++stored) {
      const int group = plan::lowest_bit(groups);
      const int key = cuda::warp_row(0);
      const auto column = [&](auto entry_at, int depth) {
        const int channel = depth + ptx::fresh_lane_index() % cuda::kQuadLanes * 4;
        return uint2{*reinterpret_cast<const std::uint32_t*>(entry_at(channel)),
                     *reinterpret_cast<const std::uint32_t*>(entry_at(channel + kDepth / 2))};
      };
      int4 sums{};
#pragma unroll
      for (int depth = 0; depth < kChannels; depth += kDepth) {
        ptx::mma_bytes(
            sums, residuals[depth / kDepth],
            column([&](int channel) { return &block.keys.at(group * kGroupKeys + key, channel); }, depth));
        ptx::mma_bytes(sums, codes.fragments[depth / kDepth],
                       column([&](int channel) { return &(*stored)[key][channel]; }, depth));
      }
      const auto scales = reinterpret_cast<const float2&>(
          block.key_scales[slot_of(group * kGroupKeys + cuda::Accumulator<kBlockKeys>::first_column())]);
      const auto term = [&](int sum, int row, float scale) {
        return static_cast<float>(sum) * (1.0F / (1 << Codes::kResidualBits)) * scale * terms.factors[row];
      };
      const float4 more{term(sums.x, 0, scales.x), term(sums.y, 0, scales.y), term(sums.z, 1, scales.x),
                        term(sums.w, 1, scales.y)};
#pragma unroll
      for (int index = 0; index < kBlockKeys / kGroupKeys; ++index) {
        logits.with_four(index, [&](float4& four) {
          if (index == group) four = {four.x + more.x, four.y + more.y, four.z + more.z, four.w + more.w};
        });
      }
    }
  }
};

}  // namespace braid::quant
