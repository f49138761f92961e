// Chooses what a block does next.
//
// Blocks draw all their work from one counter, the first tile too. Whichever tile the relay waits for has
// then been taken by a block that is running, however few SMs the kernel was given.
#pragma once

#include "common/entry.h"
#include "cuda/sm90/backward/shared.cuh"

namespace braid::sm90::backward {

__device__ __forceinline__ void find_live_rows(const Params& params, Assignment& assignment) {
  const plan::Tile& tile = assignment.tile;
  const Input& mask = params.keys[tile.rows.piece].mask;
#pragma unroll 1
  for (int word = 0; word < plan::Bits::kWords; ++word) {
    const int row = word * plan::kWordBits + ptx::fresh_lane_index();
    const std::uint32_t live =
        cuda::ballot(row < tile.rows.size() && is_live(mask, {tile.sample, tile.rows.begin + row}) &&
                     is_live(params.seen_keys, {tile.sample, tile.first_query + row, tile.head}));
    if (ptx::elect_one()) assignment.live.words[word] = live;
  }
}

/// One warp calls this.
template <typename Element>
__device__ __forceinline__ void dispatch(const Params& params, Assignment& assignment) {
  const Sharing& sharing = params.sharing;
  const int claim = cuda::uniform(ptx::fresh_lane_index() == 0 ? atomicAdd(params.claimed, 1) : 0);
  const int late = claim - sharing.first_tile;
  const int index = late < 0 ? claim : sharing.first_tile + late / sharing.parts;
  const bool exists = cuda::any_lane(index < params.plan.work_count());
  const plan::Tile tile = exists ? params.plan.work(index) : plan::Tile{};
  if (ptx::elect_one()) {
    assignment.rows = plan::Bits::first(tile.rows.size());
    assignment.tile = tile;
    assignment.shared_tile = index - sharing.first_tile;
    assignment.part = late < 0 ? 0 : late % sharing.parts;

    const KeyValueGradients& gradients = params.keys[tile.rows.piece].gradients;
    const Site site{tile.sample, tile.rows.begin, tile.head};
    assignment.key_gradient = RowTarget::of<Element>(gradients.k, site);
    assignment.value_gradient = RowTarget::of<Element>(gradients.v, site);
  }
  __syncwarp();
  find_live_rows(params, assignment);
}

}  // namespace braid::sm90::backward
