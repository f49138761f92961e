// The producer warp that claims tiles, iterates over their steps, and loads each step's Q and dO.
#pragma once

#include "cuda/sm90/backward/operands.cuh"
#include "cuda/sm90/backward/pair_loader.cuh"

namespace braid::sm90::backward {

/// Each kind of iterator has its own copy of the whole loop, since one with both would spill.
template <typename Config, bool kHasLists>
class QueryLoader {
 public:
  __device__ QueryLoader(const Params& params, Operands<Config>& shared)
      : params_(params), shared_(shared), loader_(shared.queries_landed) {}

  /// A tile is claimed only after all steps of the previous one are sent, which keeps the load balanced.
  __device__ void run() {
    if (params_.queries.is_uploaded()) acquire_maps();
    for (PipelineState<Operands<Config>::kWorkTiles> state;; state.advance()) {
      ptx::Barrier& posted = shared_.work_pipeline.acquire(state);
      WorkTile& work = shared_.work_tiles[state.stage];
      work.claim<typename Config::Element>(params_, params_.keys);
      arrive_as_warp(posted);
      if (work.ends_work()) return;
      if (cuda::any_lane(work.live.any()) && (Config::kComputesQueries || work.is_wanted())) send_tile(work);
      send_end();
    }
  }

 private:
  static constexpr int kStepQueries = Config::kStepQueries;

  __device__ void acquire_maps() const {
    for (int piece = 0; piece < params_.queries.size(); ++piece) {
      ptx::acquire_tensor_map(params_.queries[piece].q);
      ptx::acquire_tensor_map(params_.queries[piece].out_gradient);
    }
  }

  __device__ void send_tile(const WorkTile& work) {
    steps_to_skip_ = cuda::uniform(work.part);
    for (int member = 0; member < params_.heads_per_key_head; ++member) {
      plan::Tile tile = work.tile;
      tile.head = tile.head * params_.heads_per_key_head + member;
      auto iterator = begin_iteration(work, tile);
      while (!iterator.done()) send_run(work, cuda::uniform(tile.head), iterator);
    }
  }

  [[nodiscard]] __device__ auto begin_iteration(const WorkTile& work, const plan::Tile& tile) const {
    const plan::Plan& plan = params_.plan;
    if constexpr (kHasLists) {
      return plan::BlockIterator<cuda::WholeWarp, kTileRows, kStepQueries>(plan, tile, plan.shift_groups[0]);
    } else {
      return plan::StepIterator<cuda::WholeWarp, kTileRows, kStepQueries>(
          plan, shared_.row_cursors, tile, plan.shift_groups[0], [&](int row) { return work.live.has(row); });
    }
  }

  template <typename Iterator>
  __device__ void send_run(const WorkTile& work, int head, Iterator& iterator) {
    const plan::StepRun run = iterator.run();
    const int steps = cuda::uniform(ceil_div(run.keys.size(), kStepQueries));
    if (steps_to_skip_ < steps) {
      StepInfo info{.queries = {.count = min(run.keys.size(), kStepQueries), .head = head}};
      info.seen = plan::Bits::first(info.queries.count);
      if (cuda::any_lane(run.hides)) {
        // The oldest mask is free, since the newer ones belong to enough steps to fill the pipeline.
        info.seen = iterator.build_masks(shared_.masks[mask_state_.stage]);
        info.flags = {StepFlags::kMasked | cuda::uniform<std::uint32_t>(mask_state_.stage)
                                               << StepFlags::kMaskShift};
        mask_state_.advance();
      }
      if (cuda::any_lane((run.dense || params_.has_key_biases) && work.may_be_biased))
        info.flags.bits |= StepFlags::kDense;
      const QuerySource& source = params_.queries[cuda::uniform(run.keys.piece)];
      const int splits = cuda::uniform(work.split_tile < 0 ? 1 : params_.split_q.parts);
#pragma unroll 1
      for (; steps_to_skip_ < steps; steps_to_skip_ += splits) {
        const int offset = steps_to_skip_ * kStepQueries;
        info.queries.first = run.first_key + offset;
        send_step(source, {work.tile.sample, run.keys.begin + offset, head}, info);
      }
    }
    steps_to_skip_ -= steps;
    iterator.move_past(run);
  }

  /// Each query's LSE and delta are read before a stage is free, in otherwise idle time.
  __device__ void send_step(const QuerySource& source, Site site, const StepInfo& info) {
    constexpr int kWords = kStepQueries / plan::kWordBits;
    const int lane = ptx::fresh_lane_index();
    const QueryTerms* first = params_.terms_of(site.sample, site.head) + (info.queries.first + lane);
    QueryTerms terms[kWords];
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      if ((info.seen.words[word] >> lane & 1) != 0) terms[word] = first[word * plan::kWordBits];
    }

    ptx::Barrier& full = shared_.step_pipeline.acquire(state_);
    const int stage = state_.stage;
#pragma unroll
    for (int word = 0; word < kWords; ++word)
      shared_.terms[stage].set(word * plan::kWordBits + lane, terms[word]);
    if (ptx::elect_one()) shared_.step_infos[stage] = info;
    if (cuda::any_lane(terms[0].needs_remainder() || terms[kWords - 1].needs_remainder()) && ptx::elect_one())
      shared_.step_infos[stage].flags.bits |= StepFlags::kDense;
    __syncwarp();

    // TMA itself zero-fills rows beyond the end of the piece.
    loader_.load(shared_.queries[stage], source.q, shared_.out_gradients[stage], source.out_gradient, site,
                 plan::Bits::first(info.queries.count) - info.seen, full,
                 kHasLists && params_.streams_queries);
    state_.advance();
  }

  __device__ void send_end() {
    ptx::Barrier& full = shared_.step_pipeline.acquire(state_);
    if (ptx::elect_one()) shared_.step_infos[state_.stage].flags = {StepFlags::kEndsTile};
    arrive_as_warp(full);
    state_.advance();
  }

  const Params& params_;
  Operands<Config>& shared_;
  PairLoader loader_;
  PipelineState<Config::kStepStages> state_;
  PipelineState<Operands<Config>::kMasks> mask_state_;
  int steps_to_skip_ = 0;  ///< Under split-Q, these steps belong to other thread blocks.
};

template <typename Config>
__device__ void load_queries(const Params& params, Operands<Config>& shared) {
  if (params.plan.blocks.present()) return QueryLoader<Config, true>(params, shared).run();
  QueryLoader<Config, false>(params, shared).run();
}

}  // namespace braid::sm90::backward
