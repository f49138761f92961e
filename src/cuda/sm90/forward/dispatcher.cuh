// The warp that chooses what its block does next.
//
// When all tiles cost the same, each block takes every nth. Under a mask they do not, and blocks draw them
// from a counter. This warp also writes the results of hidden queries, so a tile with no live one never
// reaches the math warps.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/sm90/forward/shared.cuh"
#include "cuda/team.cuh"

namespace braid::sm90::forward {

template <typename Config>
class Dispatcher {
 public:
  __device__ Dispatcher(const Params& params, Shared<Config>& shared, std::uint32_t turn)
      : params_(params), shared_(shared), turn_(turn), assignment_(shared.assignment(turn)) {}

  /// Finds the next leg of the last tile, or the next tile with a live query, or the end of the work.
  __device__ void choose() {
    int index = static_cast<int>(blockIdx.x);
    int leg = 0;
    if (turn_ > 0) {
      const Assignment& last = shared_.assignment(turn_ - 1);
      index = cuda::uniform(last.index);
      leg = cuda::uniform(last.leg + 1 < params_.plan.legs.size() ? last.leg + 1 : 0);
      if (leg == 0) index = claim_after(index);
    }
    for (const int count = cuda::uniform(params_.plan.work_count()); index < count;
         index = claim_after(index)) {
      describe(index, leg);
      if (cuda::any_lane(assignment_.facts.mask.present())) hide_rows();
      if (cuda::any_lane(assignment_.live.any())) return;
    }
    if (ptx::elect_one()) assignment_.tile.rows = {};
    __syncwarp();
  }

  __device__ void begin_walk() {
    if (assignment_.ends_work()) return;
    const Walk walk(params_.plan, assignment_.row_cursors, assignment_.tile,
                    params_.plan.legs[assignment_.leg], [&](int row) { return assignment_.live.has(row); });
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
    load_tile<Config>(shared_.queries, map, first_site(assignment_.tile), shared_.queries_landed, params_);
  }

 private:
  using Element = typename Config::Element;

  __device__ static Site first_site(const plan::Tile& tile) {
    return {tile.sample, tile.rows.begin, tile.head};
  }

  /// It will begin with the same queries as this one did, and can do nothing until they come.
  __device__ void prefetch_next_round() const {
    if (params_.round.is_last) return;
    shared_.queries.prefetch(params_.queries[0].q,
                             first_site(params_.plan.work(static_cast<int>(blockIdx.x))));
  }

  [[nodiscard]] __device__ int claim_after(int index) const {
    if (params_.claimed != nullptr)
      index = cuda::uniform(cuda::lane_index() == 0 ? atomicAdd(params_.claimed, 1) : 0);
    return index + static_cast<int>(gridDim.x);
  }

  __device__ void describe(int index, int leg) {
    const plan::Tile tile = params_.plan.work(index);
    copy_facts(params_.queries[tile.rows.piece].facts);
    const QueryFacts& facts = assignment_.facts;
    const Site site = first_site(tile);
    if (ptx::elect_one()) {
      assignment_.live = plan::Bits::first(tile.rows.size());
      assignment_.tile = tile;
      assignment_.index = index;
      assignment_.leg = leg;
      assignment_.key_head = tile.head / params_.heads_per_key_head;
      assignment_.out = RowTarget::of<Element>(facts.out, site);
      assignment_.lse = facts.lse.present() ? facts.lse.at<float>(site) : nullptr;
      assignment_.lse_row_stride = facts.lse.row_stride;
    }
    __syncwarp();
  }

  /// These warps have too few registers to hold the facts, and shared memory is the next nearest place.
  __device__ void copy_facts(const QueryFacts& facts) {
    constexpr int kWords = sizeof(QueryFacts) / sizeof(std::uint64_t);
    for (int word = ptx::fresh_lane_index(); word < kWords; word += cuda::kWarpSize) {
      memcpy(reinterpret_cast<std::uint64_t*>(&assignment_.facts) + word,
             static_cast<const std::uint64_t*>(__builtin_assume_aligned(&facts, 8)) + word,
             sizeof(std::uint64_t));
    }
    __syncwarp();
  }

  /// Takes the hidden rows out of the assignment and, once for each tile, writes their results.
  __device__ void hide_rows() {
    const plan::Tile& tile = assignment_.tile;
#pragma unroll 1
    for (int word = 0; word < plan::Bits::kWords; ++word) {
      const int first = word * plan::kWordBits;
      const int row = tile.rows.begin + first + cuda::lane_index();
      const std::uint32_t hidden =
          cuda::ballot(row < tile.rows.end && !is_live(assignment_.facts.mask, {tile.sample, row}));
      if (hidden == 0) continue;
      if (ptx::elect_one()) assignment_.live.words[word] &= ~hidden;
      if (cuda::any_lane(assignment_.leg == 0)) blank_rows(first, hidden);
    }
    __syncwarp();
  }

  /// `rows` has a bit for each row from `first` on.
  __device__ void blank_rows(int first, std::uint32_t rows) const {
    constexpr int kChunk = sizeof(uint4) / sizeof(Element);
    constexpr int kRowLanes = Config::kChannels / kChunk;
    constexpr int kRowsAtOnce = cuda::kWarpSize / kRowLanes;
    const int lane = ptx::fresh_lane_index();
    if (assignment_.lse != nullptr && (rows >> lane & 1) != 0)
      assignment_.lse[(first + lane) * assignment_.lse_row_stride] = -cuda::kInfinity;

    const int channel = lane % kRowLanes * kChunk;
    const std::int64_t row_bytes = assignment_.out.row_bytes;
    std::byte* target =
        assignment_.out.first + (first + lane / kRowLanes) * row_bytes + channel * sizeof(Element);
    rows = channel < params_.head_dim ? rows >> lane / kRowLanes : 0;
#pragma unroll
    for (int row = 0; row < plan::kWordBits; row += kRowsAtOnce, target += kRowsAtOnce * row_bytes) {
      ptx::store_if((rows >> row & 1) != 0, target, {});
    }
  }

  const Params& params_;
  Shared<Config>& shared_;
  std::uint32_t turn_;
  Assignment& assignment_;
};

}  // namespace braid::sm90::forward
