// The consumer warps of the tangent kernel: two warpgroups in ping-pong, each with 64 of a tile's queries.
//
// In its turn, a warpgroup issues the three products for O and O' of step n - 1, and the three for S and S'
// of step n. Its softmax runs in the other warpgroup's turn, which is more than long enough.
#pragma once

#include "cuda/attention/forward/logits.cuh"
#include "cuda/attention/mask.cuh"
#include "cuda/attention/tangent/epilogue.cuh"
#include "cuda/attention/tangent/partial.cuh"
#include "cuda/sm90/forward/query_loader.cuh"
#include "cuda/sm90/forward/shared.cuh"
#include "cuda/sm90/tangent/params.h"
#include "cuda/sm90/tangent/products.cuh"

namespace braid::sm90::tangent {

using forward::Shared;

template <typename Config>
class Mainloop {
 public:
  /// `warp` is the index among the consumer warps.
  __device__ Mainloop(const Params& params, Shared<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    forward::prepare_first_queries(params_, shared_, warp_);
    ping_pong().begin();
    for (;; ++work_number_) {
      shared_.query_pipeline.wait(PipelineState<1>::after(work_number_));
      if (work().ends_work()) break;
      run_tile();
    }
    ping_pong().end();
  }

 private:
  using Element = typename Config::Element;
  using StepFlags = forward::StepFlags;
  using Scores = cuda::Dual<cuda::Accumulator<Config::kStepKeys>>;
  static constexpr int kHeadDim = Config::kHeadDim;
  static constexpr int kChunkSteps = cuda::chunk_rows(cuda::kDTypeOf<Element>) / Config::kStepKeys;

  __device__ __forceinline__ void run_tile() {
    for (bool is_first = true;; is_first = false) {
      run_chunk();
      cuda::TangentTotals totals = softmax_.finish(output_);
      if (!is_first) earlier_chunks().merge_into(output_, totals, params_.scale);
      if (flags_.has(StepFlags::kEndsTile)) return store_tile(totals);
      earlier_chunks().store(output_, totals);
    }
  }

  __device__ __forceinline__ void run_chunk() {
    output_ = {};
    softmax_ = {};
    first_step();
#pragma unroll 1
    for (int steps = 1; steps < kChunkSteps && !flags_.has(StepFlags::kEndsTile); ++steps) step();
    drain();
  }

  __device__ __forceinline__ void first_step() {
    Scores scores;
    shared_.key_pipeline.wait(key_state_);
    ping_pong().wait();
    start_scores(scores.primal);
    start_score_tangents(scores.tangent);
    ping_pong().signal();
    compute_weights(scores);
  }

  /// S' takes the registers of the previous step's weights, so it waits for their products. S covers the gap.
  __device__ __forceinline__ void step() {
    Scores scores;
    shared_.value_pipeline.wait(value_state_);
    shared_.key_pipeline.wait(key_state_);
    ping_pong().wait();
    start_output();
    start_scores(scores.primal);
    await_output<1>();
    start_score_tangents(scores.tangent);
    ping_pong().signal();
    compute_weights(scores);
  }

  __device__ __forceinline__ void drain() {
    shared_.value_pipeline.wait(value_state_);
    ping_pong().wait();
    start_output();
    ping_pong().signal();
    await_output<0>();
  }

  /// Issues S = Q K^T.
  __device__ __forceinline__ void start_scores(cuda::Accumulator<Config::kStepKeys>& scores) const {
    ptx::wgmma_fence();
    multiply_by_transpose<kHeadDim>(scores, queries().primal, keys().primal, false);
    ptx::wgmma_commit();
  }

  /// Issues S' = Q' K^T + Q K'^T.
  __device__ __forceinline__ void start_score_tangents(cuda::Accumulator<Config::kStepKeys>& tangents) const {
    ptx::wgmma_fence();
    multiply_by_transpose<kHeadDim>(tangents, queries().tangent, keys().primal, false);
    multiply_by_transpose<kHeadDim>(tangents, queries().primal, keys().tangent, true);
    ptx::wgmma_commit();
  }

  /// Issues O += P V and O' += P V' + P' V.
  __device__ __forceinline__ void start_output() {
    const auto values = parts_of(shared_.values[value_state_.stage][0]);
    ptx::pin(output_.primal.values);
    ptx::pin(output_.tangent.values);
    ptx::wgmma_fence();
    multiply_add(output_.primal, weights_.primal, values.primal);
    multiply_add(output_.tangent, weights_.primal, values.tangent);
    multiply_add(output_.tangent, weights_.tangent, values.primal);
    ptx::wgmma_commit();
  }

  template <int kPending>
  __device__ __forceinline__ void await_output() {
    await<kPending>(output_.primal);
    ptx::pin(output_.tangent.values);
    shared_.value_pipeline.release(value_state_);
  }

  __device__ __forceinline__ void compute_weights(Scores& scores) {
    flags_ = {cuda::uniform(shared_.step_infos[key_state_.stage].flags.bits)};
    await<0>(scores.primal);
    ptx::pin(scores.tangent.values);
    cuda::expose_overflow(scores.primal);
    if (flags_.has(StepFlags::kMasked)) {
      cuda::hide_scores(scores.primal, &shared_.masks[flags_.mask()][first_row()]);
      cuda::hide_tangents(scores);
    }
    shared_.key_pipeline.release(key_state_);
    if (auto state = PipelineState<1>::after(work_number_); flags_.has(StepFlags::kEndsTile))
      shared_.query_pipeline.release(state);

    scores.tangent.scale_rows({params_.logit_scale, params_.logit_scale});
    softmax_.rebase(scores, params_.scale, output_);
    weights_ = softmax_.exponentiate(scores, params_.scale);
  }

  __device__ __forceinline__ void store_tile(const cuda::TangentTotals& totals) {
    cuda::store_lse_tangent(params_.tangents, work(), first_row(), totals);
    cuda::tangent_epilogue<Element>(params_, work(), first_row(), params_.value_dim, output_, totals,
                                    shared_.warp_scratch[warp_].staging);
  }

  [[nodiscard]] __device__ auto& earlier_chunks() const {
    return static_cast<cuda::TangentPartial<kHeadDim>*>(params_.chunks)[blockIdx.x * kMathWarps + warp_];
  }

  [[nodiscard]] __device__ auto queries() const {
    return parts_of(shared_.queries, warp_ / kGroupWarps * kGroupRows);
  }
  [[nodiscard]] __device__ auto keys() const { return parts_of(shared_.keys[key_state_.stage][0]); }
  [[nodiscard]] __device__ const forward::WorkTile& work() const { return shared_.work(work_number_); }
  [[nodiscard]] __device__ PingPong ping_pong() const { return PingPong(warp_ / kGroupWarps); }
  [[nodiscard]] __device__ int first_row() const { return ptx::fresh(warp_) * kWarpRows; }

  const Params& params_;
  Shared<Config>& shared_;
  int warp_;
  std::uint32_t work_number_ = 0;
  PipelineState<Config::kKeyStages> key_state_;
  PipelineState<Config::kValueStages> value_state_;
  StepFlags flags_;  ///< Of the latest step.

  cuda::Dual<cuda::Operand<Element, Config::kStepKeys>> weights_;
  cuda::Dual<cuda::Accumulator<kHeadDim>> output_;
  cuda::TangentSoftmax<Element> softmax_;
};

}  // namespace braid::sm90::tangent
