// A warp's rows of a tile's gradients, and how they leave.
#pragma once

#include "cuda/backward/assignment.cuh"
#include "cuda/outbox.cuh"

namespace braid::cuda {

template <typename Element, int kChannels>
struct TileGradients {
  using Rows = Accumulator<kChannels>;

  Rows keys;  ///< Less the scale.
  Rows values;

  __device__ void clear() {
    for_each_four([](float4& four, int /*index*/) { four = {}; });
  }

  /// Returns true in the warp that brings the last part of these rows, which then holds the sum of all. They
  /// are added in a fixed order.
  __device__ __forceinline__ bool pool(const Sharing& sharing, const KeyAssignment& assignment, int warp) {
    const auto sums_of = [&](int part) {
      const int rows = (assignment.shared_tile * sharing.parts + part) * kKeyWarps + warp;
      return sharing.sums + (rows * 2 * kFours * kWarpSize + ptx::fresh_lane_index());
    };
    float4* const own = sums_of(assignment.part);
    for_each_four([&](const float4& four, int index) { own[index * kWarpSize] = four; });
    __threadfence();
    __syncwarp();
    int* const arrivals = sharing.arrivals + assignment.shared_tile * kKeyWarps + warp;
    if (uniform(lane_index() == 0 ? atomicAdd(arrivals, 1) : 0) + 1 < sharing.parts) return false;

    __threadfence();
    clear();
#pragma unroll 1
    for (int part = 0; part < sharing.parts; ++part) {
      const float4* const other = sums_of(part);
      for_each_four([&](float4& four, int index) {
        const float4 more = __ldcg(other + index * kWarpSize);
        four = {four.x + more.x, four.y + more.y, four.z + more.z, four.w + more.w};
      });
    }
    return true;
  }

  /// A gradient that overflows fp16 becomes infinite, which is what a loss scaler looks for.
  __device__ __forceinline__ void store(const BackwardParams& params, const KeyAssignment& assignment,
                                        int first_row, int first_channel, Outbox<Element>& outbox) {
    const bool upper = assignment.live.has(first_row + warp_row(0));
    const bool lower = assignment.live.has(first_row + warp_row(1));
    for_each_four([&](float4& four, int /*index*/) {
      four = {upper ? four.x : 0, upper ? four.y : 0, lower ? four.z : 0, lower ? four.w : 0};
    });
    keys.scale_rows({params.scale, params.scale});
    const auto store_slice = [&](RowTarget target, int channels, const Rows& rows) {
      target.first += first_channel * sizeof(Element);
      store_rows<Rounding::kNearest>(target, assignment.rows, first_row, channels - first_channel, rows,
                                     outbox);
    };
    store_slice(assignment.key_gradient, params.head_dim, keys);
    store_slice(assignment.value_gradient, params.value_dim, values);
  }

 private:
  static constexpr int kFours = kLaneRows * Rows::kPerRow / 4;

  /// Calls `visit(four registers, their number)`. The first two are of the lane's upper row.
  template <typename Visit>
  __device__ __forceinline__ void for_each_four(Visit visit) {
#pragma unroll
    for (int index = 0; index < 2 * kFours; ++index)
      (index < kFours ? keys : values).with_four(index % kFours, [&](float4& four) { visit(four, index); });
  }
};

}  // namespace braid::cuda
