// Deterministic dQ: the key tiles of a head add to each row of dQ in a fixed order, under any mask.
//
// A tile's steps have ascending *positions*: (query head within the GQA group) * Sq + query. Each tile
// publishes the first position that it or an earlier tile may still update, and the next tile adds to dQ only
// below that. Tiles must start in the order of Plan::work, so that an awaited tile is already running.
#pragma once

#include <climits>

#include "plan/plan.h"

namespace braid::plan {

/// A tile's own semaphore, which starts at 0, and that of the preceding tile.
struct SemaphorePair {
  int* own = nullptr;
  int* preceding = nullptr;  ///< Null for the tile that goes first, which is the last of its head.

  /// `semaphores` has `stride` entries for each work tile, of which these are the first.
  BRAID_HOST_DEVICE static SemaphorePair of(int* semaphores, const Plan& plan, const Tile& tile,
                                            int stride = 1) {
    int* const own = semaphores + plan.index_of(tile) * stride;
    return {own, tile.number + 1 < plan.tile_count() ? own + stride : nullptr};
  }
};

/// `Atomics::read(address, old)` spins until the value is not `old` (acquire). `Atomics::write` is a release.
template <typename Atomics>
class DqSemaphore {
 public:
  static constexpr int kEnd = INT_MAX;

  /// Progress of less than `granularity` positions is not published, which saves fences but delays the next
  /// tile.
  BRAID_HOST_DEVICE explicit DqSemaphore(SemaphorePair pair, int granularity = 1)
      : pair_(pair), granularity_(granularity), cleared_(pair.preceding == nullptr ? kEnd : 0) {}

  /// The tile's additions below `begin` have reached memory, and it will make no more there. This waits until
  /// it may add below `end`.
  BRAID_HOST_DEVICE void advance(int begin, int end) {
    for (publish(begin); cleared_ < end; publish(begin)) cleared_ = Atomics::read(pair_.preceding, cleared_);
  }

  /// All the tile's additions have reached memory.
  BRAID_HOST_DEVICE void finish() {
    advance(kEnd, kEnd);
    if (published_ < kEnd) Atomics::write(pair_.own, kEnd);
  }

 private:
  BRAID_HOST_DEVICE void publish(int position) {
    position = min_of(position, cleared_);
    if (position - published_ >= granularity_) Atomics::write(pair_.own, published_ = position);
  }

  SemaphorePair pair_;
  int granularity_;
  int cleared_;  ///< The value last read from the preceding tile's semaphore.
  int published_ = 0;
};

}  // namespace braid::plan
