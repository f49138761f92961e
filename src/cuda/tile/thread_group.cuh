// A warp or a thread block as the thread group that runs planning code. plan/thread_group.h documents the
// interface.
#pragma once

#include <functional>

#include "cuda/ptx/warp.cuh"
#include "cuda/tile/element.cuh"

namespace braid::cuda {

/// The lanes in which `condition` holds.
__device__ __forceinline__ std::uint32_t ballot(bool condition) {
  return __ballot_sync(kAllLanes, condition ? 1 : 0);
}

struct WholeWarp {
  static constexpr int kSize = kWarpSize;
  using Lanes = WholeWarp;

  /// In the mma.sync kernels the planning warp also runs MMAs, and has no register to keep its lane index.
  __device__ static int rank() {
    return ptx::kHasHopperInstructions ? lane_index() : ptx::fresh_lane_index();
  }
  __device__ static bool uniform(bool condition) { return any_lane(condition); }
  __device__ static int min(int value) { return __reduce_min_sync(kAllLanes, value); }
  __device__ static std::uint32_t reduce_or(std::uint32_t bits) { return __reduce_or_sync(kAllLanes, bits); }
  __device__ static void sync() { __syncwarp(); }
  __device__ static int fetch_add(int* counter, int amount = 1) { return atomicAdd(counter, amount); }
  __device__ static void fetch_or(std::uint32_t* word, std::uint32_t bits) { atomicOr(word, bits); }

  __device__ static int count_before(bool condition, int& total) {
    const std::uint32_t lanes = ballot(condition);
    const int before = total + __popc(lanes & ((1U << rank()) - 1));
    total += __popc(lanes);
    return before;
  }

  template <typename Number, typename Combine>
  __device__ static Number scan(Number value, Number& total, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < kSize; distance *= 2) {
      const Number earlier = __shfl_up_sync(kAllLanes, value, distance);
      if (rank() >= distance) value = combine(earlier, value);
    }
    const Number earlier = __shfl_up_sync(kAllLanes, value, 1);
    const Number before = rank() == 0 ? total : combine(total, earlier);
    total = combine(total, __shfl_sync(kAllLanes, value, kSize - 1));
    return before;
  }
};

/// It has only the part of the interface that sparse attention uses.
template <int kThreads>
struct WholeBlock {
  static constexpr int kSize = kThreads;
  using Lanes = WholeWarp;

  __device__ static int rank() { return static_cast<int>(threadIdx.x); }
  __device__ static void sync() { __syncthreads(); }
  __device__ static int fetch_add(int* counter, int amount = 1) { return atomicAdd(counter, amount); }

  __device__ static int scan(int value, int& total, std::plus<> add) {
    constexpr int kWarps = kThreads / kWarpSize;
    __shared__ int warp_totals[kWarps];
    const int warp = rank() / kWarpSize;
    int warp_total = 0;
    const int in_warp = WholeWarp::scan(value, warp_total, add);
    __syncthreads();
    if (lane_index() == 0) warp_totals[warp] = warp_total;
    __syncthreads();
    const int before_warp =
        WholeWarp::scan(lane_index() < kWarps ? warp_totals[lane_index()] : 0, total, add);
    return __shfl_sync(kAllLanes, before_warp, warp) + in_warp;
  }
};

}  // namespace braid::cuda
