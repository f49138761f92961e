// The warpgroup that makes each step's share of the queries' gradient.
//
// This is the one product that sums over the keys, so it needs the logits' gradients of both math warpgroups.
// Made here, it keeps them from waiting for each other, and gives the tensor cores a third source of work.
#pragma once

#include "cuda/sm90/backward/shared.cuh"

namespace braid::sm90::backward {

template <typename Config>
class QueryProduct {
 public:
  /// `warp` counts within the warpgroup.
  __device__ QueryProduct(Shared<Config>& shared, int warp) : shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    Cursor<1> key_cursor;
    shared_.for_each_assignment([&](const Assignment& /*assignment*/) {
      shared_.key_ring.wait(key_cursor);
      while (!cuda::any_lane(shared_.take_note(step_cursor_).flags.has(StepFlags::kEndsTile))) step();
      shared_.key_ring.release(key_cursor);
    });
  }

 private:
  /// The product is made transposed, with a row for each of 64 channels.
  __device__ __forceinline__ void step() {
    shared_.exchange_ring.wait(exchange_cursor_);
#pragma unroll 1
    for (int channel = 0; channel < Config::kChannels; channel += kBoxChannels) {
      Scores product;
      shared_.exchanges[exchange_cursor_.stage].logit_gradients.multiply_transpose(product, shared_.keys,
                                                                                   channel);
      await<0>(product);
      if (channel + kBoxChannels >= Config::kChannels) shared_.exchange_ring.release(exchange_cursor_);
      hand_over(product);
    }
  }

  /// Lanes write eight channels of four queries at a time, which the swizzle spreads over all banks.
  __device__ void hand_over(const Scores& product) {
    constexpr int kFloatsToNextEight = cuda::kSwizzleRows * cuda::kBoxRowBytes / sizeof(float);
    ptx::Barrier& filled = shared_.sum_ring.acquire(sum_cursor_);
    auto& tile = shared_.query_gradients[sum_cursor_.stage];
    const int query = Scores::first_column();
#pragma unroll
    for (int row = 0; row < cuda::kLaneRows; ++row) {
      const int channel = warp_ * kWarpRows + cuda::warp_row(row);
#pragma unroll
      for (int index = 0; index < Scores::kPerRow; ++index)
        (&tile.at(query + index % 2, channel))[index / 2 * kFloatsToNextEight] = product.at(row, index);
    }
    ptx::fence_async_proxy();
    arrive_as_warp(filled);
    sum_cursor_.advance();
  }

  Shared<Config>& shared_;
  int warp_;
  Cursor<kStepStages> step_cursor_;
  Cursor<kExchanges> exchange_cursor_;
  Cursor<kSumStages> sum_cursor_;
};

}  // namespace braid::sm90::backward
