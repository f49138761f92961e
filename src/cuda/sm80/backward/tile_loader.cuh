// What the mma.sync kernels for the gradients and for a mask's gradient share: their loads, and S, dP and P.
#pragma once

#include "cuda/attention/backward/weights.cuh"
#include "cuda/sm80/backward/shared.cuh"
#include "cuda/sm80/fetch.cuh"
#include "cuda/sm80/product.cuh"

namespace braid::sm80::backward {

/// A base of both mainloops. All threads call its methods.
template <typename Config>
class TileLoader {
 protected:
  using Element = typename Config::Element;
  static constexpr int kChannels = Config::kChannels;
  static constexpr int kStepQueries = Config::kStepQueries;
  using SoftmaxBackward = cuda::SoftmaxBackward<Element, kStepQueries>;
  using Scores = typename SoftmaxBackward::Scores;
  using Rounded = typename SoftmaxBackward::Rounded;

  __device__ TileLoader(const Params& params, Shared<Config>& shared)
      : params_(params), shared_(shared), warp_(cuda::warp_index()) {}

  /// Returns false if no tile is left.
  __device__ __forceinline__ bool take_tile() const {
    if (warp() == 0) claim_tile();
    __syncthreads();
    return !work().ends_work();
  }

  /// Calls `visit(query head)` for each head that shares the tile. Its first step is then in slot 0, and that
  /// step's terms and first slices of Q and dO are on their way.
  template <typename Visit>
  __device__ __forceinline__ void for_each_head(Visit visit) {
    if (slice_count() == 1) fetch_keys_and_values(0);
    int head = cuda::uniform(work().tile.head) * params_.heads_per_key_head;
    for (; head < (cuda::uniform(work().tile.head) + 1) * params_.heads_per_key_head; ++head) {
      if (warp() == 0) begin_iteration(head);
      __syncthreads();
      fetch_step(0, first_slice());
      post_terms(read_terms(0, head), 0);
      visit(head);
      await_fetches();
    }
  }

  __device__ __forceinline__ void add_scores(Scores& scores, int slot) const {
    multiply_add<Exact<Element>, kChannels>(scores,
                                            operand<Side::kLeft, Depth::kChannels>(shared_.keys, first_row()),
                                            operand<Side::kRight, Depth::kChannels>(queries(slot)));
  }

  __device__ __forceinline__ void add_weight_gradients(Scores& gradients, int slot) const {
    multiply_add<Fast<Element>, kChannels>(gradients, values(),
                                           operand<Side::kRight, Depth::kChannels>(out_gradients(slot)));
  }

  /// Accumulates S and dP. This launch's slice comes last, so it stays loaded for the dQ, dK and dV GEMMs.
  __device__ __forceinline__ void sum_over_slices(Scores& scores, Scores& weight_gradients, int slot) {
#pragma unroll 1
    for (int channel = first_slice();;) {
      if (slice_count() > 1) {
        fetch_keys_and_values(channel);
        await_fetches();
      }
      add_scores(scores, slot);
      add_weight_gradients(weight_gradients, slot);
      if (channel == params_.first_channel) return;
      channel = slice_after(channel);
      __syncthreads();
      fetch_step(slot, channel);
    }
  }

  /// Returns P rounded, and leaves it unrounded in `scores`.
  __device__ __forceinline__ Rounded compute_weights(Scores& scores, int slot, int head) const {
    const Step& step = shared_.shared_iterator.step(slot);
    if (step.is_dense()) {
      SoftmaxBackward::make_biased_exponents(scores, params_, terms(slot), work(), first_row(),
                                             {step.first, min(step.remaining, kStepQueries), head});
    } else {
      typename SoftmaxBackward::Numbers offsets;
      terms(slot).offsets.read(offsets);
      SoftmaxBackward::make_exponents(scores, params_, offsets);
    }
    if (step.is_masked()) cuda::hide_scores(scores, shared_.shared_iterator.mask_of(step, first_row()));
    SoftmaxBackward softmax;
    softmax.begin_tile(work(), first_row());  // No warp has the registers to keep this between steps.
    softmax.exponentiate(scores);
    return cuda::rounded<Element>(scores);
  }

  __device__ void fetch_step(int slot, int channel) const {
    const Step& step = shared_.shared_iterator.step(slot);
    fetch<kKeyWarps>(queries(slot), step.sources[0], step.seen, {channel, params_.head_dim});
    fetch<kKeyWarps>(out_gradients(slot), step.sources[1], step.seen, {channel, params_.value_dim});
  }

