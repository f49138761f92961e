// A warp's rows of a tile, between two rounds.
//
// They lie in memory as they lie in registers, so each access is 512 contiguous bytes and no lane needs
// another's. The output is kept normalised, which holds it within the range of the values.
#pragma once

#include <bit>

#include "cuda/ptx/tma.cuh"
#include "cuda/sm90/forward/config.h"
#include "cuda/softmax.cuh"

namespace braid::sm90::forward {

template <int kChannels>
class Carry {
 public:
  __device__ Carry(const Round& round, int tile, int warp)
      : round_(round),
        rows_(static_cast<float4*>(round.carry) + (std::int64_t{tile} * kMathWarps + warp) * kWarpFours) {}

  /// The time that a tile takes is ample to bring its carry to L2.
  __device__ void prefetch() const {
    if (!round_.is_first && ptx::elect_one()) ptx::prefetch_bytes(rows_, kWarpFours * sizeof(float4));
  }

  /// Makes `output` and `tally` those of the earlier rounds' keys too.
  __device__ __forceinline__ void add_to(cuda::Accumulator<kChannels>& output, cuda::Tally& tally,
                                         const SoftmaxScale& scale) const {
    const float4* const own = rows_ + ptx::fresh_lane_index();
    const auto [new_share, old_share] = tally.absorb(std::bit_cast<cuda::Tally>(__ldcg(own)), scale);
#pragma unroll
    for (int four = 0; four < kOutputFours; ++four) {
      const float4 old = __ldcg(own + (four + 1) * cuda::kWarpSize);
      const auto blend = [&](int row, int index, float value) {
        float& sum = output.at(row, 2 * four + index);
        sum = fmaf(value, old_share.values[row], sum * new_share.values[row]);
      };
      blend(0, 0, old.x);
      blend(0, 1, old.y);
      blend(1, 0, old.z);
      blend(1, 1, old.w);
    }
  }

  __device__ __forceinline__ void store(const cuda::Accumulator<kChannels>& output,
                                        const cuda::Tally& tally) const {
    float4* const own = rows_ + ptx::fresh_lane_index();
    __stcg(own, std::bit_cast<float4>(tally));
#pragma unroll
    for (int four = 0; four < kOutputFours; ++four) {
      __stcg(own + (four + 1) * cuda::kWarpSize, {output.at(0, 2 * four), output.at(0, 2 * four + 1),
                                                  output.at(1, 2 * four), output.at(1, 2 * four + 1)});
    }
  }

 private:
  static constexpr int kOutputFours = carried_fours(kChannels) - 1;
  static constexpr int kWarpFours = carried_fours(kChannels) * cuda::kWarpSize;

  const Round& round_;
  float4* rows_;
};

}  // namespace braid::sm90::forward
