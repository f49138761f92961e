// Softmax over a stream of score tiles, with a reference that moves only when it has to.
//
// A weight is 2^((score - reference) * scale + constant). Any reference gives the same result, so it need not
// be the running maximum, only near enough that nothing overflows. Most steps therefore just check that no
// score has passed a limit, which takes half an instruction a score and no shuffle, and leave the output
// unscaled. A step that fails the check does what online softmax does on every step.
#pragma once

#include <climits>
#include <numbers>

#include "common/weights.h"
#include "cuda/accumulator.cuh"

namespace braid::cuda {

/// What to multiply a lane's rows of the output by.
struct RowFactors {
  float values[kLaneRows];
};

class Softmax {
 public:
  /// Begins new rows, whose first step must `rebase`.
  __device__ void reset() {
#pragma unroll
    for (Row& row : rows_) row = {.reference = -kInfinity, .limit = kNoLimit, .offset = 0, .sum = 0};
  }

  /// Whether these scores need a `rebase` before they are exponentiated. The same in all lanes.
  template <int kColumns>
  [[nodiscard]] __device__ bool needs_rebase(const Accumulator<kColumns>& scores) const {
    // Against a positive limit, floats compare as their bits do, and integers have a three-way maximum.
    bool passed = false;
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const auto bits = [&](int index) { return __float_as_int(scores.at(row, index)); };
      int highest = max(bits(0), bits(1));
#pragma unroll
      for (int index = 2; index < Accumulator<kColumns>::kPerRow; index += 2) {
        highest = __vimax3_s32(highest, bits(index), bits(index + 1));
      }
      passed |= highest >= rows_[row].limit;
    }
    return __any_sync(kAllLanes, passed);
  }

  /// Makes each row's largest score so far its reference. Returns what its earlier weights shrink by.
  template <int kColumns>
  __device__ RowFactors rebase(Accumulator<kColumns>& scores, const SoftmaxScale& scale) {
    RowFactors factors;
    float shifts[kLaneRows];
#pragma unroll
    for (int index = 0; index < kLaneRows; ++index) {
      Row& row = rows_[index];
      const float highest = fmaxf(row.reference, lane_max<kQuadLanes>(scores.row_max(index)));
      const float origin = highest > -kInfinity ? highest : 0;
      const float factor = ptx::exp2((row.reference - origin) * scale.log2);
      const float limit = highest + scale.headroom;

      // A large reference is subtracted from the scores, on every step. That is exact for those that matter.
      const bool large = fabsf(origin * scale.log2) > kLargestOffset;
      shifts[index] = large ? origin : 0;
      factors.values[index] = factor;
      row = {.reference = highest,
             .limit = limit > 0 && !large ? __float_as_int(limit) : kNoLimit,
             .offset = fmaf(large ? 0 : -origin, scale.log2, scale.reference_exponent),
             .sum = row.sum * factor};
    }
    if (__any_sync(kAllLanes, shifts[0] != 0 || shifts[1] != 0)) scores.subtract_from_rows(shifts);
    return factors;
  }

  /// Turns scores into weights. A step is summed on its own first, so that a long faint tail is not lost.
  template <int kColumns>
  __device__ void exponentiate(Accumulator<kColumns>& scores, const SoftmaxScale& scale) {
    float sums[kLaneRows];
#pragma unroll
    for (int index = 0; index < Accumulator<kColumns>::kPerRow; ++index) {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        float& score = scores.at(row, index);
        score = ptx::exp2(fmaf(score, scale.log2, rows_[row].offset));
        sums[row] = index == 0 ? score : sums[row] + score;
      }
    }
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) rows_[row].sum += sums[row];
  }

  struct Totals {
    RowFactors normalizers;  ///< 0 for a row that saw no key.
    float lse[kLaneRows];
  };

  [[nodiscard]] __device__ Totals finish(const SoftmaxScale& scale) const {
    Totals totals;
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const float sum = lane_sum<kQuadLanes>(rows_[row].sum);
      totals.normalizers.values[row] = sum == 0 ? 0 : ptx::reciprocal(sum);
      const float log2_sum = __log2f(sum * ptx::exp2(-scale.reference_exponent));
      totals.lse[row] = fmaf(rows_[row].reference, scale.natural, log2_sum * std::numbers::ln2_v<float>);
    }
    return totals;
  }

 private:
  /// Every score passes this limit, so the row is rebased on every step.
  static constexpr int kNoLimit = INT_MIN;

  /// Beyond this size, the rounding of `offset` would show in the weights.
  static constexpr float kLargestOffset = 256;

  struct Row {
    float reference;  ///< A score that the row has seen, or -inf.
    int limit;        ///< The bits of a positive score, or kNoLimit.
    float offset;     ///< The exponent of a weight is score * scale + offset.
    float sum;        ///< Of this lane's weights only, until the end.
  };

  Row rows_[kLaneRows];
};

}  // namespace braid::cuda