  [[nodiscard]] __device__ auto& terms(int slot) const { return shared_.terms[stage_of(slot)]; }
  [[nodiscard]] __device__ auto& queries(int slot) const { return shared_.queries[stage_of(slot)]; }
  [[nodiscard]] __device__ auto& out_gradients(int slot) const {
    return shared_.out_gradients[stage_of(slot)];
  }

  /// Each of the last threads loads one query's LSE and delta, since warp 0 is busy with the iterator.
  [[nodiscard]] __device__ static unsigned own_query() {
    return kKeyWarps * cuda::kWarpSize - 1 - ptx::fresh_thread_index();
  }

  [[nodiscard]] __device__ QueryTerms read_terms(int slot, int head) const {
    const Step& step = shared_.shared_iterator.step(slot);
    if (own_query() >= kStepQueries || !step.seen.has(own_query())) return {};
    return params_.terms_of(work().tile.sample, head)[step.first + own_query()];
  }

  __device__ void post_terms(const QueryTerms& own, int slot) const {
    if (own.needs_remainder()) shared_.shared_iterator.make_dense(slot);
    if (own_query() < kStepQueries) terms(slot).set(own_query(), own);
  }

  // A slice is identified by its first channel.
  [[nodiscard]] __device__ int first_slice() const {
    return Config::kSlices ? slice_after(params_.first_channel) : 0;
  }

  /// A sliced or staggered kernel has no registers for values derived from the warp index, so `fresh`
  /// recomputes them.
  [[nodiscard]] __device__ int warp() const {
    const int warp = Config::kSlices || Config::kIsStaggered ? ptx::fresh(warp_) : warp_;
    __builtin_assume(warp >= 0 && warp < kKeyWarps);
    return warp;
  }

  [[nodiscard]] __device__ int first_row() const { return warp() * cuda::kWarpRows; }
  [[nodiscard]] __device__ const cuda::KeyWorkTile& work() const { return shared_.work; }

  const Params& params_;
  Shared<Config>& shared_;

 private:
  __device__ void claim_tile() const {
    cuda::KeyWorkTile& taken = shared_.work;
    taken.claim<Element>(params_, params_.keys);
    if (!ptx::elect_one()) return;
    const RowPair& rows = params_.keys[taken.tile.rows.piece].rows;
    shared_.key_rows = cuda::RowSource::of<Element>(rows.first, taken.tile.first_site());
    shared_.value_rows = cuda::RowSource::of<Element>(rows.second, taken.tile.first_site());
    for (unsigned& steps : shared_.steps_begun) steps = 0;
    if (params_.semaphores != nullptr)
      shared_.semaphore = DqSemaphore(taken.semaphores(params_), params_.semaphore_granularity);
  }

  __device__ void begin_iteration(int head) const {
    plan::Tile tile = work().tile;
    tile.head = head;
    const int parts = work().split_tile < 0 ? 1 : params_.split_q.parts;
    shared_.shared_iterator.begin(
        {&params_.plan, params_.queries.data(), tile.sample, head, work().part, parts}, tile,
        params_.plan.shift_groups[0], work().live);
    if constexpr (Config::kIsStaggered) {
      __syncwarp();
      shared_.shared_iterator.post(1);
      shared_.shared_iterator.make_empty(Config::kSlots - 1);
    }
  }

  __device__ __forceinline__ void fetch_keys_and_values(int channel) {
    fetch<kKeyWarps>(shared_.keys, shared_.key_rows, work().live, {channel, params_.head_dim});
    const Slice slice{channel, params_.value_dim};
    if constexpr (Config::kHoldsValues) {
      values_ = read_operand<Element, kChannels>(shared_.value_rows, work().live, first_row(), slice);
    } else {
      fetch<kKeyWarps>(shared_.values, shared_.value_rows, work().live, slice);
    }
  }

  [[nodiscard]] __device__ auto values() const {
    if constexpr (Config::kHoldsValues) {
      return operand(&values_);
    } else {
      return operand<Side::kLeft, Depth::kChannels>(shared_.values, first_row());
    }
  }

  [[nodiscard]] __device__ static int stage_of(int slot) { return slot & (Config::kStages - 1); }

  [[nodiscard]] __device__ int slice_count() const {
    return Config::kSlices ? ceil_div(max(params_.head_dim, params_.value_dim), kChannels) : 1;
  }

  [[nodiscard]] __device__ int slice_after(int channel) const {
    return channel + kChannels < slice_count() * kChannels ? channel + kChannels : 0;
  }

  int warp_;
  cuda::Operand<Element, kChannels> values_;
};

}  // namespace braid::sm80::backward
