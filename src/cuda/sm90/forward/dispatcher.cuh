// The warp that chooses what its block does next.
//
// When all tiles cost the same, each block takes every nth, and then its share of the last wave. Under a mask
// they do not, and blocks draw them from a counter. This warp also writes the results of hidden queries, so a
// tile with no live one never reaches the math warps.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/sm90/forward/query_side.cuh"
#include "cuda/team.cuh"

namespace braid::sm90::forward {

template <typename Config>
class Dispatcher {
 public:
  __device__ Dispatcher(const QueryParams& params, QuerySide<Config>& shared, std::uint32_t turn)
      : params_(params), shared_(shared), turn_(turn), assignment_(shared.assignment(turn)) {}

  /// Finds the next leg of the last tile, or the next tile with a live query, or the end of the work.
  __device__ void choose() {
    int index = divert(block());
    int leg = 0;
    if (turn_ > 0) {
      const Assignment& last = shared_.assignment(turn_ - 1);
      index = cuda::uniform(last.index);
      leg = cuda::uniform(last.leg + 1 < params_.plan.legs.size() ? last.leg + 1 : 0);
      if (leg == 0) index = claim_after(index);
    }
    for (const int count = cuda::uniform(params_.plan.work_count()); index < count && has_steps(index);
         index = claim_after(index)) {
      describe(index, leg);
      assignment_.hide_rows<Element, Config::kChannels>(params_.value_dim);
      if (cuda::any_lane(assignment_.live.any())) return;
    }
    if (ptx::elect_one()) assignment_.tile.rows = {};
    __syncwarp();
  }

  __device__ void begin_walk() {
    if (assignment_.ends_work()) return;
    Walk<Config> walk(params_.plan, assignment_.row_cursors, assignment_.tile,
                      params_.plan.legs[assignment_.leg], [&](int row) { return assignment_.live.has(row); });
    if (const int shared = assignment_.index - wave().first_tile; cuda::any_lane(shared >= 0))
      walk.narrow(wave().steps_of(block(), shared));
    if (ptx::elect_one()) assignment_.place = walk.place();
    __syncwarp();
  }

  __device__ void fetch_queries() {
    cuda::follow_previous_kernel();
    const bool ends_work = assignment_.ends_work();
    if (!ptx::elect_one()) return;
    if (ends_work) {
      shared_.queries_landed.arrive();
      if constexpr (Config::kExtra == Extra::kCarry) prefetch_next_round();
      return;
    }
    const CUtensorMap& map = params_.queries[assignment_.tile.rows.piece].q;
    if (params_.queries.is_uploaded()) ptx::acquire_tensor_map(map);
    load_tile<Config>(shared_.queries, map, assignment_.tile.first_site(), shared_.queries_landed, params_);
  }

 private:
  using Element = typename Config::Element;

  [[nodiscard]] __device__ static int block() { return static_cast<int>(blockIdx.x); }
  [[nodiscard]] __device__ const plan::LastWave& wave() const { return params_.last_wave; }

  /// It will begin with the same queries as this one did, and can do nothing until they come.
  __device__ void prefetch_next_round() const {
    if (params_.round.is_last) return;
    shared_.queries.prefetch(params_.queries[0].q, params_.plan.work(block()).first_site());
  }

  [[nodiscard]] __device__ int claim_after(int index) const {
    if (index >= wave().first_tile) return index + 1;
    if (params_.claimed != nullptr)
      index = cuda::uniform(cuda::lane_index() == 0 ? atomicAdd(params_.claimed, 1) : 0);
    return divert(index + static_cast<int>(gridDim.x));
  }

  /// From the tile that the block would take if the last wave were not shared.
  [[nodiscard]] __device__ int divert(int index) const {
    return index < wave().first_tile ? index : wave().first_tile + wave().first_tile_of(block());
  }

  [[nodiscard]] __device__ bool has_steps(int index) const {
    return index < wave().first_tile || wave().steps_of(block(), index - wave().first_tile).size() > 0;
  }

  __device__ void describe(int index, int leg) {
    const plan::Tile tile = params_.plan.work(index);
    if (ptx::elect_one()) {
      const int shared = index - wave().first_tile;
      const bool owns = wave().is_owner(block());
      assignment_.index = index;
      assignment_.own_part = shared >= 0 && !owns ? plan::LastWave::part_of(block(), shared) : -1;
      assignment_.other_parts = shared >= 0 && owns ? wave().parts_of(shared) : plan::Interval{};
    }
    assignment_.describe<Element>(params_, params_.queries[tile.rows.piece].facts, tile, leg);
  }

  const QueryParams& params_;
  QuerySide<Config>& shared_;
  std::uint32_t turn_;
  Assignment& assignment_;
};

}  // namespace braid::sm90::forward
