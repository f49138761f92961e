// The query warps: producers that load Q and apply its norm, RoPE and shift.
//
// The consumer warps copy Q to registers as a work tile starts, if it fits. The next Q is then prepared in
// the same buffer while that tile runs, so the transforms cost no tensor core time.
#pragma once

#include "cuda/attention/forward/query_preparation.cuh"
#include "cuda/sm90/forward/query_side.cuh"
#include "cuda/sm90/forward/tile_scheduler.cuh"

namespace braid::sm90::forward {

/// Scheduling is slow, so it runs one work tile ahead, before Q's buffer is free. Returns the barrier at
/// which to arrive once Q is ready.
template <typename Config>
__device__ ptx::Barrier& schedule_next(const QueryParams& params, QuerySide<Config>& shared,
                                       std::uint32_t work_number) {
  TileScheduler<Config> scheduler(params, shared, work_number);
  scheduler.choose();

  scheduler.begin_iteration();
  ptx::Barrier& ready = shared.query_pipeline.acquire(PipelineState<1>::after(work_number));
  arrive_as_warp(shared.work_posted);
  scheduler.fetch_queries();
  return ready;
}

/// `warp` is the index among the query warps. Warp 0 also runs the tile scheduler.
template <typename Config>
__device__ void load_queries(const QueryParams& params, QuerySide<Config>& shared, int warp) {
  for (std::uint32_t work_number = 0;; ++work_number) {
    ptx::Barrier& ready = warp == 0 ? schedule_next(params, shared, work_number)
                                    : shared.query_pipeline.acquire(PipelineState<1>::after(work_number));
    if (warp > 0) shared.queries_landed.wait(work_number % 2);
    const WorkTile& work = shared.work(work_number);
    if (work.ends_work()) return arrive_as_warp(ready);

    // The consumer warps prepare the first Q themselves. If there is nothing to prepare, warp 0 goes on to
    // schedule the next work tile while the other query warps wait for the load.
    if (const cuda::QueryPreparation preparation(params, work, shared.queries);
        work_number > 0 && preparation.is_needed()) {
      shared.queries_landed.wait(work_number % 2);
      preparation.template run<2>({warp, kQueryWarps});
    }
    arrive_as_warp(ready);
  }
}

/// The eight consumer warps are still idle, and prepare the first Q much faster than the three query warps
/// would. `warp` is the index among the consumer warps.
template <typename Config>
__device__ void prepare_first_queries(const QueryParams& params, QuerySide<Config>& shared, int warp) {
  shared.queries_landed.wait(0);
  const WorkTile& work = shared.work(0);
  const cuda::QueryPreparation preparation(params, work, shared.queries);
  if (work.ends_work() || !preparation.is_needed()) return;
  preparation.template run<8>({warp, kMathWarps});
  ptx::sync_threads<kMathWarps * cuda::kWarpSize>(kFirstQueries);
}

/// Warp 0 is the key loader, the rest of its warpgroup are the query warps, and the others are consumers.
template <typename KeyLoader, typename Mainloop, typename Params, typename Shared>
__device__ __forceinline__ void run_warp_roles(const Params& params, Shared& shared, int warp) {
  if (warp < kGroupWarps) {
    ptx::shrink_registers<kProducerRegisters>();
    if (warp < 1) {
      KeyLoader(params, shared).run();
    } else {
      load_queries(params, shared, warp - 1);
    }
  } else {
    ptx::grow_registers<kMathRegisters>();
    Mainloop(params, shared, warp - kGroupWarps).run();
  }
}

}  // namespace braid::sm90::forward
