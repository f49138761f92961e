// The shared memory for work tiles and their Q, common to the 16-bit and 8-bit kernels.
#pragma once

#include <cstdint>

#include "cuda/attention/forward/warp_scratch.cuh"
#include "cuda/attention/forward/work_tile.cuh"
#include "cuda/sm90/forward/config.h"
#include "cuda/sm90/forward/schedule.h"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tile.cuh"
#include "plan/block_iterator.h"

namespace braid::sm90::forward {

/// The key loader cannot spare a register for its lane index, so it reads it each time.
struct LoaderWarp : cuda::WholeWarp {
  __device__ static int rank() { return ptx::fresh_lane_index(); }
  __device__ static int list() { return 0; }
};

template <typename Config>
using StepIterator = plan::StepIterator<LoaderWarp, kTileRows, Config::kStepKeys, Config::kStepEnd>;

/// With two lists, each half of a warp iterates over one. The halves may diverge.
struct HalfWarp {
  static constexpr int kSize = cuda::kWarpSize / 2;

  __device__ static int rank() { return ptx::fresh_lane_index() % kSize; }
  __device__ static int list() { return ptx::fresh_lane_index() / kSize; }
  __device__ static bool uniform(bool condition) { return condition; }

  /// The whole warp calls this, and gets the value that the half with this list has.
  template <typename Int>
  __device__ static Int from(int list, Int own) {
    return __shfl_sync(cuda::kAllLanes, own, list * kSize);
  }
};

template <typename Config>
using ListGroup = std::conditional_t<Config::kLists == 1, LoaderWarp, HalfWarp>;

template <typename Config>
using BlockIterator = plan::BlockIterator<ListGroup<Config>, kTileRows / Config::kLists, Config::kStepKeys>;

/// One shift group of a tile that the thread block has claimed.
struct WorkTile : cuda::QueryWorkTile {
  int index;  ///< Of the tile, in the plan's order of work.

  // These are used only by split-KV tiles.
  int own_partial;                ///< The partial that a helper writes, or else -1.
  plan::Interval other_partials;  ///< The partials that an owner merges, or else empty.

  // The iterators, one for each list, which the tile scheduler initialises for the key loader.
  plan::SavedIterator iterators[2];
  plan::RowCursor row_cursors[kTileRows];

  [[nodiscard]] __device__ bool ends_work() const { return cuda::any_lane(tile.rows.size() == 0); }
};

template <typename Config>
struct QuerySide {
  /// While one tile is being stored, the next is running, a third is published and a fourth is being planned.
  static constexpr int kWorkTiles = 4;

  SharedTile<typename Config::Element, kTileRows, Config::kChannels> queries;
  cuda::WarpScratch<typename Config::Element> warp_scratch[kMathWarps];
  WorkTile work_tiles[kWorkTiles];

  // These need no empty barriers: neither is signalled again until `query_pipeline` is released, by which
  // time every waiter has passed.
  ptx::Barrier work_posted;
  ptx::Barrier queries_landed;

  Pipeline<1> query_pipeline;

  /// `work_number` counts the thread block's work tiles from 0.
  __device__ WorkTile& work(std::uint32_t work_number) { return work_tiles[work_number % kWorkTiles]; }

  __device__ void init_barriers() {
    work_posted.init(1);
    queries_landed.init(1);
    query_pipeline.init(kQueryWarps, kMathWarps + 1);  // The key loader is a consumer too.
  }
};

template <typename Config, typename Tile>
__device__ __forceinline__ void load_tile(Tile& tile, const CUtensorMap& map, Site site,
                                          ptx::Barrier& barrier, const QueryParams& params) {
  if constexpr (Config::kIsForRounds) {
    tile.load(map, site, barrier, params.eviction);
  } else {
    tile.load(map, site, barrier);
  }
}

/// For the key loader: calls `visit(work tile, its iterator)` for each of the thread block's work tiles.
template <typename Config, typename Visit>
__device__ __forceinline__ void for_each_work_tile(const QueryParams& params, QuerySide<Config>& shared,
                                                   Visit visit) {
  for (std::uint32_t work_number = 0;; ++work_number) {
    shared.work_posted.wait(work_number % 2);
    WorkTile& work = shared.work(work_number);
    if (work.ends_work()) return;
    auto state = PipelineState<1>::after(work_number);
    shared.query_pipeline.release(state);

    const plan::SavedIterator& saved = work.iterators[ListGroup<Config>::list()];
    if (Config::kLists > 1 || params.plan.blocks.present()) {
      visit(work, BlockIterator<Config>(params.plan, saved.blocks));
    } else if constexpr (Config::kLists == 1) {
      visit(work, StepIterator<Config>(params.plan, work.row_cursors, saved.ranges));
    }
  }
}

}  // namespace braid::sm90::forward
