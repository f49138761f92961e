// The warps that do the math: two warpgroups, each with 64 of a tile's queries.
//
// They run one loop over all the steps of all the block's tiles. Each pass starts this step's scores and the
// previous step's output, then exponentiates while the tensor cores go on. A new tile is just a step with a
// flag, so the pipeline never drains: the old tile is stored while the other warpgroup multiplies.
#pragma once

#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/query_transform.cuh"
#include "cuda/sm90/shared.cuh"
#include "cuda/softmax.cuh"

namespace braid::sm90 {

using MathBarrier = ptx::NamedBarrier<kMathWarps * cuda::kWarpSize>;

/// The warpgroups take turns at the tensor cores, so that one's softmax falls under the other's products.
class Turn {
 public:
  __device__ explicit Turn(int group) : group_(group) {
    if (group_ == 1) pass();
  }

#if X_TURN
  __device__ void wait() const { MathBarrier{1 + group_}.arrive_and_wait(); }
  __device__ void pass() const { MathBarrier{2 - group_}.arrive(); }
#else
  __device__ void wait() const {}
  __device__ void pass() const {}
#endif

  /// Nobody waits for the very last turn.
  __device__ void pass_last() const {
    if (group_ == 0) pass();
  }

 private:
  int group_;
};

template <typename Config>
class Mainloop {
 public:
  /// `warp` counts among the math warps.
  __device__ Mainloop(const Params& params, Shared<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp), turn_(warp / kGroupWarps) {}

  __device__ void run() {
    first_step();
    for (StepFlags flags = await_keys(); !flags.has(StepFlags::kEnd);) flags = step(flags);
    drain();
  }

 private:
  using Element = typename Config::Element;

  /// Returns the flags of the next step.
  __device__ StepFlags step(StepFlags flags) {
    const bool new_tile = flags.has(StepFlags::kNewTile);
    if (new_tile) [[unlikely]]
      take_queries();

    turn_.wait();
    start_scores();
    start_output();
    turn_.pass();

    await_scores<1>(flags);
    cuda::RowFactors normalizers;
    if (new_tile) [[unlikely]]
      normalizers = finish_softmax(tiles_begun_ - 2);
    cuda::RowFactors factors;
    const bool moved = softmax_.exponentiate(scores_, scale(), factors);
    if (new_tile) factors = normalizers;

#if X_OVERLAP
    // ptxas hoists a wait for wgmma to the top of its basic block. This wait's loop starts a new one, and so
    // keeps the exponentials under the product.
    const StepFlags next = await_keys(softmax_.zero_when_done());
#endif

    await_output();
    if (moved || new_tile) [[unlikely]]
      output_.scale_rows(factors.values);
    if (new_tile) [[unlikely]]
      finish_output(tiles_begun_ - 2);
    output_begun_ = !new_tile;
    scores_.template round_into<Element>(weights_);
#if X_OVERLAP
    return next;
#else
    return await_keys();
#endif
  }

  /// A step with no step before it. Every block has at least one tile.
  __device__ void first_step() {
#if X_FIRST
    // With nothing else to do yet, these warps transform the first queries far sooner than the query warps.
    shared_.queries_landed.wait(0);
    if (queries_need_transform(params_, shared_)) {
      static_assert(kMathWarps == kSwizzleRows);
      QueryTransform<Config, 4>(params_, shared_, shared_.assignment(0).work, warp_).run();
      MathBarrier{3}.arrive_and_wait();
    }
#endif

    softmax_.reset();
    const StepFlags flags = await_keys();
    take_queries();

    turn_.wait();
    start_scores();
    turn_.pass();

    await_scores<0>(flags);
    cuda::RowFactors unused;
    softmax_.exponentiate(scores_, scale(), unused);
    scores_.template round_into<Element>(weights_);
  }

  /// What is left of the last step.
  __device__ void drain() {
    turn_.wait();
    start_output();
    turn_.pass_last();

    const cuda::RowFactors normalizers = finish_softmax(tiles_begun_ - 1);
    await_output();
    output_.scale_rows(normalizers.values);
    finish_output(tiles_begun_ - 1);
  }

  __device__ StepFlags await_keys(std::uint32_t zero = 0) {
    shared_.key_ring.wait({key_cursor_.stage, key_cursor_.lap + zero});
    // All lanes read the same flags. Saying so keeps the branches on them, and the cursors, uniform.
    return {__shfl_sync(cuda::kAllLanes, shared_.flags[key_cursor_.stage].bits, 0)};
  }

  __device__ void take_queries() {
    Cursor<1> cursor = query_cursor(tiles_begun_++);
    shared_.query_ring.wait(cursor);
    const int lane = ptx::fresh_lane_index();
#pragma unroll
    for (int channel = 0; channel < Config::kChannels; channel += 16) {
      queries_.fragments[channel / 16] =
          ptx::load_fragment(&shared_.queries.at(first_row() + lane % 16, channel + lane / 16 * 8));
    }
    shared_.query_ring.release(cursor);
  }

  __device__ void start_scores() { shared_.keys[key_cursor_.stage].multiply_by_transpose(scores_, queries_); }

  __device__ void start_output() {
    shared_.value_ring.wait(value_cursor_);
    shared_.values[value_cursor_.stage].multiply(output_, weights_, output_begun_);
  }

  template <int kPending>
  __device__ void await_scores(StepFlags flags) {
    await<kPending>(scores_);
    if (flags.has(StepFlags::kMasked)) [[unlikely]] {
      cuda::hide_scores(scores_, &shared_.visible[key_cursor_.stage][first_row()]);
    }
    shared_.key_ring.release(key_cursor_);
  }

  __device__ void await_output() {
    await<0>(output_);
    shared_.value_ring.release(value_cursor_);
  }

  /// Stores a tile's LSE, and returns what its output is to be multiplied by.
  __device__ cuda::RowFactors finish_softmax(std::uint32_t tile) {
    const cuda::Softmax::Totals totals = softmax_.finish(scale(), params_.scale);
    softmax_.reset();
    store_lse(shared_.assignment(tile), first_row(), totals.lse);
    return totals.normalizers;
  }

  __device__ void finish_output(std::uint32_t tile) {
    store_output(shared_.assignment(tile), first_row(), params_.head_dim, output_, shared_.outboxes[warp_]);
  }

  [[nodiscard]] __device__ int first_row() const { return warp_ * kWarpRows; }
  [[nodiscard]] __device__ cuda::SoftmaxScale scale() const {
    return {params_.scale_log2, params_.reference_exponent};
  }

  const Params& params_;
  Shared<Config>& shared_;
  int warp_;
  Turn turn_;
  Cursor<kKeyStages> key_cursor_;
  Cursor<kValueStages> value_cursor_;
  std::uint32_t tiles_begun_ = 0;
  bool output_begun_ = false;  ///< If not, the next product overwrites `output_`.

  cuda::Operand<Config::kChannels> queries_;
  cuda::Accumulator<kStepKeys> scores_;
  cuda::Operand<kStepKeys> weights_;
  cuda::Accumulator<Config::kChannels> output_;
  cuda::Softmax softmax_;
};

}  // namespace braid::sm90
