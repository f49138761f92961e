// Deterministic dQ: the key tiles of a head add to each row of dQ in a fixed order, under any mask.
//
// A tile's steps have ascending *positions*: (query head within the GQA group) * Sq + query. Each tile
// publishes the first position that it or an earlier tile may still update, and the next tile adds to dQ only
// below that. Tiles must start in the order of Plan::work, so that an awaited tile is already running.
#pragma once

#include <climits>

#include "plan/plan.h"

namespace braid::plan {

/// `Atomics::read(address, old)` spins until the value is not `old` (acquire). `Atomics::write` is a release.
template <typename Atomics>
class DqSemaphore {
 public:
  static constexpr int kEnd = INT_MAX;

  /// The last tile of a head goes first.
  BRAID_HOST_DEVICE static bool is_first(const Plan& plan, const Tile& tile) {
    return tile.number + 1 == plan.tile_count();
  }

  /// `semaphores` has a zeroed entry for each work tile.
  BRAID_HOST_DEVICE DqSemaphore(int* semaphores, const Plan& plan, const Tile& tile)
      : own_(semaphores + plan.index_of(tile)), cleared_(is_first(plan, tile) ? kEnd : 0) {}

  /// On copies of the tile's own semaphore and of the preceding tile's.
  BRAID_HOST_DEVICE explicit DqSemaphore(int (&copies)[2]) : own_(copies), cleared_(0) {}

  /// Waits until the tile may add to [begin, end).
  BRAID_HOST_DEVICE void enter(int begin, int end) {
    while (cleared_ < end) {
      Atomics::write(own_, min_of(cleared_, begin));
      cleared_ = Atomics::read(own_ + 1, cleared_);
    }
  }

  /// The tile will add nothing more below `next`. Its additions to dQ must have reached memory.
  BRAID_HOST_DEVICE void leave(int next) { Atomics::write(own_, min_of(cleared_, next)); }

  BRAID_HOST_DEVICE void finish() {
    enter(kEnd, kEnd);
    leave(kEnd);
  }

 private:
  int* own_;
  int cleared_;  ///< The value last read from the preceding tile's semaphore.
};

}  // namespace braid::plan
