// Online softmax with lazy rescaling.
//
// A weight is P = w0 * 2^((score - reference) * scale.log2). Any reference gives the same result, so it need
// not be the running maximum, only close enough to keep P in range. Most steps therefore skip the row
// maximum, its shuffles and the rescaling of O. They exponentiate straight into the A operand of P V and
// check the row sums, which they need anyway. If a sum is out of range, the step moves the references, as
// online softmax does on every step, and exponentiates the same scores again. A kernel that has no registers
// to keep the scores checks each lane's largest score first.
//
// The range depends on the type that P is rounded to:
// - bf16 and fp32: a row's weights sum to less than 1, so P V cannot overflow for finite V. w0 is 2^-20, so
//   w0 times a normal value never underflows to 0.
// - fp16: each weight is at most 2^15, and w0 is 2^4. After an attention sink, all of a step's weights can be
//   subnormal and still dominate the output, so here the reference can also move down.
#pragma once

#include <numbers>

#include "cuda/attention/softmax_scale.h"
#include "cuda/tile/accumulator.cuh"

namespace braid::cuda {

/// One scale factor for each of a lane's rows of O.
struct RowFactors {
  float values[kLaneRows];
};

/// A row's softmax denominator over some keys, like FlashAttention's (m, l). A single fp32 LSE would round
/// the sum away when the reference is large.
struct alignas(8) RowStats {
  float reference;  ///< -inf if the row saw no key.
  float sum;        ///< The sum of exp((score - reference) * scale).

  struct Shares {
    float own;
    float other;

    [[nodiscard]] __device__ float mix(float own_mean, float other_mean) const {
      return fmaf(other_mean, other, own_mean * own);
    }
  };

  /// Merges in the statistics of other keys. Returns each side's fraction of the new denominator.
  __device__ Shares merge(const RowStats& other, const SoftmaxScale& scale) {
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

  /// The rounding error of `lse`: the exact LSE is lse + remainder.
  [[nodiscard]] __device__ float remainder(const SoftmaxScale& scale) const {
    return fmaf(reference, scale.natural, -lse(scale)) + log_sum();
  }
};

struct RowTotals {
  RowFactors normalizers;  ///< 0 for a row that saw no key.
  RowStats row_stats[kLaneRows];
};

/// `Element` is the type that P is rounded to. At most `chunk_rows` keys may come between two resets.
template <typename Element>
class Softmax {
 public:
  /// A lane's row sums for one step. Adding tiny weights to the total one by one would round them away.
  struct Sums {
    float values[kLaneRows];
  };

  /// Begins new rows, whose first step must `rebase`.
  __device__ void reset() {
#pragma unroll
    for (Row& row : rows_) row = {.reference = -kInfinity, .offset = 0, .sum = 0};
    settled_ = false;
  }

  /// Whether one of this lane's rows has a large reference or none, and so needs a `rebase` on every step.
  [[nodiscard]] __device__ bool lacks_reference(const SoftmaxScale& scale) const {
    return is_large(fmaxf(fabsf(rows_[0].reference), fabsf(rows_[1].reference)), scale);
  }

  /// Whether the next step may try to skip `rebase`. Warp-uniform.
  [[nodiscard]] __device__ bool is_settled() const { return settled_; }

  /// A quick test in this lane alone. If it is false in all lanes, so is `is_out_of_range`.
  [[nodiscard]] __device__ bool may_be_out_of_range(const Sums& sums) const {
    // Less 1, the bits of 0 are the largest unsigned number. So a step that hides a row does not count.
    const auto rank = [](float sum) { return __float_as_uint(sum) - 1; };
    const bool is_tiny = kIsHalf && min(rank(sums.values[0]), rank(sums.values[1])) < rank(kTinySum);
    return overflows(sums) || is_tiny;
  }

  /// Whether weights with these sums need a `rebase`. The whole warp calls this, and gets the same answer.
  [[nodiscard]] __device__ bool is_out_of_range(const Sums& sums) const {
    if (!any_lane(may_be_out_of_range(sums))) return false;
    bool found = overflows(sums);
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row)
      found |= underflows(row, lane_max<kQuadLanes>(sums.values[row]));
    return !kIsHalf || any_lane(found);
  }

  /// An upper bound of the row sums, for a kernel that checks the range before it exponentiates.
  template <int kColumns>
  [[nodiscard]] __device__ Sums bound_sums(const Accumulator<kColumns>& scores,
                                           const SoftmaxScale& scale) const {
    constexpr float kCount = kIsHalf ? 1 : Accumulator<kColumns>::kPerRow;  // fp16 limits single weights.
    return {
        {kCount * weight_of(scores.row_max(0), 0, scale), kCount * weight_of(scores.row_max(1), 1, scale)}};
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

  __device__ void add_sums(const Sums& sums) {
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) rows_[row].sum += sums.values[row];
  }

