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
    for (std::uint32_t tile = 0;; ++tile) {
      shared_.assignment_posted.wait(tile % 2);
      const plan::Work work = shared_.assignment(tile).work;
      if (work.rows.size() == 0) break;

      const int head = work.head / params_.heads_per_key_head;
      StepFlags flags{StepFlags::kNewTile};
      plan_of(params_).for_each_step(work, kStepKeys, [&](plan::Span keys) {
        send_step(params_.keys[keys.piece], {work.sample, keys.begin, head}, keys.size(), flags);
        flags = {};
      });
      if (flags.has(StepFlags::kNewTile)) send_blank_step();
    }
    arrive_as_warp(open_step({StepFlags::kEnd}, kStepKeys));
  }

 private:
  __device__ void acquire_maps() const {
    for (int piece = 0; piece < params_.keys.size(); ++piece) {
      ptx::acquire_tensor_map(params_.keys[piece].k);
      ptx::acquire_tensor_map(params_.keys[piece].v);
    }
  }

  /// Waits for a stage of keys and describes the step there. Returns the barrier that publishes it.
  __device__ ptx::Barrier& open_step(StepFlags flags, int key_count) {
    ptx::Barrier& filled = shared_.key_ring.acquire(key_cursor_);
    if (key_count < kStepKeys) {
      flags.bits |= StepFlags::kMasked;
      for (int row = cuda::lane_index(); row < kTileRows; row += cuda::kWarpSize) {
        shared_.visible[key_cursor_.stage][row] = cuda::KeyBits::first(key_count);
      }
    }
    if (cuda::lane_index() == 0) shared_.flags[key_cursor_.stage] = flags;
    __syncwarp();
    return filled;
  }

  /// The maps end where the piece does, so a short last step brings zeros and not what lies beyond.
  __device__ void send_step(const KeySource& source, Site site, int key_count, StepFlags flags) {
    ptx::Barrier& keys_filled = open_step(flags, key_count);
    if (ptx::elect_one()) shared_.keys[key_cursor_.stage].load(source.k, site, keys_filled);
    ptx::Barrier& values_filled = shared_.value_ring.acquire(value_cursor_);
    if (ptx::elect_one()) shared_.values[value_cursor_.stage].load(source.v, site, values_filled);
    advance();
  }

  /// A tile with no keys takes one step with every score hidden, and so gets 0 and -inf like any empty row.
  /// Stale keys do no harm, but stale values would: 0 * NaN is NaN.
  __device__ void send_blank_step() {
    arrive_as_warp(open_step({StepFlags::kNewTile}, 0));
    ptx::Barrier& values_filled = shared_.value_ring.acquire(value_cursor_);
    shared_.values[value_cursor_.stage].clear();
    arrive_as_warp(values_filled);
    advance();
  }

  __device__ void advance() {
    key_cursor_.advance();
    value_cursor_.advance();
  }

  const Params& params_;
  Shared<Config>& shared_;
  Cursor<kKeyStages> key_cursor_;
  Cursor<kValueStages> value_cursor_;
};

}  // namespace braid::sm90
