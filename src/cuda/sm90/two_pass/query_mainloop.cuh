// The consumer warps of the dQ kernel: two warpgroups in ping-pong, each with 64 of a tile's queries, whose
// Q, dO and dQ stay in registers.
//
// In its turn, a warpgroup issues dQ += dS K of step n - 1, and S = Q K^T and dP = dO V^T of step n. It
// computes dS = P * (dP - delta) in the other warpgroup's turn. One loop runs over the steps of all tiles.
#pragma once

#include "cuda/attention/mask.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/sm90/two_pass/query_loader.cuh"

namespace braid::sm90::two_pass {

template <typename Config>
class QueryMainloop {
 public:
  /// `warp` is the index among the consumer warps.
  __device__ QueryMainloop(const QueryKernelParams& params, QueryShared<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    if (!take_queries()) return;
    ping_pong().begin();
    first_step();
    while (!flags_.has(StepFlags::kEndsTile) || take_queries()) step();
    drain();
    ping_pong().end();
  }

 private:
  using Element = typename Config::Element;
  using StepFlags = forward::StepFlags;
  using KeyState = PipelineState<Config::kValueStages>;
  static constexpr int kChannels = Config::kChannels;
  static constexpr unsigned kChunkSteps = cuda::chunk_rows(cuda::kDTypeOf<Element>) / Config::kStepKeys;

  struct Scores {
    cuda::Accumulator<Config::kStepKeys> weights;    ///< S, and then P.
    cuda::Accumulator<Config::kStepKeys> gradients;  ///< dP, and then dS.
  };

  __device__ __forceinline__ void first_step() {
    Scores scores;
    await_operands(key_state_);
    ping_pong().wait();
    keys(key_state_).multiply_by_transpose(scores.weights, queries_);
    values().multiply_by_transpose(scores.gradients, out_gradients_);
    ping_pong().signal();
    differentiate(scores);
  }

  /// dP takes the registers of the previous step's dS, so it waits for that product. S covers the gap.
  __device__ __forceinline__ void step() {
    const bool is_new_tile = flags_.has(StepFlags::kEndsTile);
    Scores scores;
    ping_pong().wait();
    start_query_gradients();
    await_operands(key_state_.next());
    keys(key_state_.next()).multiply_by_transpose(scores.weights, queries_);
    await<1>(query_gradients_);
    values().multiply_by_transpose(scores.gradients, out_gradients_);
    ping_pong().signal();
    key_pipeline().release(key_state_);
    differentiate(scores);

    if (cuda::any_lane(is_new_tile || summed_steps_ == kChunkSteps)) [[unlikely]]
      add_to_sums(shared_.work(work_count_ - (is_new_tile ? 2 : 1)));
  }

  __device__ __forceinline__ void drain() {
    start_query_gradients();
    await<0>(query_gradients_);
    add_to_sums(shared_.work(work_count_ - 2));
  }

  /// Waits for the next work tile, and loads its operands into registers. Returns false if none is left.
  __device__ __forceinline__ bool take_queries() {
    auto state = PipelineState<1>::after(work_count_);
    shared_.query_pipeline.wait(state);
    if (shared_.work(work_count_++).ends_work()) return false;
    shared_.queries.load_rows(queries_, first_row());
    shared_.out_gradients.load_rows(out_gradients_, first_row());
#pragma unroll
    for (int row = 0; row < cuda::kLaneRows; ++row)
      terms_[row] = shared_.terms[first_row() + cuda::warp_row(row)];
    shared_.query_pipeline.release(state);
    return true;
  }

  __device__ void await_operands(KeyState at) {
    value_pipeline().wait(value_state_);
    key_pipeline().wait(at);
  }

  __device__ __forceinline__ void start_query_gradients() {
    keys(key_state_).multiply(query_gradients_, logit_gradients_, summed_steps_++ > 0);
  }

  /// P is computed while dP runs. As in one pass, no weight passes 1, though a rounded LSE can lie below a
  /// huge logit.
  __device__ __forceinline__ void differentiate(Scores& scores) {
    const StepFlags flags = shared_.step_infos[value_state_.stage].flags;
    await<1>(scores.weights);
    scores.weights.for_each([&](float& score, int row, int /*index*/) {
      score = ptx::exp2(ptx::min_or_nan(fmaf(score, params_.scale_log2, terms_[row].offset), 0));
    });
    ptx::pin(scores.weights.values);
    flags_ = {cuda::uniform(flags.bits)};
    hide(scores.weights);

    await<0>(scores.gradients);
    hide(scores.gradients);  // A weight of 0 does not cancel a NaN.
    value_pipeline().release(value_state_);
    scores.gradients.for_each([&](float& gradient, int row, int index) {
      gradient = (gradient - terms_[row].delta) * scores.weights.at(row, index);
    });
    logit_gradients_ = cuda::rounded<Element>(scores.gradients);
  }

  /// The branch also ends a basic block, to the top of which ptxas would hoist the wait for dP.
  __device__ __forceinline__ void hide(cuda::Accumulator<Config::kStepKeys>& scores) const {
    if (flags_.has(StepFlags::kMasked))
      cuda::hide_scores(scores, &shared_.masks[flags_.mask()][first_row()], 0);
  }

  /// Only this thread adds to its elements, so their order is fixed. Unlike loads, reductions need no wait.
  __device__ __forceinline__ void add_to_sums(const forward::WorkTile& work) {
    using Rows = cuda::Accumulator<kChannels>;
    const plan::Tile& tile = work.tile;
#pragma unroll
    for (int row = 0; row < cuda::kLaneRows; ++row) {
      const int query = first_row() + cuda::warp_row(row);
      const int channels = work.live.has(query) ? params_.head_dim : 0;
      float* const sums =
          params_.sums.at<float>({tile.sample, tile.first_query + query, tile.head}) + Rows::first_column();
#pragma unroll
      for (int index = 0; index < Rows::kPerRow; index += 2) {
        const int channel = Rows::column_offset(index);
        ptx::add_to_global_if(channel < channels, sums + channel,
                              {query_gradients_.at(row, index), query_gradients_.at(row, index + 1)});
      }
    }
    summed_steps_ = 0;
  }

  // The key loader has K and V exchanged.
  [[nodiscard]] __device__ const auto& keys(KeyState at) const { return shared_.values[at.stage][0]; }
  [[nodiscard]] __device__ const auto& values() const { return shared_.keys[value_state_.stage][0]; }
  [[nodiscard]] __device__ auto& key_pipeline() const { return shared_.value_pipeline; }
  [[nodiscard]] __device__ auto& value_pipeline() const { return shared_.key_pipeline; }

  [[nodiscard]] __device__ PingPong ping_pong() const { return PingPong(warp_ / kGroupWarps); }
  [[nodiscard]] __device__ int first_row() const { return ptx::fresh(warp_) * kWarpRows; }

  const QueryKernelParams& params_;
  QueryShared<Config>& shared_;
  int warp_;
  KeyState key_state_;  ///< Of the step whose dS is in `logit_gradients_`.
  PipelineState<Config::kKeyStages> value_state_;
  StepFlags flags_;  ///< Of the latest step.
  std::uint32_t work_count_ = 0;
  unsigned summed_steps_ = 0;  ///< Those in `query_gradients_`.

  RowTerms terms_[cuda::kLaneRows];
  cuda::Operand<Element, kChannels> queries_;
  cuda::Operand<Element, kChannels> out_gradients_;
  cuda::Operand<Element, Config::kStepKeys> logit_gradients_;
  cuda::Accumulator<kChannels> query_gradients_{};
};

}  // namespace braid::sm90::two_pass
