// The producer warp that loads each tile's K and V.
#pragma once

#include "cuda/sm90/backward/operands.cuh"
#include "cuda/sm90/backward/pair_loader.cuh"

namespace braid::sm90::backward {

/// K and V have a single stage, so while the previous tile runs they can only be prefetched to L2.
template <typename Config>
__device__ void load_keys(const Params& params, Operands<Config>& shared) {
  PipelineState<1> state;
  PairLoader loader(shared.keys_landed);
  shared.for_each_work_tile([&](const WorkTile& work) {
    const plan::Tile& tile = work.tile;
    const KeySource& source = params.keys[cuda::uniform(tile.rows.piece)];
    const Site site = tile.first_site();
    if (params.keys.is_uploaded()) {
      ptx::acquire_tensor_map(source.k);
      ptx::acquire_tensor_map(source.v);
    }
    if (ptx::elect_one()) {
      shared.keys.prefetch(source.k, site);
      shared.values.prefetch(source.v, site);
    }

    const plan::Bits dead = plan::Bits::first(kTileRows) - work.live;
    loader.load(shared.keys, source.k, shared.values, source.v, site, dead,
                shared.key_pipeline.acquire(state));
    state.advance();
  });
}

}  // namespace braid::sm90::backward
