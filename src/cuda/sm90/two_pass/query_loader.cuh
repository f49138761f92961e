// The query warps of the dQ kernel. Each brings one operand of the next tile: Q, dO, or the LSE and delta.
#pragma once

#include <numbers>

#include "cuda/sm90/forward/query_loader.cuh"
#include "cuda/sm90/forward/shared.cuh"
#include "cuda/sm90/two_pass/params.h"

namespace braid::sm90::two_pass {

/// P = exp2(S * scale * log2(e) + offset), and dS = P * (dP - delta).
struct alignas(8) RowTerms {
  float offset;
  float delta;
};

/// The added members share `query_pipeline` with Q.
template <typename Config>
struct QueryShared : forward::Shared<Config> {
  SharedTile<typename Config::Element, kTileRows, Config::kChannels> out_gradients;
  RowTerms terms[kTileRows];
};

__device__ __forceinline__ void load_terms(const QueryKernelParams& params, const plan::Tile& tile,
                                           RowTerms (&rows)[kTileRows]) {
  const QueryTerms* const first =
      params.terms + (tile.sample * params.plan.heads + tile.head) * params.query_count + tile.first_query;
#pragma unroll
  for (int start = 0; start < kTileRows; start += cuda::kWarpSize) {
    const int row = start + cuda::lane_index();
    const QueryTerms terms = row < tile.rows.size() ? first[row] : QueryTerms{};
    rows[row] = {-terms.lse * std::numbers::log2e_v<float>, terms.delta};
  }
}

/// `warp` is the index among the query warps. Hidden rows are not zeroed, since no product sums over queries.
template <typename Config>
__device__ void load_query_operands(const QueryKernelParams& params, QueryShared<Config>& shared, int warp) {
  static_assert(forward::kQueryWarps == 3);
  for (std::uint32_t work_number = 0;; ++work_number) {
    ptx::Barrier& ready = warp == 0 ? forward::schedule_next(params, shared, work_number)
                                    : shared.query_pipeline.acquire(PipelineState<1>::after(work_number));
    if (warp > 0) shared.work_posted.wait(work_number % 2);
    const forward::WorkTile& work = shared.work(work_number);
    if (work.ends_work()) return arrive_as_warp(ready);

    if (warp == 1) {
      const CUtensorMap& map = params.out_gradients[cuda::uniform(work.tile.rows.piece)];
      if (params.out_gradients.is_uploaded()) ptx::acquire_tensor_map(map);
      if (ptx::elect_one()) shared.out_gradients.load(map, work.tile.first_site(), ready);
      continue;
    }
    if (warp == 2) {
      load_terms(params, work.tile, shared.terms);
      shared.queries_landed.wait(work_number % 2);
    }
    arrive_as_warp(ready);
  }
}

}  // namespace braid::sm90::two_pass
