// The warp that adds each step's share of the queries' gradient to memory.
#pragma once

#include "cuda/sm90/backward/shared.cuh"
#include "plan/relay.h"

namespace braid::sm90::backward {

struct DevicePosts {
  __device__ static int read(const int* post, int old) {
    int value = old;
    while (value == old) value = ptx::load_acquire(post);
    ptx::fence_async_proxy_in_global();
    return value;
  }

  __device__ static void write(int* post, int value) {
    ptx::fence_async_proxy_in_global();
    ptx::store_release(post, value);
  }
};

template <typename Config>
class SumWriter {
 public:
  __device__ SumWriter(const Params& params, Shared<Config>& shared) : params_(params), shared_(shared) {}

  __device__ void run() {
    shared_.for_each_assignment([&](const Assignment& assignment) {
      Relay relay(params_.posts, params_.plan, assignment.tile);
      for (StepNote note = take_note(); !cuda::any_lane(note.flags.has(StepFlags::kEndsTile));
           note = take_note())
        add_step(assignment.tile.sample, note, relay);
      if (is_ordered() && is_issuer()) relay.finish();
    });
    if (is_issuer()) ptx::tma_wait_for_writes();
  }

 private:
  using Relay = plan::Relay<DevicePosts>;

  /// TMA counts its writes by thread, so one lane does them all.
  __device__ static bool is_issuer() { return cuda::lane_index() == 0; }
  [[nodiscard]] __device__ bool is_ordered() const { return params_.posts != nullptr; }

  __device__ StepNote take_note() {
    shared_.step_ring.wait(step_cursor_);
    const StepNote note = shared_.notes[step_cursor_.stage];
    shared_.step_ring.release(step_cursor_);
    return note;
  }

  __device__ void add_step(int sample, const StepNote& note, Relay& relay) {
    const int position = note.head % params_.heads_per_key_head * params_.query_count + note.first_query;
    if (is_ordered() && is_issuer()) relay.enter(position, position + note.queries);
    __syncwarp();
    shared_.sum_ring.wait(sum_cursor_);

    // TMA adds whole boxes. Rows that are not the step's hold 0 times the keys, which a NaN there would
    // survive.
    if (const plan::Bits others = plan::Bits::first(kStepQueries) - note.seen; cuda::any_lane(others.any())) {
      shared_.query_gradients.clear_rows(others);
      __syncwarp();
    }
    if (is_issuer()) {
      shared_.query_gradients.add_to(params_.query_sums, {sample, note.first_query, note.head});
      ptx::tma_wait_for_reads();
    }
    shared_.sum_ring.release(sum_cursor_);
    if (is_ordered() && is_issuer()) {
      ptx::tma_wait_for_writes();
      relay.leave(position + note.queries);
    }
  }

  const Params& params_;
  Shared<Config>& shared_;
  Cursor<kStepStages> step_cursor_;
  Cursor<1> sum_cursor_;
};

}  // namespace braid::sm90::backward
