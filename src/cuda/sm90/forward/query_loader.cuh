// The warps that fetch the block's queries and prepare them.
//
// The math warps copy an assignment's queries to registers as it starts. That leaves all its time to prepare
// the next ones in the same buffer, so norm, RoPE and shifts cost the tensor cores nothing.
#pragma once

#include "cuda/forward/query_preparation.cuh"
#include "cuda/sm90/forward/dispatcher.cuh"
#include "cuda/sm90/forward/query_side.cuh"

namespace braid::sm90::forward {

/// The dispatcher's work is slow, so it is done a whole turn ahead, before there is room for the queries.
/// Returns the barrier that says they are ready.
template <typename Config>
__device__ ptx::Barrier& dispatch(const QueryParams& params, QuerySide<Config>& shared, std::uint32_t turn) {
  Dispatcher<Config> dispatcher(params, shared, turn);
  dispatcher.choose();

  dispatcher.begin_walk();
  ptx::Barrier& ready = shared.query_ring.acquire(query_cursor(turn));
  arrive_as_warp(shared.assignment_posted);
  dispatcher.fetch_queries();
  return ready;
}

/// `warp` counts among the query warps. The first of them is also the dispatcher.
template <typename Config>
__device__ void load_queries(const QueryParams& params, QuerySide<Config>& shared, int warp) {
  for (std::uint32_t turn = 0;; ++turn) {
    ptx::Barrier& ready =
        warp == 0 ? dispatch(params, shared, turn) : shared.query_ring.acquire(query_cursor(turn));
    if (warp > 0) shared.queries_landed.wait(turn % 2);
    const Assignment& assignment = shared.assignment(turn);
    if (assignment.ends_work()) return arrive_as_warp(ready);

    // The math warps prepare the first queries themselves. With nothing to prepare, the dispatcher goes on to
    // the next turn while the other warps wait for the queries.
    if (const cuda::QueryPreparation preparation(params, assignment, shared.queries);
        turn > 0 && preparation.is_needed()) {
      shared.queries_landed.wait(turn % 2);
      preparation.template run<2>({warp, kQueryWarps});
    }
    arrive_as_warp(ready);
  }
}

/// With nothing else to do yet, the math warps prepare the first queries far sooner than the query warps
/// could. `warp` counts among them.
template <typename Config>
__device__ void prepare_first_queries(const QueryParams& params, QuerySide<Config>& shared, int warp) {
  shared.queries_landed.wait(0);
  const Assignment& assignment = shared.assignment(0);
  const cuda::QueryPreparation preparation(params, assignment, shared.queries);
  if (assignment.ends_work() || !preparation.is_needed()) return;
  preparation.template run<8>({warp, kMathWarps});
  ptx::sync_threads<kMathWarps * cuda::kWarpSize>(kFirstQueries);
}

}  // namespace braid::sm90::forward
