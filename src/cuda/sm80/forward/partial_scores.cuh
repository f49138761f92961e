// A warp's scores over its part of the channels, in shared memory, for the warps that share its rows.
#pragma once

#include "cuda/tile/accumulator.cuh"

namespace braid::sm80::forward {

/// The layout is that of the registers, so there are no bank conflicts.
class PartialScores {
 public:
  using Scores = cuda::Accumulator<32>;

  __device__ __forceinline__ void store(Scores& scores) {
    const int lane = ptx::fresh_lane_index();
#pragma unroll
    for (int index = 0; index < kFours; ++index)
      scores.with_four(index, [&](const float4& four) { fours_[index][lane] = four; });
  }

  /// All warps add the parts in one order, so they get the very same scores.
  template <int kParts>
  __device__ __forceinline__ static Scores sum_of(const PartialScores* parts) {
    const int lane = ptx::fresh_lane_index();
    Scores scores{};
#pragma unroll
    for (int index = 0; index < kFours; ++index) {
      scores.with_four(index, [&](float4& four) {
        four = parts[0].fours_[index][lane];
#pragma unroll
        for (int part = 1; part < kParts; ++part) {
          const float4 more = parts[part].fours_[index][lane];
          four = {four.x + more.x, four.y + more.y, four.z + more.z, four.w + more.w};
        }
      });
    }
    return scores;
  }

 private:
  static constexpr int kFours = sizeof(Scores) / sizeof(float4);

  float4 fours_[kFours][cuda::kWarpSize];
};

}  // namespace braid::sm80::forward
