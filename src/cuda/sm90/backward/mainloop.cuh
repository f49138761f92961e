// The math warps: two warpgroups, each with 64 of a tile's keys, whose gradients stay in registers.
//
// Scores are made transposed, with a row for each key, so the weights and the gradients of the logits are
// left operands just as they lie in registers. There is room for one product at a time, and the rounded
// weights.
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
      : params_(params), shared_(shared), warp_(warp), turns_(group()) {}

  __device__ __forceinline__ void run() {
    turns_.begin();
    shared_.for_each_assignment([&](const Assignment& assignment) {
      begin_tile(assignment);
      const bool is_wanted = cuda::any_lane(assignment.key_gradient.first != nullptr);
      for (StepFlags flags = await_step(); !flags.has(StepFlags::kEndsTile); flags = await_step()) {
        const Operand weights = weigh(assignment, flags);
        if (is_wanted) {
          differentiate<Wanted::kAll>(weights);
        } else {
          differentiate<Wanted::kQueries>(weights);
        }
        shared_.step_ring.release(step_cursor_);
      }
      shared_.step_ring.release(step_cursor_);
      shared_.key_ring.release(key_cursor_);
      if (is_wanted) store_tile(assignment);
    });
    turns_.end();
  }

 private:
  using Element = typename Config::Element;
  using Operand = cuda::Operand<kStepQueries>;

  /// Each is compiled whole, since ptxas serialises products that are running where two branches meet.
  enum class Wanted : std::uint8_t { kAll, kQueries };

  /// Under a product, a read of shared memory takes hundreds of cycles, so the offsets are asked for first.
  __device__ __forceinline__ Operand weigh(const Assignment& assignment, StepFlags flags) const {
    LaneNumbers offsets;
    terms().offsets.read(offsets);
    Scores scores;
    turns_.take();
    shared_.queries[step_cursor_.stage].multiply_by_transpose(scores, shared_.keys, group_row());
    await<0>(scores);
    turns_.pass();
    if (flags.has(StepFlags::kDense)) {
      bias_exponents(assignment, scores);
    } else {
      scores.for_each([&](float& score, int /*row*/, int index) {
        score = fmaf(score, params_.scale_log2, offsets[index]);
      });
    }
    if (flags.has(StepFlags::kMasked)) cuda::hide_scores(scores, &shared_.masks[flags.mask()][first_row()]);
    scores.for_each([&](float& exponent, int row, int /*index*/) {
      exponent = ptx::exp2(ptx::min_or_nan(exponent, ceilings_[row]));
    });
    return cuda::rounded<Element>(scores);
  }

  /// A bias may be too large to multiply by log2(e), until the LSE has been taken from it.
  __device__ __forceinline__ void bias_exponents(const Assignment& assignment, Scores& scores) const {
    scores.scale_rows({params_.scale, params_.scale});
    add_biases(scores, params_.plan.dense_mask, assignment, first_row(), shared_.notes[step_cursor_.stage]);
    LaneNumbers amounts;
    terms().lses.read(amounts);
    scores.for_each([&](float& logit, int /*row*/, int index) { logit -= amounts[index]; });
    terms().remainders.read(amounts);
    scores.for_each([&](float& rest, int /*row*/, int index) {
      rest = (rest - amounts[index]) * std::numbers::log2e_v<float>;
    });
  }

  /// The logits' gradients are made under the product for the values.
  template <Wanted kWanted>
  __device__ __forceinline__ void differentiate(const Operand& weights) {
    constexpr bool kAll = kWanted == Wanted::kAll;
    const auto& out_gradients = shared_.out_gradients[step_cursor_.stage];
    Scores gradients;  // Of the weights, and then of the logits.
    out_gradients.multiply_by_transpose(gradients, shared_.values, group_row());
    if constexpr (kAll) out_gradients.multiply(tile_.values, weights, true);

    await<kAll ? 1 : 0>(gradients);
    LaneNumbers deltas;
    terms().deltas.read(deltas);
    gradients.for_each([&](float& gradient, int row, int index) {
      gradient = (gradient - deltas[index]) * weights.template widened<Element>(row, index);
    });
    const Operand logit_gradients = cuda::rounded<Element>(gradients);
    share(logit_gradients);

    if constexpr (kAll) shared_.queries[step_cursor_.stage].multiply(tile_.keys, logit_gradients, true);
    await<0>(tile_.keys);
    ptx::pin(tile_.values.values);
  }

  __device__ void share(const Operand& logit_gradients) {
    ptx::Barrier& filled = shared_.exchange_ring.acquire(exchange_cursor_);
    auto& tile = shared_.exchanges[exchange_cursor_.stage].logit_gradients;
    const int lane = ptx::fresh_lane_index();
#pragma unroll
    for (int query = 0; query < kStepQueries; query += 16)
      ptx::store_fragment(tile.fragment_at(lane, first_row(), query), logit_gradients.fragments[query / 16]);
    ptx::fence_async_proxy();
    arrive_as_warp(filled);
    exchange_cursor_.advance();
  }

  [[nodiscard]] __device__ StepFlags await_step() const {
    shared_.step_ring.wait(step_cursor_);
    return {cuda::uniform(shared_.notes[step_cursor_.stage].flags.bits)};
  }

  __device__ void begin_tile(const Assignment& assignment) {
    tile_.clear();
#pragma unroll
    for (int row = 0; row < cuda::kLaneRows; ++row)
      ceilings_[row] = assignment.live.has(first_row() + cuda::warp_row(row)) ? 0 : -cuda::kInfinity;
    shared_.key_ring.wait(key_cursor_);
  }

  __device__ __forceinline__ void store_tile(const Assignment& assignment) {
    if (cuda::any_lane(assignment.shared_tile >= 0) && !tile_.pool(params_.sharing, assignment, warp_))
      return;
    shared_.exchange_ring.acquire(exchange_cursor_);
    tile_.store(params_, assignment, first_row(), shared_.exchanges[exchange_cursor_.stage].outboxes[warp_]);
  }

  [[nodiscard]] __device__ const StepTerms& terms() const { return shared_.terms[step_cursor_.stage]; }
  [[nodiscard]] __device__ int first_row() const { return warp_ * kWarpRows; }
  [[nodiscard]] __device__ int group() const { return warp_ < kGroupWarps ? 0 : 1; }
  [[nodiscard]] __device__ int group_row() const { return group() * kGroupRows; }

  const Params& params_;
  Shared<Config>& shared_;
  int warp_;
  Turns turns_;
  Cursor<1> key_cursor_;
  Cursor<kStepStages> step_cursor_;
  Cursor<kExchanges> exchange_cursor_;

  /// Of the exponent of a row's weights. A dead key weighs 0, and no key more than 1, though a rounded LSE
  /// can lie below a huge logit.
  float ceilings_[cuda::kLaneRows];
  TileGradients<Config> tile_;
};

}  // namespace braid::sm90::backward
