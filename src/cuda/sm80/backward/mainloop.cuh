// The mainloop of the mma.sync backward kernel.
//
// Each warp computes P and dS for 16 keys. Shared-memory reads are the bottleneck, so pairs of warps then
// exchange operands: one accumulates dK = dS^T Q for all their 32 keys and the other dV = P^T dO, and each
// reads only one of Q and dO.
#pragma once

#include "cuda/attention/backward/gradients.cuh"
#include "cuda/sm80/backward/query_product.cuh"
#include "cuda/sm80/backward/tile_loader.cuh"

namespace braid::sm80::backward {

template <typename Config>
class Mainloop : TileLoader<Config> {
 public:
  __device__ Mainloop(const Params& params, Shared<Config>& shared) : Loader(params, shared) {}

  __device__ __forceinline__ void run() {
    for (; Loader::take_tile(); __syncthreads()) {
      gradients_.clear();
      if (cuda::any_lane(work().live.any())) Loader::for_each_head([&](int head) { run_steps(head); });
      if (runs_semaphore()) shared_.semaphore.finish();
      if (work().is_wanted()) store_tile();
    }
  }

 private:
  using Loader = TileLoader<Config>;
  using Loader::first_row, Loader::warp, Loader::work;
  using Loader::kChannels, Loader::kStepQueries, Loader::params_, Loader::shared_;
  using typename Loader::Element, typename Loader::Rounded, typename Loader::Scores,
      typename Loader::SoftmaxBackward;
  using GradientOf = cuda::GradientOf;
  static constexpr int kDepth = cuda::kFragmentDepth<Element>;

  __device__ __forceinline__ void run_steps(int head) {
    if constexpr (Config::kIsStaggered) {
      run_staggered(head);
    } else {
      for (int slot = 0; step(slot).exists(); slot ^= 1) run_step(slot, head);
    }
  }

  /// With one stage, the next Q and dO can be loaded only during the dQ GEMM.
  __device__ __forceinline__ void run_step(int slot, int head) {
    await_fetches();
    if (warp() == 0) shared_.shared_iterator.post(slot ^ 1);
    add_key_gradients(slot, head);
    if (runs_semaphore()) advance_semaphore(slot, slot, head);
    __syncthreads();
    Loader::fetch_step(slot ^ 1, Loader::first_slice());
    const QueryTerms terms = Loader::read_terms(slot ^ 1, head);
    add_query_gradients(params_, shared_, slot, head, warp());
    Loader::post_terms(terms, slot ^ 1);
  }

  /// With two stages, a step's dQ is made during the next step, which then needs only one barrier. Each warp
  /// scheduler has a warp that starts with that dQ and one that ends with it, so the two are out of phase.
  __device__ __forceinline__ void run_staggered(int head) {
    for (int slot = 0;; slot = after(slot, 1)) {
      await_fetches();
      Loader::fetch_step(after(slot, 1), 0);
      if (warp() == 0) shared_.shared_iterator.post(after(slot, 2));
      if (starts_with_queries()) {
        const QueryTerms terms = Loader::read_terms(after(slot, 1), head);
        add_earlier_query_gradients(slot, head);
        Loader::post_terms(terms, after(slot, 1));
      }
      if (step(slot).exists()) {
        add_key_gradients(slot, head);
        if (runs_semaphore())
          advance_semaphore(step(after(slot, -1)).remaining > 0 ? after(slot, -1) : slot, slot, head);
      }
      if (!starts_with_queries()) add_earlier_query_gradients(slot, head);
      if (!step(slot).exists()) return;
    }
  }

  __device__ __forceinline__ void add_earlier_query_gradients(int slot, int head) const {
    if (step(after(slot, -1)).exists()) add_query_gradients(params_, shared_, after(slot, -1), head, warp());
  }

  /// The slot of the step that is this many `steps` later.
  [[nodiscard]] __device__ static int after(int slot, int steps) {
    return (ptx::fresh(slot) + steps) & (Config::kSlots - 1);
  }

  [[nodiscard]] __device__ bool starts_with_queries() const { return warp() >= kKeyWarps / 2; }

