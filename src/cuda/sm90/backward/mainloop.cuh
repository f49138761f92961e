// The warps that do the math: two warpgroups, each with 64 of a tile's keys, whose gradients stay in
// registers.
//
// Scores are made transposed, with a row for each key, so the weights and the gradients of the logits are
// left operands just as they lie in registers. Only the gradient of the queries sums over the keys. For that
// product the warpgroups exchange their halves in shared memory, and each makes half of the result.
#pragma once

#include <numbers>

#include "cuda/mask.cuh"
#include "cuda/sm90/backward/dense_mask.cuh"
#include "cuda/sm90/backward/epilogue.cuh"
#include "cuda/sm90/backward/shared.cuh"

namespace braid::sm90::backward {

template <typename Config>
class Mainloop {
 public:
  /// `warp` counts among the math warps.
  __device__ Mainloop(const Params& params, Shared<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    shared_.for_each_assignment([&](const Assignment& assignment) {
      begin_tile(assignment);
      take_step(step_cursor_);
      while (!flags_.has(StepFlags::kEndsTile)) {
        if (flags_.has(StepFlags::kDense)) {
          step<Kind::kBiased>(assignment);
        } else if (wants_gradients_) {
          step<Kind::kPlain>(assignment);
        } else {
          step<Kind::kQueriesOnly>(assignment);
        }
      }
      end_tile(assignment);
    });
  }

 private:
  using Element = typename Config::Element;

  // A warpgroup's half of the queries' gradient, which is made transposed: 64 channels, by this many queries.
  static constexpr bool kHalvesChannels = Config::kChannels == 2 * kBoxChannels;
  static constexpr int kOwnQueries = kHalvesChannels ? kStepQueries : kStepQueries / 2;
  using QueryGradients = cuda::Accumulator<kOwnQueries>;

  /// Each is compiled whole, since ptxas serialises products that are running where two branches meet.
  enum class Kind : std::uint8_t { kPlain, kQueriesOnly, kBiased };

  /// Whatever is not a product runs under one.
  template <Kind kKind>
  __device__ __forceinline__ void step(const Assignment& assignment) {
    constexpr int kForTile = kKind == Kind::kQueriesOnly ? 0 : 1;  // Batches, of each of the two.
    Scores weights;
    Scores gradients;  // Of the weights, and then of the logits.
    if constexpr (kKind == Kind::kBiased) {
      weigh_with_biases(assignment, weights, gradients);
    } else {
      weigh(weights, gradients);
    }
    subtract_deltas(weights, gradients);
    const auto weight_operand = cuda::rounded<Element>(weights);
    if constexpr (kForTile > 0) shared_.out_gradients[step_cursor_.stage].multiply(tile_.values, weight_operand, true);

    gradients.for_each([&](float& gradient, int row, int index) { gradient *= weights.at(row, index); });
    const auto logit_gradients = cuda::rounded<Element>(gradients);
    share(logit_gradients);

    QueryGradients query_gradients;
    shared_.exchange_written.wait(turn_.lap);
    start_query_gradients(query_gradients);
    if constexpr (kForTile > 0) shared_.queries[step_cursor_.stage].multiply(tile_.keys, logit_gradients, true);

    await<kForTile>(query_gradients);
    hand_over(query_gradients);
    turn_.advance();
    take_step(step_cursor_.next());
    end_basic_block();
    await<0>(tile_.keys);
    ptx::pin(tile_.values.values);
    shared_.step_ring.release(step_cursor_);
  }

  /// Reads all that a step needs to begin. It has to be read now: the first two products leave shared memory no
  /// cycle to spare.
  __device__ __forceinline__ void take_step(Cursor<kStepStages> at) {
    shared_.step_ring.wait(at);
    flags_ = {cuda::uniform(shared_.notes[at.stage].flags.bits)};
    shared_.terms[at.stage].offsets.read(numbers_);
  }

  __device__ __forceinline__ void weigh(Scores& weights, Scores& gradients) {
    start_scores(weights);
    start_weight_gradients(gradients);
    await<1>(weights);
    weights.for_each([&](float& score, int /*row*/, int index) { score = fmaf(score, params_.scale_log2, numbers_[index]); });
    exponentiate(weights);
  }

  /// The biases borrow the registers of the second product. They may be too large to multiply by log2(e).
  __device__ __forceinline__ void weigh_with_biases(const Assignment& assignment, Scores& weights, Scores& gradients) {
    start_scores(weights);
    load_biases(gradients, params_.plan.dense_mask, assignment.tile, first_row(), shared_.notes[step_cursor_.stage]);
    await<0>(weights);
    shared_.terms[step_cursor_.stage].lses.read(numbers_);
    weights.for_each([&](float& score, int row, int index) {
      score = (fmaf(score, params_.scale, gradients.at(row, index)) - numbers_[index]) * std::numbers::log2e_v<float>;
    });
    start_weight_gradients(gradients);
    exponentiate(weights);
  }

  __device__ __forceinline__ void exponentiate(Scores& exponents) {
    shared_.terms[step_cursor_.stage].deltas.read(numbers_);
    if (flags_.has(StepFlags::kMasked)) cuda::hide_scores(exponents, &shared_.masks[flags_.mask()][first_row()]);
    exponents.for_each([&](float& exponent, int row, int /*index*/) {
      exponent = ptx::exp2(ptx::min_or_nan(exponent, ceilings_[row]));
    });
  }

