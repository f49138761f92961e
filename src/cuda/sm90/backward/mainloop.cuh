// The consumer warps: two warpgroups, each with 64 of a tile's keys, whose dK and dV stay in registers.
//
// A step computes S^T = K Q^T, P = exp(scale * S - LSE), dP^T = V dO^T, dS = P * (dP - delta), dV += P^T dO
// and dK += dS^T Q. The other registers hold P, rounded to 16 bits, and only one of S and dP.
#pragma once

#include "cuda/attention/backward/gradients.cuh"
#include "cuda/sm90/backward/shared.cuh"

namespace braid::sm90::backward {

template <typename Config>
class Mainloop {
 public:
  /// `warp` is the index among the consumer warps.
  __device__ Mainloop(const Params& params, Shared<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp), ping_pong_(group()) {}

  __device__ __forceinline__ void run() {
    ping_pong_.begin();
    shared_.for_each_work_tile([&](const WorkTile& work) {
      begin_tile(work);
      const bool is_wanted = work.is_wanted();
      unsigned steps = 0;
      for (await_step(step_state_); !flags_.has(StepFlags::kEndsTile);) {
        tile_.template begin_step<kStepQueries>(params_, steps++, warp_);
        const Operand weights = recompute_weights(work);
        if (is_wanted) {
          differentiate<Wanted::kAll>(weights);
        } else {
          differentiate<Wanted::kQueries>(weights);
        }
        shared_.step_pipeline.release(step_state_);
      }
      shared_.step_pipeline.release(step_state_);
      shared_.key_pipeline.release(key_state_);
      if (is_wanted) store_tile(work, steps);
    });
    ping_pong_.end();
  }

 private:
  using Element = typename Config::Element;
  static constexpr int kStepQueries = Config::kStepQueries;
  using SoftmaxBackward = cuda::SoftmaxBackward<Element, kStepQueries>;
  using Scores = typename SoftmaxBackward::Scores;
  using Operand = typename SoftmaxBackward::Rounded;

  /// Each case is compiled separately, since ptxas serialises wgmmas that are in flight where branches join.
  enum class Wanted : std::uint8_t { kAll, kQueries };

  /// Shared memory reads take hundreds of cycles while a wgmma runs, so the LSE offsets are read first.
  __device__ __forceinline__ Operand recompute_weights(const WorkTile& work) const {
    typename SoftmaxBackward::Numbers offsets;
    terms().offsets.read(offsets);
    Scores scores;
    ping_pong_.wait();
    shared_.queries[step_state_.stage].multiply_by_transpose(scores, shared_.keys, group_row());
    await<0>(scores);
    ping_pong_.signal();
    if (flags_.has(StepFlags::kDense)) {
      SoftmaxBackward::make_biased_exponents(scores, params_, terms(), work, first_row(),
                                             shared_.step_infos[step_state_.stage].queries);
    } else {
      SoftmaxBackward::make_exponents(scores, params_, offsets);
    }
    if (flags_.has(StepFlags::kMasked)) cuda::hide_scores(scores, &shared_.masks[flags_.mask()][first_row()]);
    softmax_.exponentiate(scores);
    return cuda::rounded<Element>(scores);
  }

  /// The computation of dS overlaps dV += P^T dO. Each wait for a barrier overlaps a product too.
  template <Wanted kWanted>
  __device__ __forceinline__ void differentiate(const Operand& weights) {
    constexpr bool kAll = kWanted == Wanted::kAll;
    const auto& out_gradients = shared_.out_gradients[step_state_.stage];
    Scores gradients;  // dP, and then dS.
    out_gradients.multiply_by_transpose(gradients, shared_.values, group_row());
    if constexpr (kAll) out_gradients.multiply(value_gradients(), weights, true, slice_start());
    ptx::Barrier& exchange_full = shared_.exchange_pipeline.acquire(exchange_state_);

    await<kAll ? 1 : 0>(gradients);
    const Operand logit_gradients = SoftmaxBackward::differentiate(gradients, weights, terms());
    send_logit_gradients(logit_gradients, exchange_full);

    if constexpr (kAll)
      shared_.queries[step_state_.stage].multiply(key_gradients(), logit_gradients, true, slice_start());
    await_step(step_state_.next());
    await<0>(key_gradients());
    ptx::pin(value_gradients().values);
  }

  __device__ void send_logit_gradients(const Operand& logit_gradients, ptx::Barrier& full) {
    const int lane = ptx::fresh_lane_index();
#pragma unroll
    for (int query = 0; query < kStepQueries; query += 16)
      shared_.logit_gradients.store(logit_gradients.fragments[query / 16], lane, first_row(),
                                    exchange_column() + query);
    ptx::fence_async_proxy();
    arrive_as_warp(full);
    exchange_state_.advance();
  }

  __device__ void await_step(PipelineState<Config::kStepStages> at) {
    shared_.step_pipeline.wait(at);
    flags_ = {cuda::uniform(shared_.step_infos[at.stage].flags.bits)};
  }

  __device__ void begin_tile(const WorkTile& work) {
    tile_.clear();
    softmax_.begin_tile(work, first_row());
    shared_.key_pipeline.wait(key_state_);
  }

  __device__ __forceinline__ void store_tile(const WorkTile& work, unsigned steps) {
    if (!tile_.template end_tile<kStepQueries>(params_, work, steps, warp_)) return;
    shared_.exchange_pipeline.acquire(exchange_state_);
    if constexpr (kStepQueries < kBoxChannels) shared_.exchange_pipeline.acquire(exchange_state_.next());
    tile_.store(params_, work,
                {{cuda::GradientOf::kKeys, first_row()}, {cuda::GradientOf::kValues, first_row()}},
                slice_start(), shared_.stagings[exchange_column() / kBoxChannels][warp_]);
  }

  __device__ auto& key_gradients() { return tile_.blocks[0]; }
  __device__ auto& value_gradients() { return tile_.blocks[1]; }
  [[nodiscard]] __device__ const auto& terms() const { return shared_.terms[step_state_.stage]; }
  [[nodiscard]] __device__ int slice_start() const { return params_.slice_start<Config>(); }
  [[nodiscard]] __device__ unsigned exchange_column() const { return exchange_state_.stage * kStepQueries; }
  [[nodiscard]] __device__ int first_row() const { return warp_ * kWarpRows; }
  [[nodiscard]] __device__ int group() const { return warp_ < kGroupWarps ? 0 : 1; }
  [[nodiscard]] __device__ int group_row() const { return group() * kGroupRows; }

  const Params& params_;
  Shared<Config>& shared_;
  int warp_;
  PingPong ping_pong_;
  PipelineState<1> key_state_;
  PipelineState<Config::kStepStages> step_state_;
  PipelineState<kExchanges> exchange_state_;
  StepFlags flags_;  ///< Of the latest step that was awaited.
  SoftmaxBackward softmax_;
  cuda::TileGradients<Element, Config::kSliceChannels> tile_;
};

}  // namespace braid::sm90::backward
