// A pool of scratch slots, sized for the resident thread blocks, which are far fewer than the grid's.
#pragma once

#include "cuda/ptx/warp.cuh"
#include "cuda/sm80/forward/params.h"

namespace braid::sm80::forward {

/// All threads call these. `slot` is in shared memory. A holder never waits, so spinning cannot deadlock.
template <int kBlocksPerSm>
__device__ __forceinline__ void acquire_slot(const Slots& slots, int& slot) {
  if (ptx::fresh_thread_index() == 0) {
    int candidate = ptx::sm_index() * kBlocksPerSm % slots.count;
    while (atomicExch(&slots.locks[candidate], 1) != 0) candidate = (candidate + 1) % slots.count;
    __threadfence();
    slot = candidate;
  }
  __syncthreads();
}

__device__ __forceinline__ void release_slot(const Slots& slots, const int& slot) {
  __threadfence();
  __syncthreads();
  if (ptx::fresh_thread_index() == 0) atomicExch(&slots.locks[slot], 0);
}

}  // namespace braid::sm80::forward
