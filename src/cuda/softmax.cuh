// Softmax over a stream of score tiles, with a reference that moves only when it has to.
//
// A weight is 2^((score - reference) * scale + constant). Any reference gives the same result, so it need not
// be the running maximum, only near enough that nothing overflows. A step therefore takes no maximum,
// shuffles nothing and leaves the output unscaled. It exponentiates straight into the next product's operand,
// and looks at the sums that it needs anyway. If one is too large, the scores are still there: it moves the
// references, as online softmax does on every step, and exponentiates again.
#pragma once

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
    for (Row& row : rows_) row = {.reference = -kInfinity, .offset = 0, .sum = 0};
  }

  /// Whether the next step must `rebase` before it exponentiates. The same in all lanes.
  [[nodiscard]] __device__ bool is_wary() const { return wary_; }

  /// Turns scores into weights. Returns false, in all lanes, if one is too large; nothing has been counted
  /// then. After `rebase` it always succeeds.
  template <typename Element, int kColumns>
  __device__ bool exponentiate(const Accumulator<kColumns>& scores, const SoftmaxScale& scale,
                               Operand<kColumns>& weights) {
    float sums[kLaneRows];
#pragma unroll
    for (int index = 0; index < Accumulator<kColumns>::kPerRow; index += 2) {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        const float low = ptx::exp2(fmaf(scores.at(row, index), scale.log2, rows_[row].offset));
        const float high = ptx::exp2(fmaf(scores.at(row, index + 1), scale.log2, rows_[row].offset));
        sums[row] = (index == 0 ? low : sums[row] + low) + high;
        weights.pair_at(row, index) = pack<Element>(low, high);
      }
    }
#if X_CHECK
    if (__any_sync(kAllLanes, fmaxf(sums[0], sums[1]) > scale.sum_limit)) return false;
#endif
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) rows_[row].sum += sums[row];
    return true;
  }

  /// Makes each row's largest score so far its reference. Returns what its earlier weights shrink by.
  template <int kColumns>
  __device__ RowFactors rebase(Accumulator<kColumns>& scores, const SoftmaxScale& scale) {
    RowFactors factors;
    float shifts[kLaneRows];
    bool unsettled = false;
#pragma unroll
    for (int index = 0; index < kLaneRows; ++index) {
      Row& row = rows_[index];
      const float highest = fmaxf(row.reference, lane_max<kQuadLanes>(scores.row_max(index)));
      const bool seen = highest > -kInfinity;
      const float factor = seen ? ptx::exp2((row.reference - highest) * scale.log2) : 0;

      // A large reference is subtracted from the scores, which is exact for those that matter, and so has to
      // be on every step. A row that has just leapt is likely to leap again.
      const bool large = seen && fabsf(highest * scale.log2) > kLargestOffset;
      const bool leapt = row.reference > -kInfinity && factor < 1.0F / (1 << kHeadroom);
      unsettled |= !seen || large || leapt;
      shifts[index] = large ? highest : 0;
      factors.values[index] = factor;
      row = {.reference = highest,
             .offset = fmaf(seen && !large ? -highest : 0, scale.log2, scale.reference_exponent),
             .sum = row.sum * factor};
    }
    wary_ = __any_sync(kAllLanes, unsettled);
    if (__any_sync(kAllLanes, shifts[0] != 0 || shifts[1] != 0)) scores.subtract_from_rows(shifts);
    return factors;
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
  /// Beyond this size, the rounding of `offset` would show in the weights.
  static constexpr float kLargestOffset = 256;

  struct Row {
    float reference;  ///< A score that the row has seen, or -inf.
    float offset;     ///< The exponent of a weight is score * scale + offset.
    float sum;        ///< Of this lane's weights only, until the end.
  };

  Row rows_[kLaneRows];
  bool wary_ = false;
};

}  // namespace braid::cuda