  __device__ __forceinline__ void subtract_deltas(Scores& weights, Scores& gradients) {
    ptx::pin(weights.values);
    end_basic_block();
    await<0>(gradients);
    gradients.for_each([&](float& gradient, int /*row*/, int index) { gradient -= numbers_[index]; });
    ptx::pin(gradients.values);
  }

  __device__ void start_scores(Scores& scores) const {
    shared_.queries[step_cursor_.stage].multiply_by_transpose(scores, shared_.keys, group() * kGroupRows);
  }

  __device__ void start_weight_gradients(Scores& gradients) const {
    shared_.out_gradients[step_cursor_.stage].multiply_by_transpose(gradients, shared_.values, group() * kGroupRows);
  }

  /// ptxas hoists a wait for wgmma to the top of its basic block. A wait that is already over ends the block, so
  /// what came before stays under the product.
  __device__ void end_basic_block() const { shared_.step_ring.wait(step_cursor_); }

  /// The buffer is free: the other warps last read it before they wrote the other one, which this warp has
  /// read.
  __device__ void share(const cuda::Operand<kStepQueries>& gradients) const {
    const int lane = ptx::fresh_lane_index();
#pragma unroll
    for (int query = 0; query < kStepQueries; query += 16) {
      ptx::store_fragment(exchange().logit_gradients.fragment_at(lane, first_row(), query),
                          gradients.fragments[query / 16]);
    }
    ptx::fence_async_proxy();
    arrive_as_warp(shared_.exchange_written);
  }

  __device__ void start_query_gradients(QueryGradients& product) const {
    exchange().logit_gradients.multiply_transpose(product, first_own_query(), shared_.keys,
                                                  first_own_channel());
  }

  /// Lanes write eight channels of four queries at a time, which the swizzle spreads over all banks.
  __device__ void hand_over(const QueryGradients& gradients) const {
    constexpr int kFloatsToNextEight = kSwizzleRows * kBoxRowBytes / sizeof(float);
    ptx::Barrier& filled = shared_.sum_ring.acquire(turn_);
    const int query = first_own_query() + QueryGradients::first_column();
#pragma unroll
    for (int row = 0; row < cuda::kLaneRows; ++row) {
      const int channel = first_own_channel() + warp_ % kGroupWarps * kWarpRows + cuda::warp_row(row);
#pragma unroll
      for (int index = 0; index < QueryGradients::kPerRow; ++index) {
        float* const target = &shared_.query_gradients.at(query + index % 2, channel);
        target[index / 2 * kFloatsToNextEight] = gradients.at(row, index);
      }
    }
    ptx::fence_async_proxy();
    arrive_as_warp(filled);
  }

  __device__ void begin_tile(const Assignment& assignment) {
    tile_.clear();
#pragma unroll
    for (int row = 0; row < cuda::kLaneRows; ++row)
      ceilings_[row] = assignment.live.has(first_row() + cuda::warp_row(row)) ? 0 : -cuda::kInfinity;
    wants_gradients_ = cuda::any_lane(assignment.key_gradient.first != nullptr);
    shared_.key_ring.wait(key_cursor_);
  }

  __device__ __forceinline__ void end_tile(const Assignment& assignment) {
    shared_.key_ring.release(key_cursor_);
    shared_.step_ring.release(step_cursor_);
    if (!wants_gradients_) return;
    if (cuda::any_lane(assignment.shared_tile >= 0) && !tile_.pool(params_.sharing, assignment, warp_))
      return;
    tile_.store(params_, assignment, first_row(), exchange().outboxes[warp_]);
  }

  [[nodiscard]] __device__ auto& exchange() const { return shared_.exchanges[turn_.lap]; }
  [[nodiscard]] __device__ const StepTerms& terms() const { return shared_.terms[step_cursor_.stage]; }
  [[nodiscard]] __device__ int group() const { return static_cast<unsigned>(warp_) / kGroupWarps; }
  [[nodiscard]] __device__ int first_row() const { return warp_ * kWarpRows; }
  [[nodiscard]] __device__ int first_own_channel() const {
    return kHalvesChannels ? group() * kBoxChannels : 0;
  }
  [[nodiscard]] __device__ int first_own_query() const { return kHalvesChannels ? 0 : group() * kOwnQueries; }

  const Params& params_;
  Shared<Config>& shared_;
  int warp_;
  Cursor<1> key_cursor_;
  Cursor<kStepStages> step_cursor_;
  Cursor<1> turn_;  ///< Counts the steps, for the exchange and for `sum_ring`.
  bool wants_gradients_ = false;

  /// Of the exponent of a row's weights. A dead key weighs 0, and no key more than 1, though a rounded LSE
  /// can lie below a huge logit.
  float ceilings_[cuda::kLaneRows];
  TileGradients<Config> tile_;

  // Of the step.
  StepFlags flags_;
  LaneNumbers numbers_;  ///< The offsets of its exponents, and then its deltas.
};

}  // namespace braid::sm90::backward
