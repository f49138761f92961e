// Softmax with weights of 8 bits, and no exponential for each of them.
//
// The bits of a float are nearly its logarithm: in E4M3, eight codes double a number. So a logit is scaled
// and rounded to an integer, and that is read as its weight. The straight line between two powers errs less
// than rounding to three bits does anyway, and the denominator sums the very same weights.
//
// In every step, a row's largest weight gets the top code. The step's product is then added to the output in
// fp32, times that weight's true size. A faint block therefore keeps all its bits, however strong another is,
// and the tensor cores' short sums never run beyond one step.
#pragma once

#include <cfloat>
#include <numbers>

#include "cuda/mask.cuh"
#include "cuda/sm90/eight_bit/queries.cuh"
#include "cuda/softmax.cuh"

namespace braid::sm90::eight_bit {

using Output = cuda::Accumulator<kChannels>;

using Products = int[32];  ///< With half of a block's keys.
using Weights = cuda::Operand<std::uint8_t, kBlockKeys>;

/// A step's scores, and the largest in this lane's share of each row.
struct Scores {
  static constexpr int kPerHalf = cuda::StepScores::kPerRow / 2;

  cuda::StepScores all;
  float peaks[cuda::kLaneRows];

  /// The first half starts the peaks afresh.
  template <int kHalf>
  __device__ __forceinline__ void take(const Products& products, const Block& block) {
    const int quad_lane = cuda::lane_index() % cuda::kQuadLanes;
#if XLANE
    if (kHalf == 0) lane_scale = block.key_scales[quad_lane];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      int p = kHalf == 0 ? INT_MIN : __float_as_int(peaks[row]);
#pragma unroll
      for (int i = 0; i < 16; i += 2) {
        const int a = products[cuda::StepScores::position(row, i)], b = products[cuda::StepScores::position(row, i + 1)];
        p = __vimax3_s32(p, a, b);
        all.at(row, kHalf * 16 + i) = (float)a;
        all.at(row, kHalf * 16 + i + 1) = (float)b;
      }
      peaks[row] = kHalf == 0 ? __int_as_float(p) : (float)p * lane_scale;
    }
    return;
#endif
#pragma unroll
    for (int first = 0; first < kPerHalf; first += 4) {
      const int index = kHalf * kPerHalf + first;
      const auto [x, y, z, w] = reinterpret_cast<const float4*>(block.key_scales)[index + quad_lane];
      const float scales[] = {x, y, z, w};
#pragma unroll
      for (int place = 0; place < 4 * cuda::kLaneRows; ++place) {
        const int row = place % 2;
        const int product = products[cuda::StepScores::position(row, first + place / 2)];
        all.at(row, index + place / 2) = static_cast<float>(product) * scales[place / 2];
      }
    }
#if XMAX3
#pragma unroll
    for (int index = kHalf * 16; index < kHalf * 16 + 16; index += 2) {
#pragma unroll
      for (int row = 0; row < 2; ++row)
        peaks[row] = __int_as_float(__vimax3_s32(index == 0 ? 0 : __float_as_int(peaks[row]), __float_as_int(all.at(row, index)), __float_as_int(all.at(row, index + 1))));
    }
    return;
#endif
    find_peaks<kHalf * kPerHalf, (kHalf + 1) * kPerHalf>();
  }
#if XLANE
  float lane_scale;
#endif

  template <int kBegin = 0, int kEnd = cuda::StepScores::kPerRow>
  __device__ __forceinline__ void find_peaks() {
#pragma unroll
    for (int index = kBegin; index < kEnd; index += 2) {
#pragma unroll
      for (int row = 0; row < cuda::kLaneRows; ++row) {
        const float peak = ptx::max_or_nan(all.at(row, index), all.at(row, index + 1));
        peaks[row] = index == 0 ? peak : ptx::max_or_nan(peaks[row], peak);
      }
    }
  }

  /// Makes them the peaks of the whole rows.
  __device__ __forceinline__ void share_peaks() {
#pragma unroll
    for (float& peak : peaks) {
#pragma unroll
      for (int distance = 1; distance < cuda::kQuadLanes; distance *= 2)
        peak = ptx::max_or_nan(peak, __shfl_xor_sync(cuda::kAllLanes, peak, distance));
    }
  }
};

