// The consumer warps of the dK and dV kernel: two warpgroups in ping-pong, each with 64 of a tile's keys,
// whose dK and dV stay in registers.
//
// In its turn, a warpgroup issues dV += P^T dO and dK += dS^T Q of step n - 1, and S^T = K Q^T and dP^T = V
// dO^T of step n. It computes P and dS = P * (dP - delta) in the other warpgroup's turn.
#pragma once

#include "cuda/attention/backward/gradients.cuh"
#include "cuda/sm90/backward/operands.cuh"

namespace braid::sm90::two_pass {

template <typename Config>
struct KeyShared : backward::Operands<Config> {
  cuda::EpilogueStaging<typename Config::Element> stagings[kMathWarps];
};

template <typename Config>
class KeyMainloop {
 public:
  /// `warp` is the index among the consumer warps.
  __device__ KeyMainloop(const backward::Params& params, KeyShared<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    ping_pong().begin();
    for (;; ++work_number_) {
      shared_.work_pipeline.wait(work_state());
      if (work().ends_work()) break;
      run_tile();
      WorkState state = work_state();
      shared_.work_pipeline.release(state);
    }
    PingPong(cuda::warp_index() / kGroupWarps - 1).end();  // `warp_` would be spilled until here.
  }

 private:
  using Element = typename Config::Element;
  using StepFlags = backward::StepFlags;
  using WorkState = PipelineState<KeyShared<Config>::kWorkTiles>;
  using StepState = PipelineState<Config::kStepStages>;
  static constexpr int kStepQueries = Config::kStepQueries;
  using SoftmaxBackward = cuda::SoftmaxBackward<Element, kStepQueries>;
  using Numbers = typename SoftmaxBackward::Numbers;

  struct Step {
    typename SoftmaxBackward::Scores weights;    ///< S, and then P.
    typename SoftmaxBackward::Scores gradients;  ///< dP, and then dS.
    Numbers offsets;
  };

  __device__ __forceinline__ void run_tile() {
    tile_.clear();
    softmax_.begin_tile(work(), first_row());
    shared_.key_pipeline.wait(key_state());
    const unsigned steps = run_steps();
    shared_.step_pipeline.release(step_state_);  // The end marker.
    if (work().is_wanted()) store_tile(steps);
  }

  __device__ void release_keys() const {
    PipelineState<1> state = key_state();
    shared_.key_pipeline.release(state);
  }

  /// Returns their number. K and V are released early, so that the next tile's load overlaps the epilogue.
  __device__ __forceinline__ unsigned run_steps() {
    await_step(step_state_);
    if (next_flags_.has(StepFlags::kEndsTile)) {
      release_keys();
      return 0;
    }
    first_step();
    unsigned steps = 0;
    while (!next_flags_.has(StepFlags::kEndsTile)) step(steps++);
    release_keys();
    start_gradients(steps);
    await_gradients<0>();
    shared_.step_pipeline.release(step_state_);
    return steps + 1;
  }

  __device__ __forceinline__ void first_step() {
    Step own;
    ping_pong().wait();
    start_scores(own, step_state_);
    end_turn(own, step_state_);
    differentiate(own);
  }

  /// dP takes the registers of the previous step's P and dS, so it waits for their products. S covers the
  /// gap.
  __device__ __forceinline__ void step(unsigned summed_steps) {
    Step own;
    ping_pong().wait();
    start_gradients(summed_steps);
    start_scores(own, step_state_.next());
    await_gradients<1>();
    end_turn(own, step_state_.next());
    shared_.step_pipeline.release(step_state_);
    differentiate(own);
  }

  __device__ void await_step(StepState at) {
    shared_.step_pipeline.wait(at);
    next_flags_ = {cuda::uniform(shared_.step_infos[at.stage].flags.bits)};
  }

  __device__ __forceinline__ void start_scores(Step& own, StepState at) const {
    shared_.queries[at.stage].multiply_by_transpose(own.weights, shared_.keys, group_row());
  }

