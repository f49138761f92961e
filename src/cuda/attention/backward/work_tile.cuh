// A thread block's work tile in the backward pass: a tile of keys, or one split of it, in shared memory.
//
// Every tile, even a thread block's first, comes from one atomic counter. So any tile that a dQ semaphore
// waits for belongs to a running thread block, and there is no deadlock however few SMs the kernel gets.
#pragma once

#include "base/entry.h"
#include "cuda/attention/backward/params.h"
#include "cuda/tile/swizzled_tile.cuh"
#include "cuda/tile/thread_group.cuh"
#include "plan/dq_semaphore.h"

namespace braid::cuda {

struct KeyWorkTile {
  plan::Bits rows;  ///< Those that exist.
  plan::Bits live;  ///< Those of them that some query may see.
  plan::Tile tile;
  int split_tile;  ///< The index among the split-Q tiles. Negative if the tile is not split.
  int part;
  bool may_be_biased;      ///< False if the dense mask is known to change no logit of a live key.
  RowTarget key_gradient;  ///< Null if dK and dV are not needed.
  RowTarget value_gradient;

  [[nodiscard]] __device__ bool ends_work() const { return any_lane(tile.rows.size() == 0); }
  [[nodiscard]] __device__ bool is_wanted() const { return any_lane(key_gradient.first != nullptr); }

  /// Each part of a split tile has a semaphore. It follows the same part of the preceding tile, which has the
  /// same steps, or else all of that tile.
  [[nodiscard]] __device__ plan::SemaphorePair semaphores(const BackwardParams& params) const {
    const SplitQ& split_q = params.split_q;
    auto [own, preceding] = plan::SemaphorePair::of(params.semaphores, params.plan, tile, split_q.parts);
    const int turn = params.heads_in_group(params.group_of(split_q.first_tile + split_tile));
    if (preceding != nullptr && split_tile >= turn) preceding += part;
    return {own + part, preceding};
  }

  /// One warp calls this to take the next tile. `pieces[i].info` is a KeyInfo.
  template <typename Element, typename Pieces>
  __device__ __forceinline__ void claim(const BackwardParams& params, const Pieces& pieces) {
    const SplitQ& split_q = params.split_q;
    const int number = uniform(ptx::fresh_lane_index() == 0 ? atomicAdd(params.tile_counter, 1) : 0);
    const int late = number - split_q.first_tile;
    const int index = late < 0 ? number : split_q.first_tile + late / split_q.parts;
    const bool exists = any_lane(index < params.plan.work_count());
    const plan::Tile chosen = exists ? params.plan.work(params.work_index(index)) : plan::Tile{};
    if (ptx::elect_one()) {
      rows = plan::Bits::first(chosen.rows.size());
      tile = chosen;
      split_tile = index - split_q.first_tile;
      part = late < 0 ? 0 : late % split_q.parts;

      const KeyValueGradients& gradients = pieces[chosen.rows.piece].info.gradients;
      key_gradient = RowTarget::of<Element>(gradients.k, chosen.first_site());
      value_gradient = RowTarget::of<Element>(gradients.v, chosen.first_site());
    }
    __syncwarp();
    find_live_rows(pieces[tile.rows.piece].info.mask, params.seen_keys);
    find_biases(params.plan.dense_mask);
  }

 private:
  __device__ __forceinline__ void find_live_rows(const Input& mask, const Input& seen_keys) {
#pragma unroll 1
    for (int word = 0; word < plan::Bits::kWords; ++word) {
      const int row = word * plan::kWordBits + ptx::fresh_lane_index();
      const std::uint32_t bits =
          ballot(row < tile.rows.size() && is_live(mask, {tile.sample, tile.rows.begin + row}) &&
                 is_live(seen_keys, {tile.sample, tile.first_query + row, tile.head}));
      if (ptx::elect_one()) live.words[word] = bits;
    }
    __syncwarp();
  }

  /// The plan has no maps for a mask with one entry for each key, such as padding. Most tiles have only
  /// zeros.
  __device__ __forceinline__ void find_biases(const Input& mask) {
    bool found = mask.channel_stride != 0 || mask.head_stride != 0;
    if (any_lane(mask.present() && !found)) {
      visit_mask_type(mask.dtype, [&]<typename Entry>(Entry) {
#pragma unroll 1
        for (int row = ptx::fresh_lane_index(); row < kTileKeys; row += kWarpSize)
          found |= live.has(row) && !mask.at<Entry>({tile.sample, tile.first_query + row})->is_neutral();
      });
    }
    found = any_lane(found);
    if (ptx::elect_one()) may_be_biased = found;
  }
};

/// The dQ semaphore's acquire and release operations on the GPU.
struct DeviceAtomics {
  __device__ static int read(const int* semaphore, int old) {
    int value = old;
    while (value == old) value = ptx::load_acquire(semaphore);
    if constexpr (ptx::kHasHopperInstructions) ptx::fence_async_proxy_in_global();
    return value;
  }

  __device__ static void write(int* semaphore, int value) {
    if constexpr (ptx::kHasHopperInstructions) ptx::fence_async_proxy_in_global();
    ptx::store_release(semaphore, value);
  }
};

}  // namespace braid::cuda
