// The block's shared memory, which is also all that its three roles say to each other.
#pragma once

#include <cstdint>

#include "cuda/mask.cuh"
#include "cuda/sm90/params.h"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tile.cuh"

namespace braid::sm90 {

/// Comes with each step of keys. It is all that the math warps know of the plan.
struct StepFlags {
  enum Flag : std::uint8_t {
    kLast = 1,    ///< The tile ends with this step.
    kMasked = 2,  ///< Some scores are hidden, as the step's KeyBits say.
  };

  std::uint32_t bits;

  [[nodiscard]] __device__ bool has(Flag flag) const { return (bits & flag) != 0; }
};

/// A tile that the block has taken on. One with no rows ends the block's work.
struct Assignment {
  plan::Work work;
  std::byte* out;  ///< At the tile's first row, as is `lse`.
  std::int64_t out_row_bytes;
  float* lse;  ///< May be null.
  std::int64_t lse_row_stride;
};

template <typename Config>
struct Shared {
  using Element = typename Config::Element;

  /// While one tile is being stored, the next is running and a third may have been posted.
  static constexpr int kAssignments = 4;

  SharedTile<Element, kTileRows, Config::kChannels> queries;
  SharedTile<Element, kStepKeys, Config::kChannels> keys[kKeyStages];
  SharedTile<Element, kStepKeys, Config::kChannels> values[kValueStages];
  SharedTile<Element, kWarpRows, kBoxChannels> outboxes[kMathWarps];

  cuda::KeyBits visible[kKeyStages][kTileRows];
  StepFlags flags[kKeyStages];
  Assignment assignments[kAssignments];
  QueryFacts query_facts;  ///< Of the piece in `queries`.

  // These two need no way back: their next phase waits, through `query_ring`, for all who wait on this one.
  ptx::Barrier assignment_posted;
  ptx::Barrier queries_landed;

  Ring<1> query_ring;
  Ring<kKeyStages> key_ring;
  Ring<kValueStages> value_ring;

  /// The block's `tile`th assignment.
  __device__ Assignment& assignment(std::uint32_t tile) { return assignments[tile % kAssignments]; }

  __device__ void init_barriers() {
    assignment_posted.init(1);
    queries_landed.init(1);
    query_ring.init(kQueryWarps, kMathWarps + 1);  // The key loader reads each assignment too.
    key_ring.init(1, kMathWarps);
    value_ring.init(1, kMathWarps);
    ptx::fence_async_proxy();
  }
};

/// The place in `query_ring` of the block's `tile`th tile.
__device__ __forceinline__ Cursor<1> query_cursor(std::uint32_t tile) { return {.lap = tile % 2}; }

__device__ __forceinline__ plan::PlanView plan_of(const Params& params) {
  return {params.bands.data(), params.spans.data(), params.bands.size(), kTileRows, params.tile_count};
}

}  // namespace braid::sm90
