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

struct SoftmaxScale {
  float log2;                ///< The scale times log2(e); positive.
  float reference_exponent;  ///< The reference weighs 2 to this power.
};

/// What to multiply a lane's rows of the output by.
struct RowFactors {
  float values[kLaneRows];
};

class Softmax {
 public:
  /// Begins new rows.
  __device__ void reset() {
#pragma unroll
    for (Row& row : rows_) row = {.reference = -kInfinity, .limit = kNoLimit, .offset = 0, .sum = 0};
  }

  /// Turns scores into weights. If it returns true, the same in all lanes, the references have moved and the
  /// output so far must be scaled by `factors`.
  template <int kColumns>
  __device__ bool exponentiate(Accumulator<kColumns>& scores, SoftmaxScale scale, RowFactors& factors) {
    float offsets[kLaneRows] = {rows_[0].offset, rows_[1].offset};
#if X_CHECK == 0
    const bool moved = __any_sync(kAllLanes, rows_[0].reference == -kInfinity);
#else
    const bool moved = __any_sync(kAllLanes, reaches_limit(scores));
#endif
    if (moved) [[unlikely]] {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        factors.values[row] = move_reference(scores, row, scale);
        offsets[row] = scale.reference_exponent;
      }
    }
#pragma unroll
    for (int index = 0; index < Accumulator<kColumns>::kPerRow; ++index) {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        float& score = scores.at(row, index);
        score = ptx::exp2(fmaf(score, scale.log2, offsets[row]));
        rows_[row].sum += score;
      }
    }
    return moved;
  }

  /// 0, but the compiler cannot know that before every weight has been computed.
  [[nodiscard]] __device__ std::uint32_t zero_when_done() const {
    return rows_[0].sum + rows_[1].sum < 0 ? 1 : 0;
  }

  struct Totals {
    RowFactors normalizers;  ///< 0 for a row that saw no key.
    float lse[kLaneRows];
  };

  /// Ends the rows. `natural_scale` is the scale without log2(e).
  [[nodiscard]] __device__ Totals finish(SoftmaxScale scale, float natural_scale) const {
    constexpr float kLn2 = std::numbers::ln2_v<float>;
    Totals totals;
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const float sum = lane_sum<kQuadLanes>(rows_[row].sum);
      totals.normalizers.values[row] = sum == 0 ? 0 : ptx::reciprocal(sum);
      const float log2_sum = __log2f(sum * ptx::exp2(-scale.reference_exponent));
      totals.lse[row] = fmaf(rows_[row].reference, natural_scale, log2_sum * kLn2);
    }
    return totals;
  }

 private:
  /// Every score reaches this limit, so the row takes the careful path on every step.
  static constexpr int kNoLimit = INT_MIN;

  /// Beyond this size, the rounding of `offset` would show in the weights.
  static constexpr float kLargestOffset = 1024;

  struct Row {
    float reference;  ///< A score that the row has seen, or -inf.
    int limit;        ///< The bits of a positive score, or kNoLimit.
    float offset;     ///< The exponent of a weight is score * scale + offset.
    float sum;        ///< Of this lane's weights only, until the end.
  };

  /// Against a positive limit, floats compare as their bits do, and integers have a three-way maximum.
  template <int kColumns>
  __device__ bool reaches_limit(Accumulator<kColumns>& scores) const {
    bool reached = false;
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const auto bits = [&](int index) { return __float_as_int(scores.at(row, index)); };
      int highest = max(bits(0), bits(1));
#pragma unroll
      for (int index = 2; index < Accumulator<kColumns>::kPerRow; index += 2) {
        highest = __vimax3_s32(highest, bits(index), bits(index + 1));
      }
      reached |= highest >= rows_[row].limit;
    }
    return reached;
  }

  /// Makes the row's largest score so far its reference, and subtracts that from `scores`, which is exact
  /// for the scores that matter however large they are. Returns the factor that earlier weights shrink by.
  template <int kColumns>
  __device__ float move_reference(Accumulator<kColumns>& scores, int row, SoftmaxScale scale) {
    Row& state = rows_[row];
    float highest = state.reference;
#pragma unroll
    for (int index = 0; index < Accumulator<kColumns>::kPerRow; ++index)
      highest = fmaxf(highest, scores.at(row, index));
    highest = lane_max<kQuadLanes>(highest);

    const float origin = highest == -kInfinity ? 0 : highest;
#pragma unroll
    for (int index = 0; index < Accumulator<kColumns>::kPerRow; ++index) scores.at(row, index) -= origin;
    const float factor = ptx::exp2((state.reference - origin) * scale.log2);

    const float offset = fmaf(-origin, scale.log2, scale.reference_exponent);
    const float limit = fmaf(kHeadroom, ptx::reciprocal(scale.log2), highest);
    state = {.reference = highest,
             .limit = limit > 0 && fabsf(offset) < kLargestOffset ? __float_as_int(limit) : kNoLimit,
             .offset = offset,
             .sum = state.sum * factor};
    return factor;
  }

  Row rows_[kLaneRows];
};

}  // namespace braid::cuda
