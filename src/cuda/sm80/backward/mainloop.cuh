// The mainloop of the mma.sync backward kernel.
//
// Each warp keeps 16 rows of V in registers, and computes P and dS for those keys. Shared-memory reads are
// the bottleneck, so pairs of warps then exchange operands: one accumulates dK = dS^T Q for all their 32 keys
// and the other dV = P^T dO, and each reads only one of Q and dO. The next step's Q and dO are loaded during
// the dQ GEMM.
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
      if (cuda::any_lane(work().live.any()))
        Loader::for_each_step([&](int slot, int head) { step(slot, head); });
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

  __device__ __forceinline__ void step(int slot, int head) {
    const Step& step = shared_.shared_iterator.step(slot);
    const Step& next = shared_.shared_iterator.step(slot ^ 1);
    gradients_.template begin_step<kStepQueries>(params_, shared_.steps_begun, warp());
    await_fetches();
    if (warp() == 0) shared_.shared_iterator.post(slot ^ 1);
    if (Loader::own_query() == 0) ++shared_.steps_begun;

    Scores scores{};
    Scores weight_gradients{};
    if constexpr (Config::kSlices) {
      Loader::sum_over_slices(scores, weight_gradients, slot);
      if (params_.softcap.present())
        SoftmaxBackward::cap(scores, weight_gradients, params_.softcap, shared_.terms);
    } else {
      Loader::add_scores(scores, slot);
    }
    const Rounded weights = Loader::compute_weights(scores, step, head);
    if constexpr (!Config::kSlices) Loader::add_weight_gradients(weight_gradients, slot);
    const Rounded logit_gradients = SoftmaxBackward::differentiate(weight_gradients, weights, shared_.terms);
    share(logit_gradients, first_row());
    if constexpr (Config::kStages > 1) {
      share(weights, kTileKeys + first_row());
    } else if (work().is_wanted()) {
      if constexpr (Config::kSharesAllWeights) {
        share(weights, kTileKeys + first_row());
        ptx::sync_threads<2 * cuda::kWarpSize>(1 + warp() / 2);
        add_shared_tile_gradients(slot);
      } else {
        add_tile_gradients(weights, logit_gradients);
      }
    }

    if (runs_semaphore())
      shared_.semaphore.enter(params_.position_of(head, step.first), end_position(step, head));
    __syncthreads();
    Loader::fetch_step(slot ^ 1, Loader::first_slice());
    const QueryTerms terms = Loader::read_terms(next, head);
    if constexpr (Config::kStages > 1) {
#pragma unroll 1
      for (int turn = 0; turn < 2; ++turn) {
        if (cuda::any_lane(turn == (Config::kVariant == 1 ? 0 : warp() / (kKeyWarps / 2)))) {
          add_query_gradients(params_, shared_, step, head, warp());
        } else if (work().is_wanted()) {
          add_shared_tile_gradients(slot);
        }
      }
    } else {
      add_query_gradients(params_, shared_, step, head, warp());
    }
    Loader::post_terms(terms, slot ^ 1);
    if (params_.semaphores != nullptr) {
      const int end = end_position(step, head);
      __syncthreads();
      if (runs_semaphore()) shared_.semaphore.leave(end);
    }
  }

  __device__ void share(const Rounded& block, int row) const {
    const int lane = ptx::fresh_lane_index();
#pragma unroll
    for (int query = 0; query < kStepQueries; query += kDepth)
      shared_.exchange.store(block.fragments[query / kDepth], lane, row, query);
  }

  __device__ __forceinline__ void add_tile_gradients(const Rounded& weights, const Rounded& logit_gradients) {
    const int pair = warp() / 2;
    const int weights_row = kTileKeys + pair * cuda::kWarpRows;
    Rounded blocks[2] = {weights};
    if (sums_keys()) {
      share(weights, weights_row);
      blocks[0] = logit_gradients;
    }
    ptx::sync_threads<2 * cuda::kWarpSize>(1 + pair);
    const int lane = ptx::fresh_lane_index();
#pragma unroll
    for (int query = 0; query < kStepQueries; query += kDepth)
      blocks[1].fragments[query / kDepth] =
          shared_.exchange.load(lane, sums_keys() ? partner_row() : weights_row, query);
    multiply_add<Fast<Element>, kStepQueries>(
        gradients_.blocks, operand(blocks),
        operand<Side::kRight, Depth::kRows>(sums_keys() ? Loader::queries(0) : Loader::out_gradients(0)));
  }

  __device__ __forceinline__ void add_shared_tile_gradients(int slot) {
    const int first = (sums_keys() ? 0 : kTileKeys) + first_row();
    const int lane = ptx::fresh_lane_index();
    multiply_add<Fast<Element>, kStepQueries>(
        gradients_.blocks,
        [&](int row, int query) { return shared_.exchange.load(lane, first ^ row, query); },
        operand<Side::kRight, Depth::kRows>(sums_keys() ? Loader::queries(slot)
                                                        : Loader::out_gradients(slot)));
  }

  __device__ __forceinline__ void store_tile() {
    gradients_.template add_earlier_chunks<kStepQueries>(params_, shared_.steps_begun, warp());
    if (cuda::any_lane(work().split_tile >= 0) && !gradients_.reduce_splits(params_.split_q, work(), warp()))
      return;
    const auto tensor = sums_keys() ? GradientOf::kKeys : GradientOf::kValues;
    gradients_.store(params_, work(), {{tensor, first_row()}, {tensor, partner_row()}}, params_.first_channel,
                     shared_.stagings[warp()]);
  }

  [[nodiscard]] __device__ bool runs_semaphore() const {
    return params_.semaphores != nullptr && ptx::fresh_thread_index() == 0;
  }

  [[nodiscard]] __device__ int end_position(const Step& step, int head) const {
    return params_.position_of(head, step.first + min(step.remaining, kStepQueries));
  }

  [[nodiscard]] __device__ bool sums_keys() const { return warp() % 2 == 0; }
  [[nodiscard]] __device__ int partner_row() const { return first_row() ^ cuda::kWarpRows; }

  cuda::TileGradients<Element, kChannels> gradients_;
};

}  // namespace braid::sm80::backward
