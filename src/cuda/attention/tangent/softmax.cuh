// Online softmax, together with its derivative along the tangent T of the logits:
//
//   P = exp(logit - reference)   l = rowsum(P)       O  = P V / l
//   P' = P * T                   l' = rowsum(P')     O' = (P V' + P' V) / l - (l' / l) O
//
// The reference is a score, so a dominant key's P is exact. l' sums P' after its rounding, so in such a row
// the two terms in T cancel, however large T is. In bf16 and fp32 the reference is the running maximum. fp16
// has too little range for that: there it also moves down, and a power of 2 keeps a step's P and P' just
// below overflow.
#pragma once

#include "cuda/attention/softmax.cuh"
#include "cuda/attention/tangent/dual.cuh"
#include "cuda/attention/tangent/params.h"

namespace braid::cuda {

/// The statistics that go with the means P V / l and (P V' + P' V) / l.
struct TangentTotals {
  RowStats row_stats[kLaneRows];
  Accumulator<kLseTangentColumns> lse_tangents;  ///< l' / l, in every column.
};

/// Zeroes the tangents of hidden scores, since a weight of 0 does not cancel a NaN.
template <int kColumns>
__device__ __forceinline__ void hide_tangents(Dual<Accumulator<kColumns>>& scores) {
  scores.tangent.for_each([&](float& tangent, int row, int index) {
    if (scores.primal.at(row, index) == -kInfinity) tangent = 0;
  });
}

/// `Element` is the type that P and P' are rounded to. At most `chunk_rows` keys may come before `finish`.
template <typename Element>
class TangentSoftmax {
 public:
  /// Moves the references so that these scores give weights in range, and rescales the sums if any has moved.
  /// `scores.tangent` is T, with the scale applied.
  template <int kColumns, int kChannels>
  __device__ __forceinline__ void rebase(const Dual<Accumulator<kColumns>>& scores, const SoftmaxScale& scale,
                                         Dual<Accumulator<kChannels>>& output) {
    const Peak peaks[] = {peak_of(scores, 0), peak_of(scores, 1)};
    if (!any_lane(must_move(rows_[0], peaks[0], scale) || must_move(rows_[1], peaks[1], scale))) return;
    float factors[kLaneRows];
#pragma unroll
    for (int index = 0; index < kLaneRows; ++index) {
      Row& row = rows_[index];
      const Peak peak{lane_max<kQuadLanes>(peaks[index].score),
                      kIsHalf ? lane_max<kQuadLanes>(peaks[index].tangent_bits) : 0};
      Row moved{peak.score, kIsHalf ? floorf(kTargetBits - peak.tangent_bits) : 0};
      const bool moves = must_move(
          {row.reference, row.exponent, lane_max<kQuadLanes>(static_cast<float>(row.sum))}, peak, scale);
      factors[index] = moves ? ptx::exp2(log_weight(moved, row.reference, scale) - row.exponent) : 1;
      moved.sum = row.sum * factors[index];
      moved.tangent_sum = row.tangent_sum * factors[index];
      if (moves) row = moved;
    }
    output.primal.scale_rows(factors);
    output.tangent.scale_rows(factors);
  }

