// The warp that walks the plan, and turns it into a stream of steps for the math warps.
#pragma once

#include "cuda/sm90/shared.cuh"

namespace braid::sm90 {

template <typename Config>
class KeyLoader {
 public:
  __device__ KeyLoader(const Params& params, Shared<Config>& shared) : params_(params), shared_(shared) {}

  __device__ void run() {
    if (params_.keys.is_uploaded()) acquire_maps();
    for (std::uint32_t turn = 0;; ++turn) {
      shared_.assignment_posted.wait(turn % 2);
      Assignment& assignment = shared_.assignment(turn);
      if (assignment.ends_work()) return;
      Cursor<1> cursor = query_cursor(turn);
      shared_.query_ring.release(cursor);

      Walk walk(params_.plan, assignment.row_cursors, assignment.place);
      if (walk.done()) send_empty_step(assignment);
      while (!walk.done()) {
        send_open_steps(assignment, walk.take_open_steps());
        send_step(assignment, walk);
      }
    }
  }

 private:
  __device__ void acquire_maps() const {
    for (int piece = 0; piece < params_.keys.size(); ++piece) {
      ptx::acquire_tensor_map(params_.keys[piece].k);
      ptx::acquire_tensor_map(params_.keys[piece].v);
    }
  }

  /// Most steps come this way. Every instruction here takes a slot from the math warps.
  __device__ void send_open_steps(const Assignment& assignment, plan::Span keys) {
    const KeySource& source = params_.keys[cuda::uniform(keys.piece)];
    Site site{cuda::uniform(assignment.tile.sample), cuda::uniform(keys.begin), cuda::uniform(assignment.key_head)};
#pragma unroll 1
    for (const int end = cuda::uniform(keys.end); site.row < end; site.row += kStepKeys) {
      fetch(source, site, {{common_flags()}}, shared_.value_ring.acquire(value_cursor_));
      value_cursor_.advance();
    }
  }

  /// All is worked out before the rings have room, while this warp would only wait.
  __device__ void send_step(const Assignment& assignment, Walk& walk) {
    const plan::Step step = walk.step();
    StepNote note{{common_flags()}, step.first_key, step.keys.size()};
    plan::Bits unseen{};
    if (cuda::any_lane(step.hides || step.keys.size() < kStepKeys)) {
      note.flags.bits |= StepFlags::kMasked;
      unseen = plan::Bits::first(step.keys.size()) - walk.describe(shared_.visible[value_cursor_.stage]);
    }
    if (step.dense) note.flags.bits |= StepFlags::kDense;
    walk.advance();
    if (walk.done()) note.flags.bits |= closing_flags(assignment);

    // A weight of 0 does not cancel a NaN, so values that no query sees are cleared before the math has them.
    // Beyond the piece, TMA brings zeros.
    __syncwarp();
    const bool clears = cuda::any_lane(unseen.any());
    ptx::Barrier& values_filled = shared_.value_ring.acquire(value_cursor_);
    fetch(params_.keys[step.keys.piece], {assignment.tile.sample, step.keys.begin, assignment.key_head}, note,
          clears ? shared_.values_landed : values_filled);
    if (clears) {
      shared_.values_landed.wait(landings_);
      landings_ ^= 1;
      shared_.values[value_cursor_.stage].clear_rows(unseen);
      arrive_as_warp(values_filled);
    }
    value_cursor_.advance();
  }

  __device__ void fetch(const KeySource& source, Site site, const StepNote& note, ptx::Barrier& values_landed) {
    ptx::Barrier& keys_filled = shared_.key_ring.acquire(key_cursor_);
    if (ptx::elect_one()) {
      shared_.notes[key_cursor_.stage] = note;
      shared_.keys[key_cursor_.stage].load(source.k, site, keys_filled);
      shared_.values[value_cursor_.stage].load(source.v, site, values_landed);
    }
    key_cursor_.advance();
  }

  /// A leg with no keys takes one step with every score hidden, so a tile with none gets 0 and -inf like any
  /// empty row. Stale keys do no harm.
  __device__ void send_empty_step(const Assignment& assignment) {
    ptx::Barrier& values_filled = shared_.value_ring.acquire(value_cursor_);
    ptx::Barrier& keys_filled = shared_.key_ring.acquire(key_cursor_);
    for (int row = cuda::lane_index(); row < kTileRows; row += cuda::kWarpSize) {
      shared_.visible[value_cursor_.stage][row] = {};
    }
    if (ptx::elect_one()) shared_.notes[key_cursor_.stage] = {{StepFlags::kMasked | closing_flags(assignment)}};
    shared_.values[value_cursor_.stage].clear_rows(plan::Bits::first(kStepKeys));
    arrive_as_warp(keys_filled);
    arrive_as_warp(values_filled);
    key_cursor_.advance();
    value_cursor_.advance();
  }

  [[nodiscard]] __device__ std::uint32_t common_flags() const { return params_.is_additive ? StepFlags::kScaled : 0U; }

  [[nodiscard]] __device__ std::uint32_t closing_flags(const Assignment& assignment) const {
    return StepFlags::kEndsLeg | (assignment.leg + 1 == params_.plan.legs.size() ? StepFlags::kEndsTile : 0U);
  }

  const Params& params_;
  Shared<Config>& shared_;
  Cursor<kKeyStages> key_cursor_;
  Cursor<kValueStages> value_cursor_;
  std::uint32_t landings_ = 0;  ///< At `values_landed`, modulo 2.
};

}  // namespace braid::sm90
