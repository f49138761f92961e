// A step's dQ += dS K. This is the only GEMM that reduces over the keys, so the warps partition it by
// channels and queries instead.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/sm80/backward/shared.cuh"
#include "cuda/sm80/product.cuh"

namespace braid::sm80::backward {

/// Computes dQ^T, so that eight lanes hold adjacent channels and their atomics cover whole 32-byte sectors.
template <typename Config>
__device__ __forceinline__ void add_query_gradients(const Params& params, Shared<Config>& shared, int slot,
                                                    int head, int warp) {
  constexpr int kChannelWarps = Config::kChannels % 64 == 0 ? 4 : 2;
  constexpr int kPitch = kChannelWarps * cuda::kWarpRows;
  constexpr int kBlocks = Config::kChannels / kPitch;
  constexpr int kQueries = Config::kStepQueries / (kKeyWarps / kChannelWarps);
  using Product = cuda::Accumulator<kQueries>;

  const Step& step = shared.shared_iterator.step(slot);
  const int first_channel = warp % kChannelWarps * cuda::kWarpRows;
  const int first_query = warp / kChannelWarps * kQueries;
  Product products[kBlocks]{};
  multiply_add<Fast<typename Config::Element>, kTileKeys, kPitch>(
      products, operand<Side::kLeft, Depth::kRows>(shared.keys, 0, first_channel),
      operand<Side::kRight, Depth::kRows>(shared.exchange, shared.logit_gradients_row(slot), first_query));

  const int query = first_query + Product::first_column();
  const int channel = params.first_channel + first_channel;
  const int row_stride = static_cast<int>(params.query_sums.row_stride);
  float* const sums = params.query_sums.at<float>({shared.work.tile.sample, step.first + query, head}) +
                      channel + cuda::warp_row(0);
  const auto add_queries = [&](std::uint32_t wanted) {
#pragma unroll
    for (int part = 0; part < kBlocks * cuda::kLaneRows; ++part) {
      const int distance = part / 2 * kPitch + part % 2 * 8;
      if (channel + distance >= params.head_dim) break;
#pragma unroll
      for (int index = 0; index < Product::kPerRow; ++index) {
        const int offset = Product::column_offset(index);
        if ((wanted >> offset & 1) != 0)
          ptx::add_to_global(sums + offset * row_stride + distance, products[part / 2].at(part % 2, index));
      }
    }
  };

  // Queries outside the step hold 0 * K, which is NaN if K has a NaN, so they must be skipped. That costs a
  // branch per atomic, which a full step avoids.
  constexpr std::uint32_t kAll = ~0U >> (plan::kWordBits - kQueries);
  const std::uint32_t seen =
      step.seen.words[first_query / plan::kWordBits] >> first_query % plan::kWordBits & kAll;
  if (cuda::any_lane(seen == kAll)) return add_queries(kAll);
  add_queries(seen >> Product::first_column());
}

}  // namespace braid::sm80::backward
