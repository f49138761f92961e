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

/// A step's scores, and the largest in this lane's share of each row.
struct Scores {
  cuda::StepScores all;
  float peaks[cuda::kLaneRows];

  /// Takes in the products with half the block's keys. The first half starts the peaks afresh.
  template <int kHalf>
  __device__ __forceinline__ void scale(const int (&products)[32], const Block& block) {
    const int quad_lane = cuda::lane_index() % cuda::kQuadLanes;
    constexpr int kCount = cuda::StepScores::kPerRow / 2;
#pragma unroll
    for (int first = 0; first < kCount; first += 4) {
      const int index = kHalf * kCount + first;
      const auto [x, y, z, w] = reinterpret_cast<const float4*>(block.key_scales)[index + quad_lane];
      const float scales[] = {x, y, z, w};
#pragma unroll
      for (int place = 0; place < 4 * cuda::kLaneRows; ++place) {
        const int row = place % 2;
        const int product = products[cuda::StepScores::position(row, first + place / 2)];
        all.at(row, index + place / 2) = static_cast<float>(product) * scales[place / 2];
      }
    }
    find_peaks<kHalf * kCount, (kHalf + 1) * kCount>();
  }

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
};

struct Weights {
  cuda::Operand<std::uint8_t, kBlockKeys> codes;
  float sizes[cuda::kLaneRows];  ///< What a row's weights are to be multiplied by.
};

class Softmax {
 public:
  /// References are logits already.
  static constexpr SoftmaxScale kScale{.natural = 1, .log2 = std::numbers::log2e_v<float>};

  __device__ void reset() {
#pragma unroll
    for (Row& row : rows_) row = {.reference = -FLT_MAX};
  }

  /// `terms` must have factors above 0. If a reference has to move, `output` shrinks.
  __device__ __forceinline__ Weights weigh(Scores& scores, const RowTerms& terms, Output& output) {
    float levels[cuda::kLaneRows];  // The largest logits.
    float origins[cuda::kLaneRows];
    float slopes[cuda::kLaneRows];
    bool is_rare = false;
#pragma unroll
    for (int row = 0; row < cuda::kLaneRows; ++row) {
      const float peak = quad_peak(scores.peaks[row]);
      levels[row] = fmaf(peak, terms.factors[row], terms.biases[row]);
      origins[row] = peak > -cuda::kInfinity ? peak : 0;
      slopes[row] = terms.factors[row] * kCodesPerNat;
      is_rare |= levels[row] > rows_[row].reference + kHeadroom ||
                 fabsf(origins[row] * slopes[row]) > kLargestOffset;
    }
    if (cuda::any_lane(is_rare)) {
      rebase(levels, output);
      scores.all.subtract_from_rows(origins);
      origins[0] = origins[1] = 0;
    }

    Weights weights;
#pragma unroll
    for (int row = 0; row < cuda::kLaneRows; ++row) {
      weights.sizes[row] = exp(levels[row] - rows_[row].reference);
      const float offset = fmaf(-origins[row], slopes[row], kTopCode);
      const auto code = [&](int index) { return fmaf(scores.all.at(row, index), slopes[row], offset); };
#pragma unroll
      for (int index = 0; index < cuda::StepScores::kPerRow; index += 4) {
        weights.codes.set_four(row, index,
                               ptx::pack_integers<std::uint8_t>(
                                   {code(index), code(index + 1), code(index + 2), code(index + 3)}));
      }
    }
    return weights;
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
  static constexpr float kCodesPerNat = 8 * std::numbers::log2e_v<float>;

  /// That of 448. The line errs as much there as it does on average, so the LSE needs no correction.
  static constexpr float kTopCode = 126;

  /// How far a logit may pass its row's reference.
  static constexpr float kHeadroom = 11;

  /// Beyond this size, the rounding of an offset would show in the codes.
  static constexpr float kLargestOffset = 0x1p16F;

  struct Row {
    float reference;
    float sum;  ///< Of all the row's weights, in every lane.
  };

  __device__ static float exp(float x) { return ptx::exp2(x * std::numbers::log2e_v<float>); }

  __device__ static float quad_peak(float peak) {
#pragma unroll
    for (int distance = 1; distance < cuda::kQuadLanes; distance *= 2)
      peak = ptx::max_or_nan(peak, __shfl_xor_sync(cuda::kAllLanes, peak, distance));
    return peak;
  }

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
