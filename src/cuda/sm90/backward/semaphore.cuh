// The warp that connects a tile's dQ semaphore to those of other thread blocks.
//
// An acquire or a release at GPU scope takes a third of a step or more. So the warp that adds to dQ works on
// a copy of both semaphores in shared memory, and this warp keeps the copies and the originals in step.
#pragma once

#include "cuda/sm90/backward/shared.cuh"
#include "plan/dq_semaphore.h"

namespace braid::sm90::backward {

/// Spinning on shared memory would take bandwidth from the tensor cores.
inline constexpr unsigned kPollNanoseconds = 20;

struct BlockAtomics {
  __device__ static int read(const int* semaphore, int old) {
    int value = 0;
    while ((value = ptx::load_acquire_shared(semaphore)) == old) __nanosleep(kPollNanoseconds);
    ptx::fence_async_proxy_in_global();
    return value;
  }

  /// The completion of a bulk group includes a proxy fence.
  __device__ static void write(int* semaphore, int value) { ptx::store_release_shared(semaphore, value); }
};

using DqSemaphore = plan::DqSemaphore<BlockAtomics>;

template <typename Config>
__device__ void mirror_semaphores(const Params& params, Shared<Config>& shared) {
  constexpr int kEnd = DqSemaphore::kEnd;
  shared.for_each_work_tile([&](const WorkTile& work) {
    if (params.semaphores == nullptr) return;
    auto& [own, preceding] = shared.semaphores_of(work);
    const plan::SemaphorePair originals = work.semaphores(params);
    int cleared = originals.preceding == nullptr ? kEnd : 0;
    if (ptx::elect_one()) {
      BlockAtomics::write(&preceding, cleared);
      for (int published = 0; published < kEnd;) {
        if (cleared < kEnd) BlockAtomics::write(&preceding, cleared = ptx::load_acquire(originals.preceding));
        if (const int reached = ptx::load_acquire_shared(&own); reached > published) {
          ptx::store_release(originals.own, published = reached);
        } else {
          __nanosleep(kPollNanoseconds);
        }
      }
      own = preceding = 0;
    }
  });
}

}  // namespace braid::sm90::backward
