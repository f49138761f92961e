// The warp that adds each step's share of the queries' gradient to memory.
#pragma once

#include "cuda/sm90/backward/shared.cuh"
#include "plan/relay.h"

namespace braid::sm90::backward {

template <typename Config>
class SumWriter {
 public:
  __device__ SumWriter(const Params& params, Shared<Config>& shared) : params_(params), shared_(shared) {}

  __device__ void run() {
    shared_.for_each_assignment([&](const Assignment& assignment) {
      Relay relay(params_.posts, params_.plan, assignment.tile);
      for (;;) {
        const StepNote note = shared_.take_note(step_cursor_);
        if (cuda::any_lane(note.flags.has(StepFlags::kEndsTile))) break;
        add_step(assignment.tile.sample, note, relay);
      }
      if (is_ordered() && is_issuer()) relay.finish();
    });
    if (is_issuer()) ptx::tma_wait_for_writes();
  }

 private:
  using Relay = plan::Relay<cuda::DevicePosts>;

  /// TMA counts its writes by thread, so one lane does them all.
  __device__ static bool is_issuer() { return cuda::lane_index() == 0; }
  [[nodiscard]] __device__ bool is_ordered() const { return params_.posts != nullptr; }

  __device__ void add_step(int sample, const StepNote& note, Relay& relay) {
    const int position = params_.position_of(note.queries.head, note.queries.first);
    if (is_ordered() && is_issuer()) relay.enter(position, position + note.queries.count);
    __syncwarp();
#pragma unroll 1
    for (int channel = 0; channel < Config::kChannels; channel += kBoxChannels)
      add_channels({sample, note.queries.first, note.queries.head}, channel,
                   plan::Bits::first(kStepQueries) - note.seen);
    if (is_ordered() && is_issuer()) {
      ptx::tma_wait_for_writes();
      relay.leave(position + note.queries.count);
    }
  }

  /// TMA adds whole boxes. The `others`, which are not the step's, hold 0 times the keys, and a NaN there
  /// survives.
  __device__ void add_channels(Site site, int first_channel, const plan::Bits& others) {
    shared_.sum_ring.wait(sum_cursor_);
    auto& tile = shared_.query_gradients[sum_cursor_.stage];
    if (cuda::any_lane(others.any())) {
      tile.clear_rows(others);
      __syncwarp();
    }
    if (is_issuer()) {
      tile.add_to(params_.query_sums, site, first_channel);
      ptx::tma_wait_for_reads();
    }
    shared_.sum_ring.release(sum_cursor_);
  }

  const Params& params_;
  Shared<Config>& shared_;
  Cursor<kStepStages> step_cursor_;
  Cursor<kSumStages> sum_cursor_;
};

}  // namespace braid::sm90::backward
