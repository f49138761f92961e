// Online softmax, together with its derivative along the tangent T of the logits:
//
//   P = exp(logit - maximum)     l = rowsum(P)       O  = P V / l
//   P' = P * T                   l' = rowsum(P')     O' = (P V' + P' V) / l - (l' / l) O
//
// The reference is the running maximum, so P <= 1, and P' overflows fp16 only if T does. l' sums P' after
// its rounding, so in a row with one dominant key the two terms in T cancel, however large T is.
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
  /// Moves each row's reference up to its largest score, and rescales the sums if any has moved.
  template <int kColumns, int kChannels>
  __device__ __forceinline__ void rebase(const Accumulator<kColumns>& scores, const SoftmaxScale& scale,
                                         Dual<Accumulator<kChannels>>& output) {
    const float peaks[] = {scores.row_max(0), scores.row_max(1)};
    if (!any_lane(peaks[0] > rows_[0].maximum || peaks[1] > rows_[1].maximum)) return;
    float factors[kLaneRows];
#pragma unroll
    for (int index = 0; index < kLaneRows; ++index) {
      Row& row = rows_[index];
      const float maximum = fmaxf(row.maximum, lane_max<kQuadLanes>(peaks[index]));
      const float factor = maximum > row.maximum ? ptx::exp2((row.maximum - maximum) * scale.log2) : 1;
      row = {maximum, row.sum * factor, row.tangent_sum * factor};
      factors[index] = factor;
    }
    output.primal.scale_rows(factors);
    output.tangent.scale_rows(factors);
  }

  /// Returns P and P', and adds them to the row sums. `scores.tangent` is T, with the scale applied.
  template <int kColumns>
  __device__ __forceinline__ Dual<Operand<Element, kColumns>> exponentiate(
      const Dual<Accumulator<kColumns>>& scores, const SoftmaxScale& scale) {
    Dual<Operand<Element, kColumns>> weights;
    Dual<float> sums[kLaneRows]{};  // Adding tiny weights to the totals one by one would round them away.
#pragma unroll
    for (int index = 0; index < Accumulator<kColumns>::kPerRow; index += 2) {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        const float origin = rows_[row].maximum > -kInfinity ? rows_[row].maximum : 0;
        const float low = ptx::exp2((scores.primal.at(row, index) - origin) * scale.log2);
        const float high = ptx::exp2((scores.primal.at(row, index + 1) - origin) * scale.log2);
        weights.primal.set_pair(row, index, low, high);
        weights.tangent.set_pair(row, index, low * scores.tangent.at(row, index),
                                 high * scores.tangent.at(row, index + 1));
        sums[row].primal += low + high;
        sums[row].tangent += weights.tangent.widened(row, index) + weights.tangent.widened(row, index + 1);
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
      const float sum = lane_sum<kQuadLanes>(rows_[row].sum);
      normalizers[row] = sum == 0 ? 0 : ptx::reciprocal(sum);
      totals.row_stats[row] = {rows_[row].maximum, sum};
      totals.lse_tangents.at(row, 0) = totals.lse_tangents.at(row, 1) =
          lane_sum<kQuadLanes>(rows_[row].tangent_sum) * normalizers[row];
    }
    output.primal.scale_rows(normalizers);
    output.tangent.scale_rows(normalizers);
    return totals;
  }

 private:
  struct Row {
    float maximum = -kInfinity;
    float sum = 0;  ///< This lane's parts of l and l'.
    float tangent_sum = 0;
  };

  Row rows_[kLaneRows];
};

}  // namespace braid::cuda
