// The block's shared memory, which is also all that its three roles say to each other.
#pragma once

#include <cstdint>

#include "cuda/forward/assignment.cuh"
#include "cuda/forward/desk.cuh"
#include "cuda/sm90/forward/params.h"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tile.cuh"
#include "plan/walk.h"

namespace braid::sm90::forward {

struct StepFlags {
  enum Flag : std::uint8_t {
    kEndsLeg = 1,   ///< The next step has other queries.
    kEndsTile = 2,  ///< And other outputs.
    kMasked = 4,    ///< Some scores are hidden, as the step's mask says.
    kDense = 8,     ///< The dense mask applies.
    kChanged = 16,  ///< The scores must be capped, or scaled to the logits that an additive mask is added to.
    kAltered = kMasked | kDense | kChanged,
  };

  static constexpr int kMaskShift = 8;

  std::uint32_t bits;

  [[nodiscard]] __device__ bool has(Flag flag) const { return (bits & flag) != 0; }

  /// Which of the block's masks is the step's.
  [[nodiscard]] __device__ std::uint32_t mask() const { return bits >> kMaskShift; }
};

/// Comes with each step of keys. It is all that the math warps know of the walk.
struct alignas(16) StepNote {
  StepFlags flags;
  int first_key;  ///< For the dense mask, as is `keys`.
  int keys;
};

template <typename Config>
using Walk = plan::Walk<cuda::WarpTeam, kTileRows, Config::kStepKeys>;

/// One leg of a tile that the block has taken on.
struct Assignment : cuda::QueryAssignment {
  int index;  ///< Of the tile, in the plan's order of work.

  // The walk, begun.
  plan::Place place;
  plan::RowCursor row_cursors[kTileRows];

  [[nodiscard]] __device__ bool ends_work() const { return cuda::any_lane(tile.rows.size() == 0); }
};

template <typename Config>
struct Shared {
  using Element = typename Config::Element;

  /// While one tile is being stored, the next is running, a third is posted and a fourth is being planned.
  static constexpr int kAssignments = 4;

  /// A mask is written before there is room for its keys.
  static constexpr int kMasks = kKeyStages + 1;

  SharedTile<Element, kTileRows, Config::kChannels> queries;
  SharedTile<Element, Config::kStepKeys, Config::kChannels> keys[kKeyStages];
  SharedTile<Element, Config::kStepKeys, Config::kChannels> values[Config::kValueStages];

  cuda::Desk<Element> desks[kMathWarps];

  plan::Bits masks[kMasks][kTileRows];  ///< The keys that each row sees.
  StepNote notes[kKeyStages];
  Assignment assignments[kAssignments];

  // These two need no way back: their next phase waits, through `query_ring`, for all who wait on this one.
  ptx::Barrier assignment_posted;
  ptx::Barrier queries_landed;

  ptx::Barrier values_landed;  ///< For values that the key loader has to see before the math warps do.

  Ring<1> query_ring;
  Ring<kKeyStages> key_ring;
  Ring<Config::kValueStages> value_ring;

  /// A block counts its assignments in turns.
  __device__ Assignment& assignment(std::uint32_t turn) { return assignments[turn % kAssignments]; }

  __device__ void init_barriers() {
    assignment_posted.init(1);
    queries_landed.init(1);
    values_landed.init(1);
    query_ring.init(kQueryWarps, kMathWarps + 1);  // The key loader reads each assignment too.
    key_ring.init(1, kMathWarps);
    value_ring.init(1, kMathWarps);
    ptx::fence_async_proxy();
  }
};

template <typename Config, typename Tile>
__device__ __forceinline__ void load_tile(Tile& tile, const CUtensorMap& map, Site site,
                                          ptx::Barrier& barrier, const Params& params) {
  if constexpr (Config::kExtra == Extra::kCarry) {
    tile.load(map, site, barrier, params.eviction);
  } else {
    tile.load(map, site, barrier);
  }
}

/// The place in `query_ring` of a turn's queries.
__device__ __forceinline__ Cursor<1> query_cursor(std::uint32_t turn) { return {.lap = turn % 2}; }

}  // namespace braid::sm90::forward
