// Online softmax over steps whose P is scaled to that step's own row maximum.
//
// Each step's P V is added to O in fp32, times exp(step maximum - reference). A key block with small weights
// therefore keeps its precision, and the tensor cores' sums span only one step.
#pragma once

#include <cfloat>
#include <numbers>

#include "cuda/attention/softmax.cuh"
#include "cuda/quant/block.cuh"

namespace braid::quant {

using Output = cuda::Accumulator<kChannels>;

/// A step's largest weight is kTopWeight.
template <int kTopWeight>
class Softmax {
 public:
  /// References are logits, so they need no further scale.
  static constexpr cuda::SoftmaxScale kScale = cuda::SoftmaxScale::of(1);

  __device__ void reset() {
#pragma unroll
    for (Row& row : rows_) row = {.reference = -FLT_MAX};
  }

  /// Returns exp(maximum - reference) for each row of a step. If a reference must rise, rescales `output`.
  __device__ __forceinline__ cuda::RowFactors step_factors(const float (&maxima)[cuda::kLaneRows],
                                                           Output& output) {
    if (cuda::any_lane(must_rebase(maxima))) rebase(maxima, output);
    return factors_of(maxima);
  }

  [[nodiscard]] __device__ bool must_rebase(const float (&maxima)[cuda::kLaneRows]) const {
    return maxima[0] > rows_[0].reference + kHeadroom || maxima[1] > rows_[1].reference + kHeadroom;
  }

  /// `step_factors`, where no row `must_rebase`.
  [[nodiscard]] __device__ cuda::RowFactors factors_of(const float (&maxima)[cuda::kLaneRows]) const {
    return {exp(maxima[0] - rows_[0].reference), exp(maxima[1] - rows_[1].reference)};
  }

  struct Sums {
    float values[cuda::kLaneRows];
  };

  /// For values with a scale in each row, whose logs the logits include. Turns the logits into weights, and
  /// returns this lane's part of their row sums without those scales.
  __device__ __forceinline__ static Sums exponentiate(cuda::Accumulator<kBlockKeys>& logits,
                                                      const float (&peaks)[cuda::kLaneRows],
                                                      const float (&inverses)[kBlockKeys]) {
    float slopes[cuda::kLaneRows];
    float offsets[cuda::kLaneRows];
#pragma unroll
    for (int row = 0; row < cuda::kLaneRows; ++row) {
      slopes[row] = fminf(std::numbers::log2e_v<float>,
                          kLargestRise * ptx::reciprocal(fminf(fabsf(peaks[row]), 1 / FLT_MIN)));
      offsets[row] = fmaf(-fmaxf(peaks[row], -FLT_MAX), slopes[row], log2f(kTopWeight));
    }
    Sums sums{};
    for_each_score(logits, inverses, [&](float& logit, int row, int /*index*/, float inverse) {
      logit = ptx::exp2(fmaf(logit, slopes[row], offsets[row]));
      sums.values[row] = fmaf(logit, inverse, sums.values[row]);
    });
    return sums;
  }

  __device__ void add_sums(const Sums& sums, const cuda::RowFactors& factors) {
#pragma unroll
    for (int row = 0; row < cuda::kLaneRows; ++row)
      rows_[row].sum = fmaf(sums.values[row], factors.values[row], rows_[row].sum);
  }

  /// For a kernel that has added each lane's own part of the sums.
  __device__ void reduce_sums() {
    for (Row& row : rows_) row.sum = cuda::lane_sum<cuda::kQuadLanes>(row.sum);
  }

  /// 0 for a row that saw no key.
  [[nodiscard]] __device__ float normalizer(int row) const {
    return rows_[row].sum == 0 ? 0 : ptx::reciprocal(rows_[row].sum);
  }

  [[nodiscard]] __device__ cuda::RowStats stats(int row) const {
    const auto [reference, sum] = rows_[row];
    return {sum == 0 ? -cuda::kInfinity : reference, sum * (1.0F / kTopWeight)};
  }

 private:
  /// How far a logit may exceed its row's reference before that is raised.
  static constexpr float kHeadroom = 11;

  /// Caps slope * peak, so that the rounding error of the offset stays small. The cap flattens the slope only
  /// for logits so large that their quantisation error already dominates.
  static constexpr float kLargestRise = 0x1p16F;

  struct Row {
    float reference;
    float sum;
  };

  __device__ static float exp(float x) { return ptx::exp2(x * std::numbers::log2e_v<float>); }

  __device__ __forceinline__ void rebase(const float (&maxima)[cuda::kLaneRows], Output& output) {
    float rescale[cuda::kLaneRows];
#pragma unroll
    for (int index = 0; index < cuda::kLaneRows; ++index) {
      Row& row = rows_[index];
      const float highest = fmaxf(row.reference, maxima[index]);
      rescale[index] = exp(row.reference - highest);
      row = {.reference = highest, .sum = row.sum * rescale[index]};
    }
    output.scale_rows(rescale);
  }

  Row rows_[cuda::kLaneRows];
};

/// Undoes V's calibration: O = 2 * (centre + unit * O). The clamp keeps rounding errors from overflowing.
__device__ __forceinline__ void restore_values(Output& means,
                                               const cuda::RowStats (&row_stats)[cuda::kLaneRows],
                                               const Calibration& head) {
  const int first = Output::first_column();
  means.for_each([&](float& mean, int row, int index) {
    const int channel = first + Output::column_offset(index);
    const float half = fmaf(mean, head.value_units[channel], head.value_centres[channel]);
    mean = row_stats[row].sum == 0 ? 0 : ptx::max_or_nan(ptx::min_or_nan(2 * half, FLT_MAX), -FLT_MAX);
  });
}

}  // namespace braid::quant