  /// Moves the references so that these scores give weights in range, and returns the factors that rescale O.
  /// If a row `sees_a_key(row)` but has only scores of -inf, they overflowed, and the row becomes NaN.
  template <int kColumns, typename SeesAKey>
  __device__ RowFactors rebase(Accumulator<kColumns>& scores, const SoftmaxScale& scale,
                               SeesAKey sees_a_key) {
    RowFactors factors;
    float shifts[kLaneRows];
    bool unsettled = false;
#pragma unroll
    for (int index = 0; index < kLaneRows; ++index) {
      Row& row = rows_[index];
      const float reference = next_reference(index, scores.row_max(index), scale);
      const bool seen = reference > -kInfinity;
      const float origin = seen ? reference : 0;
      const float factor = ptx::exp2((row.reference - origin) * scale.log2);

      // A large reference is subtracted from the scores on every step, which is exact for scores near it.
      const bool large = is_large(origin, scale);
      const bool jumped = row.reference > -kInfinity && (factor < kJumpFactor || (kIsHalf && factor > 1));
      unsettled |= !seen || large || jumped;
      shifts[index] = large ? origin : 0;
      factors.values[index] = factor;
      row = {.reference = reference,
             .offset = fmaf(large ? 0 : -origin, scale.log2, kReferenceExponent + ptx::log2(dither(index))),
             .sum = row.sum * factor};
    }
    settled_ = !any_lane(unsettled);
    if (settled_) return factors;
    if (any_lane(shifts[0] != 0 || shifts[1] != 0)) scores.subtract_from_rows(shifts);
#pragma unroll
    for (int index = 0; index < kLaneRows; ++index) {
      if (rows_[index].reference == -kInfinity && sees_a_key(index)) rows_[index].sum = kNan;
    }
    return factors;
  }

  [[nodiscard]] __device__ RowTotals finish() const {
    RowTotals totals;
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const float sum = lane_sum<kQuadLanes>(static_cast<float>(rows_[row].sum));
      totals.normalizers.values[row] = sum == 0 ? 0 : ptx::reciprocal(sum);
      totals.row_stats[row] = {rows_[row].reference, sum * ptx::reciprocal(dither(row) * kReferenceWeight)};
    }
    return totals;
  }

 private:
  static constexpr bool kIsHalf = std::is_same_v<Element, __half>;
  static constexpr float kReferenceExponent = kIsHalf ? 4 : -20;
  static constexpr float kReferenceWeight = kIsHalf ? 0x1p4F : 0x1p-20F;

  /// Limits a lane's row sum: over one step in fp16, and over all steps otherwise.
  static constexpr float kSumLimit = kIsHalf ? 0x1p15F : 0x1p-3F;

  /// 32 equal weights with a smaller sum are subnormal in fp16.
  static constexpr float kTinySum = 0x1p-9F;

  /// Keys below this fraction of a row's sum cannot change an fp16 output, even a whole chunk of them.
  static constexpr float kNegligible = 0x1p-56F;

  /// A row just rescaled by a factor below this will likely jump again, so its next step rebases first.
  static constexpr float kJumpFactor = 0x1p-8F;

  /// Above this magnitude, the rounding error of `offset` would be visible in P.
  static constexpr float kLargestOffset = 256;

  /// fp32 attention sums in double, since the rounding errors of thousands of steps would be visible.
  using Total = std::conditional_t<std::is_same_v<Element, float>, double, float>;

  struct Row {
    float reference;  ///< A score, or -inf if the row has seen none.
    float offset;     ///< P = 2^(score * scale.log2 + offset).
    Total sum;        ///< This lane's partial row sum. `finish` reduces it over the quad.
  };

  /// A per-row factor of w0. The row sum uses P before rounding and P V uses it after, so a key that
  /// dominates a row leaves its rounding error in the output. With one w0, a key that dominates all rows
  /// would bias them all alike. So w0 is scaled by 1 - j / 256, which is exact in 16 bits, with j = 77 * row
  /// mod 128. The multiplier 77 minimises the worst error over 4, 8 and 16 rows.
  [[nodiscard]] __device__ static float dither(int row) {
    if constexpr (std::is_same_v<Element, float>) return 1;
    return __uint_as_float(__float_as_uint(1) - (77U * warp_row(row) % 128 << 16));
  }

  [[nodiscard]] __device__ bool overflows(const Sums& sums) const {
    const auto load = [&](int row) {
      return kIsHalf ? sums.values[row] : static_cast<float>(rows_[row].sum) + sums.values[row];
    };
    return fmaxf(load(0), load(1)) > kSumLimit;
  }

  /// Whether a step whose largest weight is `weight` would lose bits in fp16 and yet affect the output.
  [[nodiscard]] __device__ bool underflows(int row, float weight) const {
    if constexpr (!kIsHalf) return false;
    const float total = lane_max<kQuadLanes>(static_cast<float>(rows_[row].sum));
    return weight < kTinySum && weight > total * kNegligible;
  }

  /// `peak` is this lane's largest score of the step.
  [[nodiscard]] __device__ float next_reference(int row, float peak, const SoftmaxScale& scale) const {
    const float reference = rows_[row].reference;
    const float highest = lane_max<kQuadLanes>(peak);
    if constexpr (!kIsHalf) return fmaxf(reference, highest);

    // If one key is far above the rest, the reference stays below it so that the rest keep their precision.
    const float lowest = -lane_max<kQuadLanes>(-peak);
    const float fitting =
        fminf(highest, fmaxf(lowest + scale.half_headroom, __fsub_ru(highest, scale.half_headroom)));
    const float weight = ptx::exp2(fmaf(highest - reference, scale.log2, kReferenceExponent - 1));
    return underflows(row, weight) ? fitting : fmaxf(reference, fitting);
  }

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
