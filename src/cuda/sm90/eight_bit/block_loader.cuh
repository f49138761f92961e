// The producer warp. It iterates over the plan, and loads one quantised key block for each step.
#pragma once

#include "cuda/sm90/eight_bit/shared.cuh"

namespace braid::sm90::eight_bit {

template <typename Config>
class BlockLoader {
 public:
  __device__ BlockLoader(const Params& params, Shared<Config>& shared) : params_(params), shared_(shared) {}

  __device__ void run() {
    forward::for_each_work_tile(params_, shared_, [&](const WorkTile& work, auto iterator) {
      if (iterator.done()) send_empty_info();
      while (!iterator.done()) send_run(work, iterator);
    });
  }

 private:
  template <typename Iterator>
  __device__ void send_run(const WorkTile& work, Iterator& iterator) {
    const plan::StepRun run = iterator.run();
    const int skipped = run.keys.begin % kBlockKeys;
    StepInfo info{.flags = {run.dense ? StepFlags::kDense : 0U},
                  .first_key = run.first_key - skipped,
                  .keys = min(skipped + run.keys.size(), kBlockKeys)};
    if (cuda::any_lane(run.hides || run.keys.size() < kBlockKeys)) add_mask(info, iterator, skipped);
    __syncwarp();

    const int first = params_.first_blocks[run.keys.piece] + run.keys.begin / kBlockKeys;
    const quant::StoredBlock* block = params_.keys.block(work.tile.sample, work.key_head, first);
#pragma unroll 1
    for (int left = cuda::uniform(run.keys.size() / kBlockKeys); left > 1; --left, ++block) send(block, info);
    iterator.move_past(run);
    if (iterator.done()) info.flags.bits |= StepFlags::kEndsShiftGroup;
    send(block, info);
  }

  /// The iterator's mask starts at the step's first key, so it is shifted to start at the key block's.
  template <typename Iterator>
  __device__ void add_mask(StepInfo& info, Iterator& iterator, int skipped) {
    auto& rows = shared_.masks[mask_state_.stage];
    info.flags.bits |= StepFlags::kMasked | mask_state_.stage << StepFlags::kMaskShift;
    mask_state_.advance();
    iterator.build_masks(rows);
    if (!cuda::any_lane(skipped > 0)) return;
#pragma unroll 1
    for (int row = cuda::lane_index(); row < kTileRows; row += cuda::kWarpSize)
      rows[row] = rows[row].moved(skipped);
  }

  __device__ void send(const quant::StoredBlock* block, const StepInfo& info) {
    ptx::Barrier& full = shared_.pipeline.acquire(state_);
    if (ptx::elect_one()) {
      shared_.step_infos[state_.stage] = info;
      full.arrive_expecting(quant::kFetchedBytes);
      ptx::tma_load(&shared_.stages[state_.stage].block, block, quant::kFetchedBytes, full);
    }
    state_.advance();
  }

  __device__ void send_empty_info() {
    ptx::Barrier& full = shared_.pipeline.acquire(state_);
    if (ptx::elect_one()) shared_.step_infos[state_.stage] = {};
    arrive_as_warp(full);
    state_.advance();
  }

  const Params& params_;
  Shared<Config>& shared_;
  PipelineState<kStages> state_;
  PipelineState<Shared<Config>::kMasks> mask_state_;
};

}  // namespace braid::sm90::eight_bit
