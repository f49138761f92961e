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
      if (work.rows.size() == 0) return;
      Cursor<1> cursor = query_cursor(tile);
      shared_.query_ring.release(cursor);

      // Each step is held back until the next is found, to know whether it is the last.
      const Site slice{.sample = work.sample, .head = work.head / params_.heads_per_key_head};
      plan::Span held{};
      plan_of(params_).for_each_step(work, kStepKeys, [&](plan::Span keys) {
        if (held.size() > 0) send_step(slice, held, {});
        held = keys;
      });
      send_step(slice, held, {StepFlags::kLast});
    }
  }

 private:
  __device__ void acquire_maps() const {
    for (int piece = 0; piece < params_.keys.size(); ++piece) {
      ptx::acquire_tensor_map(params_.keys[piece].k);
      ptx::acquire_tensor_map(params_.keys[piece].v);
    }
  }

  __device__ void send_step(Site site, plan::Span keys, StepFlags flags) {
    ptx::Barrier& values_filled = shared_.value_ring.acquire(value_cursor_);
    ptx::Barrier& keys_filled = shared_.key_ring.acquire(key_cursor_);
    if (keys.size() < kStepKeys) {
      flags.bits |= StepFlags::kMasked;
      for (int row = cuda::lane_index(); row < kTileRows; row += cuda::kWarpSize) {
        shared_.visible[key_cursor_.stage][row] = cuda::KeyBits::first(keys.size());
      }
    }

    // A tile with no keys takes one step with every score hidden, and so gets 0 and -inf like any empty row.
    // Stale keys do it no harm, but stale values would: 0 * NaN is NaN.
    if (keys.size() == 0) shared_.values[value_cursor_.stage].clear();

    __syncwarp();
    if (ptx::elect_one()) {
      shared_.flags[key_cursor_.stage] = flags;
      if (keys.size() == 0) {
        keys_filled.arrive();
        values_filled.arrive();
      } else {
        // The maps end where the piece does, so a short last step brings zeros and not what lies beyond.
        const KeySource& source = params_.keys[keys.piece];
        site.row = keys.begin;
        shared_.keys[key_cursor_.stage].load(source.k, site, keys_filled);
        shared_.values[value_cursor_.stage].load(source.v, site, values_filled);
      }
    }
    key_cursor_.advance();
    value_cursor_.advance();
  }

  const Params& params_;
  Shared<Config>& shared_;
  Cursor<kKeyStages> key_cursor_;
  Cursor<kValueStages> value_cursor_;
};

}  // namespace braid::sm90
