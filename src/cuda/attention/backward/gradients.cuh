// A warp's dK and dV accumulators, and their epilogue.
#pragma once

#include <utility>

#include "cuda/attention/backward/terms.cuh"
#include "cuda/attention/backward/work_tile.cuh"
#include "cuda/tile/epilogue_staging.cuh"

namespace braid::cuda {

enum class GradientOf : std::uint8_t { kKeys, kValues };

/// The gradient and the rows that a 16-row block holds.
struct BlockRole {
  GradientOf tensor;
  int first_row;
};

template <typename Element, int kChannels>
struct TileGradients {
  using Rows = Accumulator<kChannels>;

  Rows blocks[2];  ///< dK has yet to be multiplied by the softmax scale, and dV by kWeightUnit.

  __device__ void clear() {
    for_each_four([](float4& four, int /*index*/) { four = {}; });
  }

  /// Call before each step, with the number of `steps` done. Flushes the sums to memory after each chunk.
  template <int kStepQueries>
  __device__ __forceinline__ void begin_step(const BackwardParams& params, unsigned steps, int warp) {
    if (any_lane(steps % (kChunkQueries / kStepQueries) != 0 || steps == 0)) [[likely]]
      return;
    add_earlier_chunks<kStepQueries>(params, steps, warp);
    float4* const chunks = chunks_of(params, warp);
    for_each_four([&](float4& four, int index) { chunks[index * kWarpSize] = std::exchange(four, {}); });
  }

  /// Call after the tile's last step. Returns false if another thread block will store the sums.
  template <int kStepQueries>
  __device__ __forceinline__ bool end_tile(const BackwardParams& params, const KeyWorkTile& work,
                                           unsigned steps, int warp) {
    add_earlier_chunks<kStepQueries>(params, steps, warp);
    return !any_lane(work.split_tile >= 0) || reduce_splits(params.split_q, work, warp);
  }

  /// A gradient that overflows fp16 becomes infinite, which is what a loss scaler looks for.
  __device__ __forceinline__ void store(const BackwardParams& params, const KeyWorkTile& work,
                                        const BlockRole (&roles)[2], int first_channel,
                                        EpilogueStaging<Element>& staging) {
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      const auto [tensor, first_row] = roles[block];
      const bool of_keys = tensor == GradientOf::kKeys;
      const float scale = of_keys ? params.scale : kWeightUnit<Element>;
      const bool live[] = {work.live.has(first_row + warp_row(0)), work.live.has(first_row + warp_row(1))};
      blocks[block].for_each([&](float& sum, int row, int /*index*/) { sum = live[row] ? sum * scale : 0; });

      RowTarget target = of_keys ? work.key_gradient : work.value_gradient;
      target.first += first_channel * sizeof(Element);
      const int channels = (of_keys ? params.head_dim : params.value_dim) - first_channel;
      store_rows<Rounding::kNearest>(target, work.rows, first_row, channels, blocks[block], staging);
    }
  }

 private:
  static constexpr int kFours = kLaneRows * Rows::kPerRow / 4;

  static constexpr int kChunkQueries = chunk_rows(kDTypeOf<Element>);

  template <int kStepQueries>
  __device__ __forceinline__ void add_earlier_chunks(const BackwardParams& params, unsigned steps, int warp) {
    if (any_lane(steps > unsigned{kChunkQueries / kStepQueries})) add(chunks_of(params, warp));
  }

  /// The split-Q reduction. Each warp stores its partial result. The last to arrive sums them all in a fixed
  /// order and returns true.
  __device__ __forceinline__ bool reduce_splits(const SplitQ& split_q, const KeyWorkTile& work, int warp) {
    const auto sums_of = [&](int part) {
      const int rows = (work.split_tile * split_q.parts + part) * kKeyWarps + warp;
      return split_q.sums + (rows * 2 * kFours * kWarpSize + ptx::fresh_lane_index());
    };
    float4* const own = sums_of(work.part);
    for_each_four([&](const float4& four, int index) { own[index * kWarpSize] = four; });
    __threadfence();
    __syncwarp();
    int* const arrivals = split_q.arrivals + work.split_tile * kKeyWarps + warp;
    if (uniform(lane_index() == 0 ? atomicAdd(arrivals, 1) : 0) + 1 < split_q.parts) return false;

    __threadfence();
    clear();
#pragma unroll 1
    for (int part = 0; part < split_q.parts; ++part) add(sums_of(part));
    return true;
  }

  [[nodiscard]] __device__ static float4* chunks_of(const BackwardParams& params, int warp) {
    return params.chunks +
           ((blockIdx.x * kKeyWarps + warp) * 2 * kFours * kWarpSize + ptx::fresh_lane_index());
  }

  /// `sums` points at this lane's first float4.
  __device__ __forceinline__ void add(const float4* sums) {
    for_each_four([&](float4& four, int index) {
      if (index % (kFours / 2) == 0) ptx::keep_order();  // More loads in flight would spill.
      const float4 more = __ldcg(sums + index * kWarpSize);
      four = {four.x + more.x, four.y + more.y, four.z + more.z, four.w + more.w};
    });
  }

  /// Calls `visit(float4, index)` for all registers of both blocks.
  template <typename Visit>
  __device__ __forceinline__ void for_each_four(Visit visit) {
#pragma unroll
    for (int index = 0; index < 2 * kFours; ++index)
      blocks[index / kFours].with_four(index % kFours, [&](float4& four) { visit(four, index); });
  }
};

}  // namespace braid::cuda
