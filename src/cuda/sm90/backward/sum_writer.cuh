// The warp that adds each step's dQ to the fp32 sums in global memory, by TMA reduce-add.
#pragma once

#include "cuda/sm90/backward/semaphore.cuh"
#include "cuda/sm90/backward/shared.cuh"

namespace braid::sm90::backward {

template <typename Config>
class SumWriter {
 public:
  __device__ SumWriter(const Params& params, Shared<Config>& shared) : params_(params), shared_(shared) {}

  __device__ void run() {
    shared_.for_each_work_tile([&](const WorkTile& work) {
      auto& [own, preceding] = shared_.semaphores_of(work);
      DqSemaphore semaphore({&own, &preceding});
      for (;;) {
        const StepInfo info = shared_.take_info(step_state_);
        if (cuda::any_lane(info.flags.has(StepFlags::kEndsTile))) break;
        add_step(work.tile.sample, info, semaphore);
      }
      if (is_ordered() && is_issuer()) {
        ptx::tma_wait_for_writes();
        semaphore.finish();
      }
    });
    if (is_issuer()) ptx::tma_wait_for_writes();
  }

 private:
  /// Bulk groups are tracked per thread, so one lane issues them all.
  __device__ static bool is_issuer() { return cuda::lane_index() == 0; }
  [[nodiscard]] __device__ bool is_ordered() const { return params_.semaphores != nullptr; }

  /// A step's additions are awaited only once the next step's info is taken. The query loader then never
  /// waits for them, and the semaphore skips the queries between the two steps.
  __device__ void add_step(int sample, const StepInfo& info, DqSemaphore& semaphore) {
    if (is_ordered() && is_issuer()) {
      const int position = params_.position_of(info.queries.head, info.queries.first);
      ptx::tma_wait_for_writes();
      semaphore.advance(position, position + info.queries.count);
    }
    __syncwarp();
#pragma unroll 1
    for (int channel = 0; channel < Config::kSliceChannels; channel += kBoxChannels)
      add_channels({sample, info.queries.first, info.queries.head}, params_.slice_start<Config>() + channel,
                   plan::Bits::first(Config::kStepQueries) - info.seen);
  }

  /// TMA adds whole boxes, so it includes the `others`, rows that are not among the step's visible queries.
  /// They hold 0 * K, which is NaN where K is, so they are zeroed.
  __device__ void add_channels(Site site, int first_channel, const plan::Bits& others) {
    shared_.sum_pipeline.wait(sum_state_);
    auto& tile = shared_.query_gradients[sum_state_.stage];
    if (cuda::any_lane(others.any())) {
      tile.clear_rows(others);
      __syncwarp();
    }
    if (is_issuer()) {
      tile.add_to(params_.query_sums, site, first_channel);
      ptx::tma_wait_for_reads();
    }
    shared_.sum_pipeline.release(sum_state_);
  }

  const Params& params_;
  Shared<Config>& shared_;
  PipelineState<Config::kStepStages> step_state_;
  PipelineState<Config::kSumStages> sum_state_;
};

}  // namespace braid::sm90::backward