  /// Makes S, dP, P and dS for this warp's keys, leaves dS in shared memory, and adds to dK or dV.
  __device__ __forceinline__ void add_key_gradients(int slot, int head) {
    unsigned& steps_begun = shared_.steps_begun[warp()];
    gradients_.template begin_step<kStepQueries>(params_, steps_begun, warp());
    __syncwarp();
    if (ptx::elect_one()) ++steps_begun;

    Scores scores{};
    Scores weight_gradients{};
    if constexpr (Config::kSlices) {
      Loader::sum_over_slices(scores, weight_gradients, slot);
      if (params_.softcap.present())
        SoftmaxBackward::cap(scores, weight_gradients, params_.softcap, Loader::terms(slot));
    } else {
      Loader::add_scores(scores, slot);
    }
    const Rounded weights = Loader::compute_weights(scores, slot, head);
    if constexpr (!Config::kSlices) Loader::add_weight_gradients(weight_gradients, slot);
    const Rounded logit_gradients =
        SoftmaxBackward::differentiate(weight_gradients, weights, Loader::terms(slot));
    share(logit_gradients, shared_.logit_gradients_row(slot) + first_row());
    if (!work().is_wanted()) return;
    if constexpr (Config::kSharesAllWeights) {
      add_shared_tile_gradients(weights, slot);
    } else {
      add_tile_gradients(weights, logit_gradients, slot);
    }
  }

  __device__ void share(const Rounded& block, int row) const {
    const int lane = ptx::fresh_lane_index();
#pragma unroll
    for (int query = 0; query < kStepQueries; query += kDepth)
      shared_.exchange.store(block.fragments[query / kDepth], lane, row, query);
  }

  __device__ __forceinline__ void add_tile_gradients(const Rounded& weights, const Rounded& logit_gradients,
                                                     int slot) {
    const int weights_row = kTileKeys + warp() / 2 * cuda::kWarpRows;
    Rounded blocks[2] = {weights};
    if (sums_keys()) {
      share(weights, weights_row);
      blocks[0] = logit_gradients;
    }
    sync_pair();
    const int lane = ptx::fresh_lane_index();
#pragma unroll
    for (int query = 0; query < kStepQueries; query += kDepth)
      blocks[1].fragments[query / kDepth] = shared_.exchange.load(
          lane, sums_keys() ? shared_.logit_gradients_row(slot) + partner_row() : weights_row, query);
    multiply_add<Fast<Element>, kStepQueries>(gradients_.blocks, operand(blocks), right_operand(slot));
  }

  __device__ __forceinline__ void add_shared_tile_gradients(const Rounded& weights, int slot) {
    share(weights, kTileKeys + first_row());
    sync_pair();
    const int first = (sums_keys() ? 0 : kTileKeys) + first_row();
    const int lane = ptx::fresh_lane_index();
    multiply_add<Fast<Element>, kStepQueries>(
        gradients_.blocks,
        [&](int row, int query) { return shared_.exchange.load(lane, first ^ row, query); },
        right_operand(slot));
  }

  /// Q for dK, or dO for dV.
  [[nodiscard]] __device__ auto right_operand(int slot) const {
    return operand<Side::kRight, Depth::kRows>(sums_keys() ? Loader::queries(slot)
                                                           : Loader::out_gradients(slot));
  }

  __device__ void sync_pair() const { ptx::sync_threads<2 * cuda::kWarpSize>(1 + warp() / 2); }

  __device__ __forceinline__ void store_tile() {
    if (!gradients_.template end_tile<kStepQueries>(params_, work(), shared_.steps_begun[warp()], warp()))
      return;
    const auto tensor = sums_keys() ? GradientOf::kKeys : GradientOf::kValues;
    gradients_.store(params_, work(), {{tensor, first_row()}, {tensor, partner_row()}}, params_.first_channel,
                     shared_.stagings[warp()]);
  }

  /// Warp 0 is busy with the iterator.
  [[nodiscard]] __device__ bool runs_semaphore() const {
    return params_.semaphores != nullptr && ptx::fresh_thread_index() == cuda::kWarpSize;
  }

  /// All steps before that in `first_slot` added to dQ before the latest barrier. Those up to `last_slot` may
  /// add after the next. So the semaphore needs no barrier of its own, and its fence finds no atomic of this
  /// warp in flight.
  __device__ void advance_semaphore(int first_slot, int last_slot, int head) const {
    const Step& last = step(last_slot);
    shared_.semaphore.advance(params_.position_of(head, step(first_slot).first),
                              params_.position_of(head, last.first + min(last.remaining, kStepQueries)));
  }

  [[nodiscard]] __device__ const Step& step(int slot) const { return shared_.shared_iterator.step(slot); }
  [[nodiscard]] __device__ bool sums_keys() const { return warp() % 2 == 0; }
  [[nodiscard]] __device__ int partner_row() const { return first_row() ^ cuda::kWarpRows; }

  cuda::TileGradients<Element, kChannels> gradients_;
};

}  // namespace braid::sm80::backward
