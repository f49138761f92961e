// The warp that walks the plan, and turns it into a stream of blocks for the math warps.
#pragma once

#include "cuda/sm90/eight_bit/shared.cuh"

namespace braid::sm90::eight_bit {

template <typename Config>
class BlockLoader {
 public:
  __device__ BlockLoader(const Params& params, Shared<Config>& shared) : params_(params), shared_(shared) {}

  __device__ void run() {
    forward::for_each_assignment(params_, shared_, [&](const Assignment& assignment, Walk& walk) {
      if (walk.done()) send_empty_note();
      while (!walk.done()) send_stride(assignment, walk);
    });
  }

 private:
  using Walk = forward::Walk<Config>;

  __device__ void send_stride(const Assignment& assignment, Walk& walk) {
    const plan::Stride stride = walk.stride();
    const int skipped = stride.keys.begin % kBlockKeys;
    StepNote note{.flags = {stride.dense ? StepFlags::kDense : 0U},
                  .first_key = stride.first_key - skipped,
                  .keys = min(skipped + stride.keys.size(), kBlockKeys)};
    if (cuda::any_lane(stride.hides || stride.keys.size() < kBlockKeys)) add_mask(note, walk, skipped);
    __syncwarp();

    const int first = params_.first_blocks[stride.keys.piece] + stride.keys.begin / kBlockKeys;
    const Block* block = params_.keys.block(assignment.tile.sample, assignment.key_head, first);
#pragma unroll 1
    for (int left = cuda::uniform(stride.keys.size() / kBlockKeys); left > 1; --left, ++block)
      send(block, note);
    walk.move_past(stride);
    if (walk.done()) note.flags.bits |= StepFlags::kEndsLeg;
    send(block, note);
  }

  /// The walk counts from the step's first key, and the math warps from the block's.
  __device__ void add_mask(StepNote& note, Walk& walk, int skipped) {
    auto& rows = shared_.masks[mask_cursor_.stage];
    note.flags.bits |= StepFlags::kMasked | mask_cursor_.stage << StepFlags::kMaskShift;
    mask_cursor_.advance();
    walk.describe(rows);
    if (!cuda::any_lane(skipped > 0)) return;
#pragma unroll 1
    for (int row = cuda::lane_index(); row < kTileRows; row += cuda::kWarpSize)
      rows[row] = rows[row].moved(skipped);
  }

  __device__ void send(const Block* block, const StepNote& note) {
    ptx::Barrier& filled = shared_.ring.acquire(cursor_);
    if (ptx::elect_one()) {
      shared_.notes[cursor_.stage] = note;
      filled.arrive_expecting(kFetchedBytes);
      ptx::tma_load(&shared_.stages[cursor_.stage].block, block, kFetchedBytes, filled);
    }
    cursor_.advance();
  }

  __device__ void send_empty_note() {
    ptx::Barrier& filled = shared_.ring.acquire(cursor_);
    if (ptx::elect_one()) shared_.notes[cursor_.stage] = {};
    arrive_as_warp(filled);
    cursor_.advance();
  }

  const Params& params_;
  Shared<Config>& shared_;
  Cursor<kStages> cursor_;
  Cursor<Shared<Config>::kMasks> mask_cursor_;
};

}  // namespace braid::sm90::eight_bit
