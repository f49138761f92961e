// A warp's rows of a tangent kernel over a tile's earlier chunks, in global memory.
#pragma once

#include "cuda/attention/forward/partial.cuh"
#include "cuda/attention/tangent/softmax.cuh"

namespace braid::cuda {

/// It holds three means under the same weights P / l, so each merges as an output does.
template <int kChannels>
class TangentPartial {
 public:
  using Means = Dual<Accumulator<kChannels>>;

  __device__ __forceinline__ void store(Means& means, TangentTotals& totals) {
    static_assert(sizeof(TangentPartial) == kWarpRows * tangent_row_bytes(2 * kChannels));
    means_.primal.store(means.primal, totals.row_stats);
    means_.tangent.store(means.tangent, totals.row_stats);
    lse_tangents_.store(totals.lse_tangents, totals.row_stats);
  }

  __device__ __forceinline__ void merge_into(Means& means, TangentTotals& totals,
                                             const SoftmaxScale& scale) const {
    Dual<TangentTotals> copies{totals, totals};
    means_.primal.merge_into(means.primal, copies.primal.row_stats, scale);
    ptx::keep_order();
    means_.tangent.merge_into(means.tangent, copies.tangent.row_stats, scale);
    lse_tangents_.merge_into(totals.lse_tangents, totals.row_stats, scale);
  }

 private:
  Dual<Partial<kChannels>> means_;
  Partial<kLseTangentColumns> lse_tangents_;
};

}  // namespace braid::cuda
