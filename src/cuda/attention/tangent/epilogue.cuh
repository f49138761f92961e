// The epilogue of the tangent kernels: stores a warp's rows of O and O', and their LSE and its tangent.
#pragma once

#include "cuda/attention/forward/epilogue.cuh"
#include "cuda/attention/tangent/softmax.cuh"

namespace braid::cuda {

__device__ __forceinline__ void store_lse_tangent(const TangentParams& params, const QueryWorkTile& work,
                                                  int first_row, const TangentTotals& totals) {
  const Output& target = params.lse_tangents[work.tile.rows.piece];
  if (!target.present() || ptx::fresh_lane_index() % kQuadLanes != 0) return;
#pragma unroll
  for (int index = 0; index < kLaneRows; ++index) {
    const int row = first_row + warp_row(index);
    if (work.live.has(row))
      target.at<float>(work.tile.first_site())[row * target.row_stride] = totals.lse_tangents.at(index, 0);
  }
}

/// Stores O, O' and the LSE. `channels` is the number of packed channels that exist from `work.out` on.
template <typename Element, int kChannels>
__device__ __forceinline__ void tangent_epilogue(const ForwardParams& params, const QueryWorkTile& work,
                                                 int first_row, int channels,
                                                 Dual<Accumulator<kChannels>>& means,
                                                 const TangentTotals& totals,
                                                 EpilogueStaging<Element>& staging) {
  expose_underflow<Element>(means.primal, totals.row_stats, params.key_count);
  store_lse(work, first_row, totals.row_stats, params.scale, params.keeps_remainders);
#pragma unroll
  for (int channel = 0; channel < kChannels; channel += kTangentGroup) {
    Dual<Accumulator<kTangentGroup>> group;
    group.primal.for_each([&](float& out, int row, int index) {
      out = means.primal.at(row, channel / kQuadLanes + index);
      group.tangent.at(row, index) =
          fmaf(-totals.lse_tangents.at(row, 0), out, means.tangent.at(row, channel / kQuadLanes + index));
    });

    // Unlike a mean of values, a tangent can truly overflow, so it is not clamped.
    const int first = packed_channel(channel);
    RowTarget target{work.out.first + first * sizeof(Element), work.out.row_bytes};
    store_rows<Rounding::kClamped>(target, work.live, first_row, channels - first, group.primal, staging);
    target.first += kTangentGroup * sizeof(Element);
    store_rows<Rounding::kNearest>(target, work.live, first_row, channels - first, group.tangent, staging);
  }
}

}  // namespace braid::cuda
