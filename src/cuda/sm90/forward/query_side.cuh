// The shared memory through which assignments and their queries pass. It is the same in every precision.
#pragma once

#include <cstdint>

#include "cuda/forward/assignment.cuh"
#include "cuda/forward/desk.cuh"
#include "cuda/sm90/forward/config.h"
#include "cuda/sm90/forward/schedule.h"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tile.cuh"
#include "plan/walk.h"

namespace braid::sm90::forward {

/// The key loader has no register to keep its rank in.
struct LoaderTeam : cuda::WarpTeam {
  __device__ static int rank() { return ptx::fresh_lane_index(); }
};

template <typename Config>
using Walk = plan::Walk<LoaderTeam, kTileRows, Config::kStepKeys, Config::kStepEnd>;

/// One leg of a tile that the block has taken on.
struct Assignment : cuda::QueryAssignment {
  int index;  ///< Of the tile, in the plan's order of work.

  // Only in the last wave, if that is shared.
  int own_part;                ///< Which a helper makes. Otherwise it is negative.
  plan::Interval other_parts;  ///< Which an owner takes in. Otherwise there are none.

  // The walk, begun.
  plan::Place place;
  plan::RowCursor row_cursors[kTileRows];

  [[nodiscard]] __device__ bool ends_work() const { return cuda::any_lane(tile.rows.size() == 0); }
};

template <typename Config>
struct QuerySide {
  /// While one tile is being stored, the next is running, a third is posted and a fourth is being planned.
  static constexpr int kAssignments = 4;

  SharedTile<typename Config::Element, kTileRows, Config::kChannels> queries;
  cuda::Desk<typename Config::Element> desks[kMathWarps];
  Assignment assignments[kAssignments];

  // These two need no way back: their next phase waits, through `query_ring`, for all who wait on this one.
  ptx::Barrier assignment_posted;
  ptx::Barrier queries_landed;

  Ring<1> query_ring;

  /// A block counts its assignments in turns.
  __device__ Assignment& assignment(std::uint32_t turn) { return assignments[turn % kAssignments]; }

  __device__ void init_barriers() {
    assignment_posted.init(1);
    queries_landed.init(1);
    query_ring.init(kQueryWarps, kMathWarps + 1);  // The key loader reads each assignment too.
  }
};

template <typename Config, typename Tile>
__device__ __forceinline__ void load_tile(Tile& tile, const CUtensorMap& map, Site site,
                                          ptx::Barrier& barrier, const QueryParams& params) {
  if constexpr (Config::kExtra == Extra::kCarry) {
    tile.load(map, site, barrier, params.eviction);
  } else {
    tile.load(map, site, barrier);
  }
}

/// The place in `query_ring` of a turn's queries.
__device__ __forceinline__ Cursor<1> query_cursor(std::uint32_t turn) { return {.lap = turn % 2}; }

/// For the key loader: calls `visit(assignment, its walk)` for each of the block's.
template <typename Config, typename Visit>
__device__ __forceinline__ void for_each_assignment(const QueryParams& params, QuerySide<Config>& shared,
                                                    Visit visit) {
  for (std::uint32_t turn = 0;; ++turn) {
    shared.assignment_posted.wait(turn % 2);
    Assignment& assignment = shared.assignment(turn);
    if (assignment.ends_work()) return;
    Cursor<1> cursor = query_cursor(turn);
    shared.query_ring.release(cursor);

    Walk<Config> walk(params.plan, assignment.row_cursors, assignment.place);
    visit(assignment, walk);
  }
}

}  // namespace braid::sm90::forward
