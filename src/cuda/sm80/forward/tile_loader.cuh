// The shared memory of the mma.sync forward and tangent kernels, and the loads that fill it.
//
// K and V have one buffer each. A step's V is loaded during Q K^T, and the next K during the softmax and P V.
#pragma once

#include "cuda/attention/forward/query_preparation.cuh"
#include "cuda/attention/forward/warp_scratch.cuh"
#include "cuda/sm80/fetch.cuh"
#include "cuda/sm80/forward/params.h"
#include "cuda/sm80/forward/partial_scores.cuh"
#include "cuda/sm80/forward/slots.cuh"
#include "cuda/sm80/shared_iterator.cuh"

namespace braid::sm80::forward {

template <typename Config, int kRows>
using Tile = cuda::SwizzledTile<typename Config::Element, kRows, Config::kChannels>;

template <typename Config>
struct Tiles {
  Tile<Config, Config::kTileRows> queries;
  Tile<Config, Config::kStepKeys> keys;
  Tile<Config, Config::kStepKeys> values;
};

/// Q moves to registers before the first V is fetched.
template <typename Config>
  requires Config::kHoldsQueries
struct Tiles<Config> {
  Tile<Config, Config::kStepKeys> keys;
  union {
    Tile<Config, Config::kTileRows> queries;
    Tile<Config, Config::kStepKeys> values;
  };
};

template <typename Config>
struct Shared : Tiles<Config> {
  using Element = typename Config::Element;

  union {
    cuda::WarpScratch<Element> warp_scratch[Config::kWarps];
    PartialScores partial_scores[Config::kWarps];
  };
  SharedIterator<Element, plan::Side::kQueries, Config::kTileRows, Config::kStepKeys> shared_iterator;
  cuda::QueryWorkTile work;
  cuda::RowSource query_rows;
  int chunk_slot;  ///< Only in a tile with several chunks.
};

/// A base of both mainloops. All threads call its methods.
template <typename Config>
class TileLoader {
 protected:
  __device__ TileLoader(const Params& params, Shared<Config>& shared)
      : params_(params), shared_(shared), warp_(cuda::warp_index()) {
    __builtin_assume(warp_ >= 0 && warp_ < kWarps);
  }

  /// Returns whether the tile has a live row.
  __device__ __forceinline__ bool take_tile() {
    if (warp_ == 0) describe(params_.plan.work(static_cast<int>(blockIdx.x)));
    __syncthreads();
    return cuda::any_lane(work().live.any());
  }

  /// Prepares Q, posts the first step in slot 0, and fetches its K.
  __device__ __forceinline__ void begin_shift_group(int shift_group) {
    fetch_queries(depth_slice(0, 0));
    if (warp_ == 0) {
      const plan::Tile& tile = work().tile;
      if (ptx::elect_one()) shared_.work.shift_group = shift_group;
      shared_.shared_iterator.begin({&params_.plan, params_.keys.data(), tile.sample, work().key_head}, tile,
                                    params_.plan.shift_groups[shift_group], work().live);
    }
    await_fetches();
    fetch_keys(0, 0);
    if constexpr (Config::kPreparesQueries) {
      if (const cuda::QueryPreparation preparation(params_, work(), shared_.queries);
          preparation.changes_rows())
        preparation.template run<2>({static_cast<int>(ptx::fresh_thread_index() / cuda::kWarpSize), kWarps});
    }
  }

  /// Calls `step(slot)` for each step of the shift group, and `store_chunk()` between two chunks.
  template <typename StoreChunk, typename RunStep>
  __device__ __forceinline__ void for_each_step(StoreChunk store_chunk, RunStep step) {
    for (int slot = 0; shared_.shared_iterator.step(slot).exists(); slot ^= 1) {
      if (steps_ % kChunkSteps == 0 && steps_ > 0) [[unlikely]] {
        if (steps_ == kChunkSteps)
          acquire_slot<Config::kBlocksPerSm>(params_.chunk_slots, shared_.chunk_slot);
        store_chunk();
      }
      step(slot);
      ++steps_;
    }
    await_fetches();
  }

  [[nodiscard]] __device__ bool has_earlier_chunks() const { return steps_ > kChunkSteps; }

  /// Calls `add_scores()` with each slice of Q and of the step's K in shared memory.
  template <typename AddScores>
  __device__ __forceinline__ void for_each_slice(int slot, AddScores add_scores) {
    const Step& step = shared_.shared_iterator.step(slot);
    await_fetches();
    fetch<kWarps>(shared_.values, step.sources[1], step.seen, {first_channel(), params_.value_dim});
    if (warp_ == 0) shared_.shared_iterator.post(slot ^ 1);
#pragma unroll 1
    for (int slice = 1;; ++slice) {
      add_scores();
      if (slice == depth_slices()) return;
      __syncthreads();
      fetch_queries(depth_slice(slot, slice));
      fetch_keys(slot, slice);
      await_fetches();
    }
  }

  /// Waits for the step's V and for all warps' scores, and fetches the next K.
  __device__ __forceinline__ void await_values(int slot) {
    await_fetches();
    fetch_keys(slot ^ 1, 0);
  }

  // This thread block's slice of the output.
  [[nodiscard]] __device__ static int first_channel() {
    return Config::kSlices ? static_cast<int>(blockIdx.y) * kChannels : 0;
  }
  [[nodiscard]] __device__ int own_channels() const { return params_.value_dim - first_channel(); }

  [[nodiscard]] __device__ const cuda::QueryWorkTile& work() const { return shared_.work; }
  [[nodiscard]] __device__ auto& scratch() const { return shared_.warp_scratch[warp_]; }

  const Params& params_;
  Shared<Config>& shared_;
  int warp_;
  unsigned steps_ = 0;

 private:
  using Element = typename Config::Element;
  static constexpr int kChannels = Config::kChannels;
  static constexpr int kWarps = Config::kWarps;
  static constexpr unsigned kChunkSteps = cuda::chunk_rows(cuda::kDTypeOf<Element>) / Config::kStepKeys;

  __device__ void describe(const plan::Tile& tile) {
    const QuerySource& source = params_.queries[tile.rows.piece];
    cuda::QueryWorkTile& taken = shared_.work;
    taken.describe<Element>(params_, source.info, tile, 0);
    if (ptx::elect_one()) {
      shared_.query_rows = cuda::RowSource::of<Element>(source.q, tile.first_site());
      taken.out.first += first_channel() * sizeof(Element);
      if (first_channel() > 0) taken.lse = nullptr;
    }
    __syncwarp();
    taken.hide_rows<Element, kChannels>(own_channels());
  }

  __device__ void fetch_queries(Slice slice) {
    fetch<kWarps>(shared_.queries, shared_.query_rows, work().live, slice);
  }

  /// After the last step, this fetches no row.
  __device__ void fetch_keys(int slot, int slice) {
    const Step& step = shared_.shared_iterator.step(slot);
    fetch<kWarps>(shared_.keys, step.sources[0], step.seen, depth_slice(slot, slice));
  }

  [[nodiscard]] __device__ int depth_slices() const {
    return Config::kSlices ? ceil_div(params_.head_dim, kChannels) : 1;
  }

  /// Steps visit the slices in alternating order, so each starts with the slice of Q that is already loaded.
  [[nodiscard]] __device__ Slice depth_slice(int slot, int slice) const {
    return {(slot == 0 ? slice : depth_slices() - 1 - slice) * kChannels, params_.head_dim};
  }
};

}  // namespace braid::sm80::forward
