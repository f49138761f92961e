// The warps that choose the block's tiles, fetch their queries and apply norm and RoPE to them.
//
// The math warps copy a tile's queries to registers as it starts. That leaves a whole tile's time to prepare
// the next ones in the same buffer, so the transform costs the tensor cores nothing.
#pragma once

#include "cuda/sm90/query_transform.cuh"
#include "cuda/sm90/shared.cuh"

namespace braid::sm90 {

template <typename Config>
class QueryLoader {
 public:
  /// `warp` counts among the query warps. The first of them leads.
  __device__ QueryLoader(const Params& params, Shared<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  __device__ void run() {
    std::uint32_t tile = 0;
    for (int index = static_cast<int>(blockIdx.x); index < params_.work_count;
         index += static_cast<int>(gridDim.x), ++tile) {
      ptx::Barrier& ready = shared_.query_ring.acquire(query_cursor(tile));
      if (warp_ == 0) post(plan_of(params_).work(index, params_.heads), shared_.assignment(tile));
      shared_.queries_landed.wait(tile % 2);
      if (tile > 0 && queries_need_transform(params_, shared_)) {
#pragma unroll 1
        for (int row = warp_; row < kSwizzleRows; row += kQueryWarps) {
          QueryTransform<Config, 2>(params_, shared_, shared_.assignment(tile).work, row).run();
        }
      }
      arrive_as_warp(ready);
    }
    post_end(tile);
  }

 private:
  /// Tells the key loader of a tile, and fetches its queries.
  __device__ void post(const plan::Work& work, Assignment& assignment) {
    const QuerySource& source = params_.queries[work.rows.piece];
    copy_facts(source.facts);
    if (!ptx::elect_one()) return;

    const QueryFacts& facts = shared_.query_facts;
    const Site site{work.sample, work.rows.begin, work.head};
    using Element = typename Config::Element;
    assignment = {.work = work,
                  .out = reinterpret_cast<std::byte*>(facts.out.at<Element>(site)),
                  .out_row_bytes = facts.out.row_stride * std::int64_t{sizeof(Element)},
                  .lse = facts.lse.present() ? facts.lse.at<float>(site) : nullptr,
                  .lse_row_stride = facts.lse.row_stride};
    shared_.assignment_posted.arrive();
    if (params_.queries.is_uploaded()) ptx::acquire_tensor_map(source.q);
    shared_.queries.load(source.q, site, shared_.queries_landed);
  }

  /// These warps have too few registers to hold the facts, and shared memory is the next nearest place.
  __device__ void copy_facts(const QueryFacts& facts) {
    constexpr int kWords = sizeof(QueryFacts) / sizeof(std::uint64_t);
    for (int word = ptx::fresh_lane_index(); word < kWords; word += cuda::kWarpSize) {
      memcpy(reinterpret_cast<std::uint64_t*>(&shared_.query_facts) + word,
             static_cast<const std::uint64_t*>(__builtin_assume_aligned(&facts, 8)) + word,
             sizeof(std::uint64_t));
    }
    __syncwarp();
  }

  __device__ void post_end(std::uint32_t tile) {
    ptx::Barrier& ready = shared_.query_ring.acquire(query_cursor(tile));
    if (warp_ == 0 && ptx::elect_one()) {
      shared_.assignment(tile).work.rows = {};
      shared_.assignment_posted.arrive();
    }
    arrive_as_warp(ready);
  }

  const Params& params_;
  Shared<Config>& shared_;
  int warp_;
};

}  // namespace braid::sm90
