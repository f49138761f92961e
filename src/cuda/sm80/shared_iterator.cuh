// A step iterator that a whole thread block shares.
//
// There is no producer warp, and no warp has the registers for an iterator. So its state lives in shared
// memory, and warp 0 posts each step while the thread block works on the previous one.
#pragma once

#include "cuda/sm80/attention.h"
#include "cuda/tile/swizzled_tile.cuh"
#include "cuda/tile/thread_group.cuh"
#include "plan/block_iterator.h"

namespace braid::sm80 {

struct Step {
  static constexpr int kNoMask = -1;

  plan::Bits seen;  ///< The rows to fetch.
  cuda::RowSource sources[2];
  int first;      ///< Numbered through all the pieces.
  int remaining;  ///< The rows from this step to the end of its run of steps. 0 after the last step.
  int mask;
  bool dense;

  [[nodiscard]] __device__ bool exists() const { return cuda::any_lane(remaining > 0); }
  [[nodiscard]] __device__ bool is_masked() const { return cuda::any_lane(mask != kNoMask); }
  [[nodiscard]] __device__ bool is_dense() const { return cuda::any_lane(dense); }
};

/// What an iterator iterates over.
struct IteratorSource {
  const plan::Plan* plan;
  const RowPair* pieces;
  int sample;
  int head;

  /// Under split-Q, each thread block takes one of every `parts` steps.
  int part = 0;
  int parts = 1;
};

/// Steps take kSlots slots in turn. Barriers must separate a slot's last read from its next `post`, and
/// that from its first read. In the forward pass (Side::kQueries), a partial step also has a mask.
template <typename Element, plan::Side kSide, int kTileRows, int kStepRows, int kSlots = 2,
          plan::StepEnd kStepEnd = plan::StepEnd::kWhenFull>
class SharedIterator {
 public:
  [[nodiscard]] __device__ const Step& step(int slot) const { return steps_[slot]; }
  [[nodiscard]] __device__ const plan::Bits* mask_of(const Step& step, int row) const {
    return &masks_[step.mask][row];
  }

  __device__ void make_dense(int slot) { steps_[slot].dense = true; }
  __device__ void make_empty(int slot) { steps_[slot].remaining = 0; }

  /// Posts the first step in slot 0. One warp calls this and `post`.
  __device__ void begin(const IteratorSource& source, const plan::Tile& tile,
                        const plan::ShiftGroup& shift_group, const plan::Bits& live) {
    plan::visit_iterator<cuda::WholeWarp, kStepRows, kStepEnd>(
        *source.plan, cursors_, tile, shift_group, [&](int row) { return live.has(row); },
        [&](const auto& iterator) {
          if (ptx::elect_one()) saved_.save(iterator.state());
        });
    if (ptx::elect_one()) {
      source_ = source;
      next_mask_ = 0;
    }
    __syncwarp();
    post_run(steps_[0], source.part);
  }

  __device__ void post(int slot) {
    Step step = steps_[kSlots == 2 ? slot ^ 1 : (slot == 0 ? kSlots : slot) - 1];
    const int parts = kSide == plan::Side::kKeys ? source_.parts : 1;
    if (cuda::any_lane(step.remaining <= parts * kStepRows))
      return post_run(steps_[slot], parts - ceil_div(step.remaining, kStepRows));
    advance(step, parts);
    if (kSide == plan::Side::kKeys)
      step.dense = false;  // A dense run is one step, so this came from `make_dense`.
    if (ptx::elect_one()) steps_[slot] = step;
  }

 private:
  using StepIterator = plan::StepIterator<cuda::WholeWarp, kTileRows, kStepRows, kStepEnd>;
  using BlockIterator = plan::BlockIterator<cuda::WholeWarp, kTileRows, kStepRows>;

  __device__ static void advance(Step& step, int steps) {
    const int rows = steps * kStepRows;
    step.first += rows;
    step.remaining -= rows;
#pragma unroll
    for (cuda::RowSource& source : step.sources) source.first += rows * source.row_bytes;
  }

  /// Moves the start of a masked step back to the grid, with these rows hidden.
  __device__ void extend_back(Step& step, int rows) {
    if (!cuda::any_lane(rows > 0)) return;
    step.first -= rows;
    step.remaining += rows;
    step.sources[0].first -= rows * step.sources[0].row_bytes;
#pragma unroll 1
    for (int row = cuda::WholeWarp::rank(); row < kTileRows; row += cuda::kWarpSize)
      masks_[step.mask][row] = masks_[step.mask][row].moved(rows);
  }

  /// Posts the step `skipped` steps into the coming runs. It is large and rarely runs, so it is not inlined.
  __device__ __noinline__ void post_run(Step& posted, int skipped) {
    const plan::Plan& plan = *source_.plan;
    if (cuda::any_lane(plan.blocks.present()))
      return post_run(posted, skipped, BlockIterator(plan, saved_.blocks));
    post_run(posted, skipped, StepIterator(plan, cursors_, saved_.ranges));
  }

  template <typename Iterator>
  __device__ __forceinline__ void post_run(Step& posted, int skipped, Iterator iterator) {
    Step step{};
    while (step.remaining == 0 && !iterator.done()) {
      const plan::StepRun run = iterator.run();
      const int steps = ceil_div(run.keys.size(), kStepRows);
      if (cuda::any_lane(skipped < steps)) {
        step = describe(iterator, run);
        if constexpr (kStepEnd == plan::StepEnd::kOnGrid) extend_back(step, run.keys.begin % kStepRows);
        advance(step, skipped);
      }
      skipped -= steps;
      iterator.move_past(run);
    }
    __syncwarp();
    if (ptx::elect_one()) {
      posted = step;
      saved_.save(iterator.state());
      if (step.mask != Step::kNoMask) next_mask_ = (next_mask_ + 1) % kSlots;
    }
    __syncwarp();
  }

  template <typename Iterator>
  __device__ Step describe(Iterator& iterator, const plan::StepRun& run) {
    const int rows = min(run.keys.size(), kStepRows);
    const bool is_masked = cuda::any_lane(run.hides || (kSide == plan::Side::kQueries && rows < kStepRows));
    const RowPair& piece = source_.pieces[run.keys.piece];
    const Site site{source_.sample, run.keys.begin, source_.head};
    return {.seen = is_masked ? iterator.build_masks(masks_[next_mask_]) : plan::Bits::first(rows),
            .sources = {cuda::RowSource::of<Element>(piece.first, site),
                        cuda::RowSource::of<Element>(piece.second, site)},
            .first = run.first_key,
            .remaining = run.keys.size(),
            .mask = is_masked ? next_mask_ : Step::kNoMask,
            .dense = run.dense};
  }

  Step steps_[kSlots];
  plan::Bits masks_[kSlots][kTileRows];
  plan::RowCursor cursors_[kTileRows];
  plan::SavedIterator saved_;
  IteratorSource source_;
  int next_mask_;
};

}  // namespace braid::sm80