  /// Issues dP.
  __device__ __forceinline__ void end_turn(Step& own, StepState at) const {
    shared_.out_gradients[at.stage].multiply_by_transpose(own.gradients, shared_.values, group_row());
    ping_pong().signal();
    shared_.terms[at.stage].offsets.read(own.offsets);
  }

  __device__ __forceinline__ void start_gradients(unsigned summed_steps) {
    tile_.template begin_step<kStepQueries>(params_, summed_steps, warp_);
    shared_.out_gradients[step_state_.stage].multiply(value_gradients(), weights_, true);
    shared_.queries[step_state_.stage].multiply(key_gradients(), logit_gradients_, true);
  }

  template <int kPending>
  __device__ __forceinline__ void await_gradients() {
    await<kPending>(key_gradients());
    ptx::pin(value_gradients().values);
  }

  /// A read of shared memory takes hundreds of cycles while S and dP run, so each comes as early as it can.
  __device__ __forceinline__ void differentiate(Step& own) {
    const StepFlags flags = next_flags_;
    await_step(step_state_.next());
    await<1>(own.weights);
    SoftmaxBackward::make_exponents(own.weights, params_, own.offsets);
    ptx::pin(own.weights.values);
    Numbers deltas;
    shared_.terms[step_state_.stage].deltas.read(deltas);
    softmax_.exponentiate(own.weights);
    ptx::pin(own.weights.values);

    // The branch also ends a basic block, to the top of which ptxas would hoist the wait for dP.
    if (flags.has(StepFlags::kMasked))
      cuda::hide_scores(own.weights, &shared_.masks[flags.mask()][first_row()], 0);
    await<0>(own.gradients);
    logit_gradients_ = SoftmaxBackward::differentiate(own.gradients, own.weights, deltas);
    weights_ = cuda::rounded<Element>(own.weights);
  }

  __device__ __forceinline__ void store_tile(unsigned steps) {
    if (!tile_.template end_tile<kStepQueries>(params_, work(), steps, warp_)) return;
    tile_.store(params_, work(),
                {{cuda::GradientOf::kKeys, first_row()}, {cuda::GradientOf::kValues, first_row()}}, 0,
                shared_.stagings[warp_]);
  }

  __device__ auto& key_gradients() { return tile_.blocks[0]; }
  __device__ auto& value_gradients() { return tile_.blocks[1]; }
  [[nodiscard]] __device__ const backward::WorkTile& work() const {
    return shared_.work_tiles[WorkState::after(ptx::fresh(work_number_)).stage];
  }
  [[nodiscard]] __device__ WorkState work_state() const { return WorkState::after(work_number_); }
  [[nodiscard]] __device__ PipelineState<1> key_state() const {
    return PipelineState<1>::after(work_number_);
  }
  [[nodiscard]] __device__ PingPong ping_pong() const { return PingPong(warp_ / kGroupWarps); }
  [[nodiscard]] __device__ int first_row() const { return warp_ * kWarpRows; }

  /// ptxas keeps most descriptors of these rows of K and V in uniform registers. Without that, dP is issued
  /// more slowly than it runs, and a step takes 8% longer.
  [[nodiscard]] __device__ int group_row() const { return warp_ / kGroupWarps * kGroupRows; }

  const backward::Params& params_;
  KeyShared<Config>& shared_;
  int warp_;
  std::uint32_t work_number_ = 0;  ///< No registers are free for the two states that follow from it.
  StepState step_state_;           ///< Of the step whose P and dS are in registers.
  StepFlags next_flags_;           ///< Of the step, or the end marker, after that one.

  SoftmaxBackward softmax_;
  typename SoftmaxBackward::Rounded weights_;
  typename SoftmaxBackward::Rounded logit_gradients_;
  cuda::TileGradients<Element, Config::kChannels> tile_;
};

}  // namespace braid::sm90::two_pass