  /// Returns P and P', and adds them to the row sums.
  template <int kColumns>
  __device__ __forceinline__ Dual<Operand<Element, kColumns>> exponentiate(
      const Dual<Accumulator<kColumns>>& scores, const SoftmaxScale& scale) {
    Dual<Operand<Element, kColumns>> weights;
    Dual<float> sums[kLaneRows]{};  // Adding tiny weights to the totals one by one would round them away.
#pragma unroll
    for (int index = 0; index < Accumulator<kColumns>::kPerRow; index += 2) {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        const Row origin{rows_[row].reference > -kInfinity ? rows_[row].reference : 0, rows_[row].exponent};
        const float low = ptx::exp2(log_weight(origin, scores.primal.at(row, index), scale));
        const float high = ptx::exp2(log_weight(origin, scores.primal.at(row, index + 1), scale));
        weights.primal.set_pair(row, index, low, high);
        weights.tangent.set_pair(row, index, low * scores.tangent.at(row, index),
                                 high * scores.tangent.at(row, index + 1));
        sums[row].primal += low + high;
        sums[row].tangent += weights.tangent.at(row, index) + weights.tangent.at(row, index + 1);
      }
      // If ptxas interleaves the fragments, it runs out of registers and serialises wgmma.
      if (ptx::kHasHopperInstructions && index % 4 == 2) ptx::keep_order();
    }
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      rows_[row].sum += sums[row].primal;
      rows_[row].tangent_sum += sums[row].tangent;
    }
    return weights;
  }

  /// Divides the output by l. A row that saw no key gets 0 throughout.
  template <int kChannels>
  __device__ __forceinline__ TangentTotals finish(Dual<Accumulator<kChannels>>& output) const {
    TangentTotals totals;
    float normalizers[kLaneRows];
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const float sum = lane_sum<kQuadLanes>(static_cast<float>(rows_[row].sum));
      normalizers[row] = sum == 0 ? 0 : ptx::reciprocal(sum);
      totals.row_stats[row] = {rows_[row].reference, kIsHalf ? sum * ptx::exp2(-rows_[row].exponent) : sum};
      totals.lse_tangents.at(row, 0) = totals.lse_tangents.at(row, 1) =
          lane_sum<kQuadLanes>(static_cast<float>(rows_[row].tangent_sum)) * normalizers[row];
    }
    output.primal.scale_rows(normalizers);
    output.tangent.scale_rows(normalizers);
    return totals;
  }

 private:
  static constexpr bool kIsHalf = std::is_same_v<Element, __half>;

  // In fp16, log2 of a bound on a step's P and P' is kept between the outer two, and moves to the middle one.
  static constexpr float kFewestBits = 2;
  static constexpr float kTargetBits = 14;
  static constexpr float kMostBits = 15.9F;

  /// Keys below this fraction of a row's sum cannot change an fp16 result, even a whole chunk of them.
  static constexpr float kNegligible = 0x1p-56F;

  /// In fp32, the rounding errors of thousands of steps would be visible.
  using Total = std::conditional_t<std::is_same_v<Element, float>, double, float>;

  struct Row {
    float reference = -kInfinity;
    float exponent = 0;  ///< log2 of the reference's weight. Always 0 unless in fp16.
    Total sum = 0;       ///< This lane's parts of l and l'.
    Total tangent_sum = 0;
  };

  /// The largest of a row's scores in one step, and in fp16, log2 of the largest of 1 and each |T|.
  struct Peak {
    float score;
    float tangent_bits;
  };

  template <int kColumns>
  __device__ __forceinline__ static Peak peak_of(const Dual<Accumulator<kColumns>>& scores, int row) {
    float size = 1;
#pragma unroll
    for (int index = 0; index < Accumulator<kColumns>::kPerRow; ++index)
      size = fmaxf(size, fabsf(scores.tangent.at(row, index)));
    return {scores.primal.row_max(row), kIsHalf ? ptx::log2(size) : 0};
  }

  __device__ static float log_weight(const Row& row, float score, const SoftmaxScale& scale) {
    const float rise = (score - row.reference) * scale.log2;
    return kIsHalf ? rise + row.exponent : rise;
  }

  __device__ static bool must_move(const Row& row, const Peak& peak, const SoftmaxScale& scale) {
    const float weight_bits = log_weight(row, peak.score, scale);
    const float bits = weight_bits + peak.tangent_bits;
    const bool underflows = bits < kFewestBits && ptx::exp2(weight_bits) > row.sum * kNegligible;
    return peak.score > row.reference || (kIsHalf && (bits > kMostBits || underflows));
  }

  Row rows_[kLaneRows];
};

}  // namespace braid::cuda
