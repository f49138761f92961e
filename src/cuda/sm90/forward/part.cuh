// A warp's rows of a tile in the last wave, on their way from a helper to the owner. See plan/last_wave.h.
//
// They lie in memory as they lie in registers, so each access is 512 contiguous bytes.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/forward/query_side.cuh"
#include "cuda/softmax.cuh"

namespace braid::sm90::forward {

template <int kChannels>
class Part {
 public:
  using Output = cuda::Accumulator<kChannels>;
  using Tallies = cuda::Tally[cuda::kLaneRows];

  /// `warp` counts among the math warps.
  __device__ Part(const Parts& parts, int number, int warp)
      : memory_(static_cast<Rows*>(parts.memory)[number * kMathWarps + warp]), seal_(parts.seal) {}

  /// `output` is the mean over the helper's keys.
  __device__ __forceinline__ void send(Output& output, const Tallies& tallies) const {
#pragma unroll
    for (int index = 0; index < kFours; ++index)
      output.with_four(index, [&](const float4& four) { memory_.fours[index][lane_] = four; });
    memory_.tallies[lane_ / cuda::kQuadLanes] = {tallies[0].reference, tallies[0].sum, tallies[1].reference,
                                                 tallies[1].sum};
    __syncwarp();
    if (ptx::elect_one()) ptx::store_release(&memory_.seal, seal_);
    __syncwarp();
  }

  /// Waits for the part, and widens `output` and `tallies` to its keys.
  __device__ __forceinline__ void receive(Output& output, Tallies& tallies, const SoftmaxScale& scale) const {
    while (cuda::any_lane(ptx::load_acquire(&memory_.seal) != seal_)) {
    }
    if (ptx::elect_one()) memory_.seal = 0;
    __syncwarp();

    const float4 other = __ldcg(&memory_.tallies[lane_ / cuda::kQuadLanes]);
    const auto upper = tallies[0].absorb({other.x, other.y}, scale);
    const auto lower = tallies[1].absorb({other.z, other.w}, scale);
#pragma unroll
    for (int index = 0; index < kFours; ++index) {
      if (index == kMostInFlight) ptx::keep_order();
      const float4 more = __ldcg(&memory_.fours[index][lane_]);
      output.with_four(index, [&](float4& four) {
        four = {upper.mix(four.x, more.x), upper.mix(four.y, more.y), lower.mix(four.z, more.z),
                lower.mix(four.w, more.w)};
      });
    }
  }

 private:
  static constexpr int kFours = kChannels / 8;
  static constexpr int kMostInFlight = 16;  ///< More would spill.

  struct Rows {
    float4 fours[kFours][cuda::kWarpSize];
    float4 tallies[kWarpRows / cuda::kLaneRows];
    std::uint64_t seal;
    std::byte rest_of_line[ptx::kLineBytes - sizeof(seal)];
  };

  static_assert(sizeof(Rows) * kMathWarps == Parts::bytes_each(kChannels));

  Rows& memory_;
  std::uint64_t seal_;
  int lane_ = ptx::fresh_lane_index();
};

/// Returns whether the assignment was a helper's, which then has nothing more to store.
template <int kChannels>
__device__ __forceinline__ bool send_part(const QueryParams& params, const Assignment& assignment, int warp,
                                          cuda::Accumulator<kChannels>& output,
                                          const cuda::Tally (&tallies)[cuda::kLaneRows]) {
  if (!cuda::any_lane(assignment.own_part >= 0)) return false;
  Part<kChannels>(params.parts, assignment.own_part, warp).send(output, tallies);
  return true;
}

template <int kChannels>
__device__ __forceinline__ void receive_parts(const QueryParams& params, const Assignment& assignment,
                                              int warp, cuda::Accumulator<kChannels>& output,
                                              cuda::Tally (&tallies)[cuda::kLaneRows],
                                              const SoftmaxScale& scale) {
#pragma unroll 1
  for (int part = assignment.other_parts.begin; cuda::any_lane(part < assignment.other_parts.end); ++part)
    Part<kChannels>(params.parts, part, warp).receive(output, tallies, scale);
}

}  // namespace braid::sm90::forward
