// The warps that fetch the block's queries and prepare them.
//
// The math warps copy an assignment's queries to registers as it starts. That leaves all its time to prepare
// the next ones in the same buffer, so norm, RoPE and shifts cost the tensor cores nothing.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/sm90/dispatcher.cuh"
#include "cuda/sm90/query_transform.cuh"
#include "cuda/sm90/shared.cuh"

namespace braid::sm90 {

/// The dispatcher's work is slow, so it is done a whole turn ahead, before there is room for the queries. Returns
/// the barrier that says they are ready.
template <typename Config>
__device__ ptx::Barrier& dispatch(const Params& params, Shared<Config>& shared, std::uint32_t turn) {
  Dispatcher<Config> dispatcher(params, shared, turn);
  dispatcher.choose();

  // At the start the math warps are waiting. If they have queries to prepare, they do so during the walk.
  const bool urgent = turn == 0 && need_transform(params, shared.assignment(turn).facts);
  if (urgent) {
    cuda::follow_previous_kernel();
    dispatcher.fetch_queries();
  }
  dispatcher.begin_walk();
  if (turn == 0) cuda::follow_previous_kernel();
  ptx::Barrier& ready = shared.query_ring.acquire(query_cursor(turn));
  arrive_as_warp(shared.assignment_posted);
  if (!urgent) dispatcher.fetch_queries();
  return ready;
}

/// `warp` counts among the query warps. The first of them is also the dispatcher.
template <typename Config>
__device__ void load_queries(const Params& params, Shared<Config>& shared, int warp) {
  // If the arguments say all, the first tile is planned while the kernel before this one is still running.
  if (warp > 0 || params.plan_is_in_memory) cuda::follow_previous_kernel();
  for (std::uint32_t turn = 0;; ++turn) {
    ptx::Barrier& ready = warp == 0 ? dispatch(params, shared, turn) : shared.query_ring.acquire(query_cursor(turn));
    if (warp > 0) shared.queries_landed.wait(turn % 2);
    const Assignment& assignment = shared.assignment(turn);
    if (assignment.ends_work()) return arrive_as_warp(ready);

    // The math warps prepare the first queries themselves. With nothing to prepare, the dispatcher goes on to
    // the next turn while the other warps wait for the queries.
    if (turn > 0 && queries_need_preparing(params, assignment)) {
      shared.queries_landed.wait(turn % 2);
#pragma unroll 1
      for (int row = warp; row < kSwizzleRows; row += kQueryWarps)
        prepare_queries<2>(params, shared, assignment, row);
    }
    arrive_as_warp(ready);
  }
}

}  // namespace braid::sm90
