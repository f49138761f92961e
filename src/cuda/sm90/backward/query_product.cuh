// The dQ warpgroup, which computes each step's dQ = dS K.
//
// This is the only product that sums over keys, so it needs dS from both consumer warpgroups. A separate
// warpgroup keeps those two from waiting for each other, and gives the tensor cores a third source of work.
#pragma once

#include "cuda/sm90/backward/shared.cuh"

namespace braid::sm90::backward {

template <typename Config>
class QueryProduct {
 public:
  /// `warp` is the index within the warpgroup.
  __device__ QueryProduct(const Params& params, Shared<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    PipelineState<1> key_state;
    shared_.for_each_work_tile([&](const WorkTile& /*work*/) {
      shared_.key_pipeline.wait(key_state);
      while (!cuda::any_lane(shared_.take_info(step_state_).flags.has(StepFlags::kEndsTile))) step();
      shared_.key_pipeline.release(key_state);
    });
  }

 private:
  using Scores = cuda::Accumulator<Config::kStepQueries>;

  /// Computes the transpose, dQ^T = K^T dS^T, 64 channels at a time.
  __device__ __forceinline__ void step() {
    shared_.exchange_pipeline.wait(exchange_state_);
#pragma unroll 1
    for (int channel = 0; channel < Config::kSliceChannels; channel += kBoxChannels) {
      Scores product;
      shared_.logit_gradients.multiply_transpose(product, shared_.keys,
                                                 params_.slice_start<Config>() + channel,
                                                 exchange_state_.stage * Config::kStepQueries);
      await<0>(product);
      if (channel + kBoxChannels >= Config::kSliceChannels)
        shared_.exchange_pipeline.release(exchange_state_);
      send_to_writer(product);
    }
  }

  /// Each store writes eight channels of four queries, which the swizzle spreads over all banks.
  __device__ void send_to_writer(const Scores& product) {
    constexpr int kFloatsToNextEight = cuda::kSwizzleRows * cuda::kBoxRowBytes / sizeof(float);
    ptx::Barrier& full = shared_.sum_pipeline.acquire(sum_state_);
    auto& tile = shared_.query_gradients[sum_state_.stage];
    const int query = Scores::first_column();
#pragma unroll
    for (int row = 0; row < cuda::kLaneRows; ++row) {
      const int channel = warp_ * kWarpRows + cuda::warp_row(row);
#pragma unroll
      for (int index = 0; index < Scores::kPerRow; ++index)
        (&tile.at(query + index % 2, channel))[index / 2 * kFloatsToNextEight] = product.at(row, index);
    }
    ptx::fence_async_proxy();
    arrive_as_warp(full);
    sum_state_.advance();
  }

  const Params& params_;
  Shared<Config>& shared_;
  int warp_;
  PipelineState<Config::kStepStages> step_state_;
  PipelineState<kExchanges> exchange_state_;
  PipelineState<Config::kSumStages> sum_state_;
};

}  // namespace braid::sm90::backward
