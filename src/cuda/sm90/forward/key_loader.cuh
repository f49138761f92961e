// The warp that walks the plan, and turns it into a stream of steps for the math warps.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/sm90/forward/shared.cuh"

namespace braid::sm90::forward {

template <typename Config>
class KeyLoader {
 public:
  __device__ KeyLoader(const Params& params, Shared<Config>& shared) : params_(params), shared_(shared) {}

  __device__ void run() {
    if (params_.keys.is_uploaded()) acquire_maps();
    prefetch_maps(0);
    for_each_assignment(params_, shared_, [&](const Assignment& assignment, Walk<Config>& walk) {
      if (walk.done()) send_empty_step(assignment);
      while (!walk.done()) send_stride(assignment, walk);
    });
  }

 private:
  static constexpr int kStepKeys = Config::kStepKeys;

  __device__ void acquire_maps() const {
    for (int piece = 0; piece < params_.keys.size(); ++piece) {
      ptx::acquire_tensor_map(params_.keys[piece].k);
      ptx::acquire_tensor_map(params_.keys[piece].v);
    }
  }

  __device__ void prefetch_maps(int piece) const {
    ptx::prefetch_tensor_map(params_.keys[cuda::uniform(piece)].k);
    ptx::prefetch_tensor_map(params_.keys[cuda::uniform(piece)].v);
  }

  /// Masks and the next stride are worked out before the rings have room, while this warp would only wait.
  __device__ void send_stride(const Assignment& assignment, Walk<Config>& walk) {
    const plan::Stride stride = walk.stride();
    StepNote note{.flags = {params_.changes_scores() ? StepFlags::kChanged : 0U},
                  .first_key = stride.first_key,
                  .keys = min(stride.keys.size(), kStepKeys)};
    if (stride.dense) note.flags.bits |= StepFlags::kDense;
    plan::Bits unseen{};
    if (cuda::any_lane(stride.hides || note.keys < kStepKeys))
      unseen = plan::Bits::first(note.keys) - walk.describe(take_mask(note));
    __syncwarp();
    cuda::follow_previous_kernel();

    if (params_.keys.is_uploaded()) prefetch_maps(min(stride.keys.piece + 1, params_.keys.size() - 1));

    // Nearly all steps leave from this loop, where every instruction takes a slot from the math warps.
    const KeySource& source = params_.keys[cuda::uniform(stride.keys.piece)];
    Site site{cuda::uniform(assignment.tile.sample), cuda::uniform(stride.keys.begin),
              cuda::uniform(assignment.key_head)};
#pragma unroll 1
    for (const int last = cuda::uniform(stride.keys.end - kStepKeys); site.row < last;
         site.row += kStepKeys) {
      fetch_keys(source, site, note);
      fetch_values(source, site, shared_.value_ring.acquire(value_cursor_));
      value_cursor_.advance();
    }

    walk.move_past(stride);
    if (walk.done()) note.flags.bits |= closing_flags(assignment);

    // A weight of 0 does not cancel a NaN, so values that no query sees are cleared before the math has them.
    // Beyond the piece, TMA brings zeros.
    const bool clears = cuda::any_lane(unseen.any());
    fetch_keys(source, site, note);
    ptx::Barrier& values_filled = shared_.value_ring.acquire(value_cursor_);
    fetch_values(source, site, clears ? shared_.values_landed : values_filled);
    if (clears) {
      shared_.values_landed.wait(landings_);
      landings_ ^= 1;
      shared_.values[value_cursor_.stage].clear_rows(unseen);
      arrive_as_warp(values_filled);
    }
    value_cursor_.advance();
  }

  __device__ void fetch_keys(const KeySource& source, Site site, const StepNote& note) {
    ptx::Barrier& filled = shared_.key_ring.acquire(key_cursor_);
    if (ptx::elect_one()) {
      shared_.notes[key_cursor_.stage] = note;
      load_tile<Config>(shared_.keys[key_cursor_.stage], source.k, site, filled, params_);
    }
    key_cursor_.advance();
  }

  __device__ void fetch_values(const KeySource& source, Site site, ptx::Barrier& landed) {
    if (ptx::elect_one())
      load_tile<Config>(shared_.values[value_cursor_.stage], source.v, site, landed, params_);
  }

  /// A leg with no keys takes one step with every score hidden, so a tile with none gets 0 and -inf like any
  /// empty row. Stale keys do no harm.
  __device__ void send_empty_step(const Assignment& assignment) {
    StepNote note{.flags = {closing_flags(assignment)}};
    auto& rows = take_mask(note);
    for (int row = cuda::lane_index(); row < kTileRows; row += cuda::kWarpSize) rows[row] = {};
    ptx::Barrier& values_filled = shared_.value_ring.acquire(value_cursor_);
    ptx::Barrier& keys_filled = shared_.key_ring.acquire(key_cursor_);
    if (ptx::elect_one()) shared_.notes[key_cursor_.stage] = note;
    shared_.values[value_cursor_.stage].clear_rows(plan::Bits::first(kStepKeys));
    arrive_as_warp(keys_filled);
    arrive_as_warp(values_filled);
    key_cursor_.advance();
    value_cursor_.advance();
  }

  /// The oldest mask is free: each of the others went out with a step, and those fill the ring of keys.
  __device__ auto& take_mask(StepNote& note) {
    note.flags.bits |= StepFlags::kMasked | mask_cursor_.stage << StepFlags::kMaskShift;
    mask_cursor_.advance();
    return shared_.masks[note.flags.mask()];
  }

  [[nodiscard]] __device__ std::uint32_t closing_flags(const Assignment& assignment) const {
    return StepFlags::kEndsLeg | (assignment.leg + 1 == params_.plan.legs.size() ? StepFlags::kEndsTile : 0U);
  }

  const Params& params_;
  Shared<Config>& shared_;
  Cursor<kKeyStages> key_cursor_;
  Cursor<Config::kValueStages> value_cursor_;
  Cursor<Shared<Config>::kMasks> mask_cursor_;
  std::uint32_t landings_ = 0;  ///< At `values_landed`, modulo 2.
};

}  // namespace braid::sm90::forward
