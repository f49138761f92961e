// Softmax over a stream of score tiles, with a reference that moves only when it has to.
//
// A weight is 2^((score - reference) * scale + constant). Any reference gives the same result, so it need not
// be the running maximum, only near enough that nothing overflows. Most steps therefore take no maximum,
// shuffle nothing and leave the output unscaled. They exponentiate straight into the next product's operand,
// and look at the sums that they need anyway. If one is too large, the scores are still there: the step moves
// the references, as online softmax does on every step, and exponentiates again. A kernel that cannot keep
// the scores looks at each lane's largest one beforehand.
#pragma once

#include <numbers>

#include "common/weights.h"
#include "cuda/accumulator.cuh"

namespace braid::cuda {

/// What to multiply a lane's rows of the output by.
struct RowFactors {
  float values[kLaneRows];
};

/// A row's denominator over some keys. An LSE would say the same, but beside a large reference it loses the
/// sum.
struct alignas(8) Tally {
  float reference;  ///< -inf if the row saw no key.
  float sum;        ///< Of the weights, if the reference weighs 1.

  struct Shares {
    float own;
    float other;

    [[nodiscard]] __device__ float mix(float own_mean, float other_mean) const {
      return fmaf(other_mean, other, own_mean * own);
    }
  };

  /// Takes in other keys. Returns how much of the whole the two parts are.
  __device__ Shares absorb(const Tally& other, const SoftmaxScale& scale) {
    const float highest = fmaxf(reference, other.reference);
    const float origin = highest > -kInfinity ? highest : 0;
    const float own = sum * ptx::exp2((reference - origin) * scale.log2);
    const float more = other.sum * ptx::exp2((other.reference - origin) * scale.log2);
    *this = {highest, own + more};
    const float normalizer = sum == 0 ? 0 : ptx::reciprocal(sum);
    return {own * normalizer, more * normalizer};
  }

  [[nodiscard]] __device__ float log_sum() const { return __log2f(sum) * std::numbers::ln2_v<float>; }
  [[nodiscard]] __device__ float lse(const SoftmaxScale& scale) const {
    return fmaf(reference, scale.natural, log_sum());
  }

  /// What is lost in rounding the LSE.
  [[nodiscard]] __device__ float remainder(const SoftmaxScale& scale) const {
    return fmaf(reference, scale.natural, -lse(scale)) + log_sum();
  }
};

struct RowTotals {
  RowFactors normalizers;  ///< 0 for a row that saw no key.
  Tally tallies[kLaneRows];
};

/// `Element` is what the weights are rounded to.
template <typename Element>
class Softmax {
 public:
  /// Of a lane's weights in one step. They are kept apart from the total, so that a faint tail is not lost.
  struct Sums {
    float values[kLaneRows];

    /// Whether this lane has a weight too large to use. After `rebase` it never has.
    [[nodiscard]] __device__ bool overflow(const SoftmaxScale& scale) const {
      return fmaxf(values[0], values[1]) > scale.sum_limit;
    }
  };

  /// Begins new rows, whose first step must `rebase`.
  __device__ void reset() {
#pragma unroll
    for (Row& row : rows_) row = {.reference = -kInfinity, .offset = 0, .sum = 0};
  }

  /// Whether the next step may do without a `rebase`. The same in all lanes.
  [[nodiscard]] __device__ bool is_settled() const { return settled_; }

  /// For a kernel that asks before it exponentiates: whether this lane has a score whose weight would be too
  /// large to use, or a row whose reference is large or absent.
  template <int kColumns>
  [[nodiscard]] __device__ bool must_rebase(const Accumulator<kColumns>& scores,
                                            const SoftmaxScale& scale) const {
    const Sums peaks{{weight_of(scores.row_max(0), 0, scale), weight_of(scores.row_max(1), 1, scale)}};
    return peaks.overflow(scale) ||
           is_large(fmaxf(fabsf(rows_[0].reference), fabsf(rows_[1].reference)), scale);
  }

  /// Turns columns [kBegin, kEnd) of the scores into weights. Column 0 starts the sums afresh.
  template <int kBegin, int kEnd, int kColumns>
  __device__ void exponentiate(const Accumulator<kColumns>& scores, const SoftmaxScale& scale,
                               Operand<Element, kColumns>& weights, Sums& sums) const {
#pragma unroll
    for (int index = kBegin / kQuadLanes; index < kEnd / kQuadLanes; index += 2) {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        const float low = weight_of(scores.at(row, index), row, scale);
        const float high = weight_of(scores.at(row, index + 1), row, scale);
        sums.values[row] = index == 0 ? low + high : sums.values[row] + low + high;
        weights.set_pair(row, index, low, high);
      }
    }
  }

  __device__ void count(const Sums& sums) {
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) rows_[row].sum += sums.values[row];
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
      const float origin = seen ? highest : 0;
      const float factor = ptx::exp2((row.reference - origin) * scale.log2);

      // A large reference is subtracted from the scores, on every step. That is exact for those that matter.
      const bool large = is_large(origin, scale);
      const bool leapt = row.reference > -kInfinity && factor < kLeap;
      unsettled |= !seen || large || leapt;
      shifts[index] = large ? origin : 0;
      factors.values[index] = factor;
      row = {.reference = highest,
             .offset = fmaf(large ? 0 : -origin, scale.log2, scale.reference_exponent),
             .sum = row.sum * factor};
    }
    settled_ = !any_lane(unsettled);
    if (any_lane(shifts[0] != 0 || shifts[1] != 0)) scores.subtract_from_rows(shifts);
    return factors;
  }

  [[nodiscard]] __device__ RowTotals finish(const SoftmaxScale& scale) const {
    RowTotals totals;
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const float sum = lane_sum<kQuadLanes>(static_cast<float>(rows_[row].sum));
      totals.normalizers.values[row] = sum == 0 ? 0 : ptx::reciprocal(sum);
      totals.tallies[row] = {rows_[row].reference, sum * ptx::exp2(-scale.reference_exponent)};
    }
    return totals;
  }

 private:
  /// A row whose weights have just shrunk by this much is likely to leap again, so a quick try would be
  /// wasted.
  static constexpr float kLeap = 0x1p-8F;

  /// Beyond this size, the rounding of `offset` would show in the weights.
  static constexpr float kLargestOffset = 256;

  /// In fp32, the rounding of thousands of steps' sums would show.
  using Total = std::conditional_t<std::is_same_v<Element, float>, double, float>;

  struct Row {
    float reference;  ///< A score that the row has seen, or -inf.
    float offset;     ///< The exponent of a weight is score * scale + offset.
    Total sum;        ///< Of this lane's weights only, until the end.
  };

  [[nodiscard]] __device__ static bool is_large(float reference, const SoftmaxScale& scale) {
    return fabsf(reference * scale.log2) > kLargestOffset;
  }

  [[nodiscard]] __device__ float weight_of(float score, int row, const SoftmaxScale& scale) const {
    return ptx::exp2(fmaf(score, scale.log2, rows_[row].offset));
  }

  Row rows_[kLaneRows];
  bool settled_ = false;
};

}  // namespace braid::cuda