/// The line from a step's scores to their codes. In a row that sees no key it gives NaN, whose code is 0.
class Encoder {
 public:
  __device__ Encoder(const Scores& scores, const RowTerms& terms) {
#pragma unroll
    for (int row = 0; row < cuda::kLaneRows; ++row) {
      const float steepest = kLargestOffset * ptx::reciprocal(fabsf(scores.peaks[row]));
      slopes_[row] = fminf(terms.factors[row] * kCodesPerNat, steepest);
      offsets_[row] = fmaf(-scores.peaks[row], slopes_[row], kTopCode);
#if XLANE
      slopes_[row] *= scores.lane_scale;
#endif
    }
  }

  template <int kHalf>
  __device__ __forceinline__ void encode(const Scores& scores, Weights& weights) const {
#pragma unroll
    for (int index = kHalf * Scores::kPerHalf; index < (kHalf + 1) * Scores::kPerHalf; index += 4) {
#pragma unroll
      for (int row = 0; row < cuda::kLaneRows; ++row) {
        const auto code = [&](int on) {
          return fmaf(scores.all.at(row, index + on), slopes_[row], offsets_[row]);
        };
        weights.set_four(row, index, ptx::pack_integers<std::uint8_t>({code(0), code(1), code(2), code(3)}));
      }
    }
  }

 private:
  static constexpr float kCodesPerNat = 8 * std::numbers::log2e_v<float>;

  /// That of 448. The line errs as much there as it does on average, so the LSE needs no correction.
  static constexpr float kTopCode = 126;

  /// The rounding of a larger one could reach the code of NaN. It takes logits above 180,000, of which 8 bits
  /// leave nothing that a flatter line could spoil.
  static constexpr float kLargestOffset = 0x1p21F;

  float slopes_[cuda::kLaneRows];
  float offsets_[cuda::kLaneRows];
};

class Softmax {
 public:
  /// References are logits already.
  static constexpr SoftmaxScale kScale{.natural = 1, .log2 = std::numbers::log2e_v<float>};

  __device__ void reset() {
#pragma unroll
    for (Row& row : rows_) row = {.reference = -FLT_MAX};
  }

  /// From a step's largest logits, what its weights are to be multiplied by. If a reference has to move,
  /// `output` shrinks.
  __device__ __forceinline__ cuda::RowFactors admit(const float (&levels)[cuda::kLaneRows], Output& output) {
    if (cuda::any_lane(levels[0] > rows_[0].reference + kHeadroom ||
                       levels[1] > rows_[1].reference + kHeadroom))
      rebase(levels, output);
    return {exp(levels[0] - rows_[0].reference), exp(levels[1] - rows_[1].reference)};
  }

  /// Takes the sums of a step's weights, times their sizes.
  __device__ void count(const float (&sums)[cuda::kLaneRows]) {
#pragma unroll
    for (int row = 0; row < cuda::kLaneRows; ++row) rows_[row].sum += sums[row];
  }

  /// 0 for a row that saw no key.
  [[nodiscard]] __device__ float normalizer(int row) const {
    return rows_[row].sum == 0 ? 0 : ptx::reciprocal(rows_[row].sum);
  }

  [[nodiscard]] __device__ cuda::Tally tally(int row) const {
    const auto [reference, sum] = rows_[row];
    return {sum == 0 ? -cuda::kInfinity : reference, sum * (1 / kLargestE4m3)};
  }

 private:
  /// How far a logit may pass its row's reference.
  static constexpr float kHeadroom = 11;

  struct Row {
    float reference;
    float sum;  ///< Of all the row's weights, in every lane.
  };

  __device__ static float exp(float x) { return ptx::exp2(x * std::numbers::log2e_v<float>); }

  __device__ __forceinline__ void rebase(const float (&levels)[cuda::kLaneRows], Output& output) {
    float shrinkage[cuda::kLaneRows];
#pragma unroll
    for (int index = 0; index < cuda::kLaneRows; ++index) {
      Row& row = rows_[index];
      const float highest = fmaxf(row.reference, levels[index]);
      shrinkage[index] = exp(row.reference - highest);
      row = {.reference = highest, .sum = row.sum * shrinkage[index]};
    }
    output.scale_rows(shrinkage);
  }

  Row rows_[cuda::kLaneRows];
};

}  // namespace braid::sm90::eight_bit
