// The softmax backward: P = exp(S * scale - LSE) and dS = P * (dP - delta).
//
// Scores are computed transposed, S^T = K Q^T, with a row per key and a column per query. The accumulators of
// P^T and dS^T then have the register layout of the A operands of dV = P^T dO and dK = dS^T Q.
#pragma once

#include <numbers>

#include "cuda/attention/backward/terms.cuh"
#include "cuda/attention/backward/work_tile.cuh"
#include "cuda/attention/mask.cuh"

namespace braid::cuda {

/// Where a step lies in a dense mask.
struct QueryRun {
  int first;  ///< Numbered through all the pieces.
  int count;
  int head;
};

template <typename Element, int kQueries>
class SoftmaxBackward {
 public:
  using Scores = Accumulator<kQueries>;
  using Terms = StepTerms<Element, kQueries>;
  using Numbers = typename PerQuery<kQueries>::Lane;
  using Rounded = Operand<Element, kQueries>;

  __device__ void begin_tile(const KeyWorkTile& work, int first_row) {
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row)
      ceilings_[row] = work.live.has(first_row + warp_row(row)) ? kWeightExponent<Element> : -kInfinity;
  }

  /// Caps the scores and folds the cap's derivative into dP, as dP = (dP - delta) * cap'(S) + delta, so that
  /// `differentiate` need not know of the cap.
  __device__ __forceinline__ static void cap(Scores& scores, Scores& gradients, const Softcap& softcap,
                                             const Terms& terms) {
    Numbers deltas;
    terms.deltas.read(deltas);
    gradients.for_each([&](float& gradient, int row, int index) {
      const float delta = deltas[index] / kWeightUnit<Element>;
      gradient = fmaf(gradient - delta, softcap.apply(scores.at(row, index)), delta);
    });
  }

  /// Turns S into log2(P).
  __device__ static void make_exponents(Scores& scores, const BackwardParams& params,
                                        const Numbers& offsets) {
    scores.for_each([&](float& score, int /*row*/, int index) {
      score = fmaf(score, params.scale_log2, offsets[index]);
    });
  }

  /// The same with a dense mask, or when a query needs its LSE remainder. The LSE is subtracted first, since
  /// a huge bias could overflow when multiplied by log2(e).
  __device__ __forceinline__ static void make_biased_exponents(Scores& scores, const BackwardParams& params,
                                                               const Terms& terms, const KeyWorkTile& work,
                                                               int first_row, const QueryRun& queries) {
    // The forward pass rounded this product too, so it must not be fused with the addition.
    scores.for_each(
        [&](float& score, int /*row*/, int /*index*/) { score = __fmul_rn(score, params.scale); });
    add_biases(scores, params.plan.dense_mask, work, first_row, queries);
    Numbers amounts;
    terms.lses.read(amounts);
    scores.for_each([&](float& logit, int /*row*/, int index) { logit -= amounts[index]; });
    terms.remainders.read(amounts);
    scores.for_each([&](float& rest, int /*row*/, int index) {
      rest = (rest - amounts[index]) * std::numbers::log2e_v<float>;
    });
  }

  /// Turns log2(P) into P.
  __device__ __forceinline__ void exponentiate(Scores& exponents) const {
    exponents.for_each([&](float& exponent, int row, int /*index*/) {
      exponent = ptx::exp2(ptx::min_or_nan(exponent, ceilings_[row]));
    });
  }

  /// dS = P * (dP - delta). `Weights` is Scores or Rounded.
  template <typename Weights>
  __device__ __forceinline__ static Rounded differentiate(Scores& gradients, const Weights& weights,
                                                          const Numbers& deltas) {
    gradients.for_each([&](float& gradient, int row, int index) {
      gradient = (gradient * kWeightUnit<Element> - deltas[index]) * weights.at(row, index);
    });
    return rounded<Element>(gradients);
  }

  /// The same, where there are no registers to read the deltas earlier.
  __device__ __forceinline__ static Rounded differentiate(Scores& gradients, const Rounded& weights,
                                                          const Terms& terms) {
    Numbers deltas;
    terms.deltas.read(deltas);
    return differentiate(gradients, weights, deltas);
  }

 private:
  /// Eight lanes read adjacent keys. Nothing is read for a dead key or past the end of the step.
  __device__ __forceinline__ static void add_biases(Scores& scores, const Input& mask,
                                                    const KeyWorkTile& work, int first_row,
                                                    const QueryRun& run) {
    const plan::Tile& tile = work.tile;
    visit_mask_type(mask.dtype, [&]<typename Entry>(Entry) {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        const int key = first_row + warp_row(row);
        const int first = Scores::first_column();
        const int queries = work.live.has(key) ? run.count - first : 0;
        const Entry* next = mask.at<Entry>({tile.sample, tile.first_query + key, run.head}) +
                            (run.first + first) * mask.channel_stride;

        // One bias for all queries, as with padding. The mma.sync kernels would spill with this branch.
        if (ptx::kHasHopperInstructions && mask.channel_stride == 0) {
          const float bias = bias_of(Entry{queries > 0 ? __ldg(&next->bits) : Entry::kNeutral});
#pragma unroll
          for (int index = 0; index < Scores::kPerRow; ++index) scores.at(row, index) += bias;
          continue;
        }
#pragma unroll
        for (int index = 0; index < Scores::kPerRow; ++index) {
          const int offset = Scores::column_offset(index);
          scores.at(row, index) += bias_of(Entry{offset < queries ? __ldg(&next->bits) : Entry::kNeutral});
          next += (Scores::column_offset(index + 1) - offset) * mask.channel_stride;
        }
      }
    });
  }

  /// Upper bounds of each row's log2(P). They give a dead key P = 0, and keep P <= 1 even where a rounded LSE
  /// lies below a huge logit.
  float ceilings_[kLaneRows];
};

}  // namespace braid::cuda
