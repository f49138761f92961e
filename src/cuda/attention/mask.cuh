// Applies masks to a warp's scores for one step.
#pragma once

#include <bit>
#include <cstdint>
#include <tuple>

#include "base/entry.h"
#include "cuda/tile/accumulator.cuh"
#include "plan/plan.h"

namespace braid::cuda {

using StepScores = Accumulator<plan::Bits::kSize>;

/// Overwrites masked scores, so a NaN among them does no harm. `rows` has the warp's 16 masks.
template <int kColumns>
__device__ __forceinline__ void hide_scores(Accumulator<kColumns>& scores, const plan::Bits* rows,
                                            float hidden = -kInfinity) {
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) {
    plan::Bits bits = rows[warp_row(row)];
#pragma unroll
    for (std::uint32_t& word : bits.words) word >>= StepScores::first_column();
#pragma unroll
    for (int index = 0; index < Accumulator<kColumns>::kPerRow; ++index) {
      if (!bits.has(StepScores::column_offset(index))) scores.at(row, index) = hidden;
    }
  }
}

/// The rectangle of a dense mask that covers a warp's scores.
struct DenseBlock {
  std::int64_t offset;  ///< Of its first entry.
  int rows;             ///< At least 1. Scores in later rows are never stored.
  int keys;

  /// Starts at the tile's row `first_row`. The arguments must be warp-uniform.
  __device__ static DenseBlock of(const Input& mask, const plan::Tile& tile, int first_row, int first_key,
                                  int keys) {
    const int row = min(first_row, tile.rows.size() - 1);
    const std::int64_t offset =
        mask.offset_of({tile.sample, tile.first_query + row, tile.head}) + first_key * mask.channel_stride;
    return {uniform(offset), uniform(tile.rows.size() - row), uniform(keys)};
  }

  template <typename Entry>
  [[nodiscard]] __device__ const Entry* first(const Input& mask) const {
    return static_cast<const Entry*>(mask.data) + offset;
  }
};

__device__ __forceinline__ float bias_of(BoolEntry entry) { return entry.hides() ? -kInfinity : 0; }
__device__ __forceinline__ float bias_of(HalfEntry entry) {
  return __half2float(__ushort_as_half(entry.bits));
}
__device__ __forceinline__ float bias_of(BFloatEntry entry) {
  return __uint_as_float(std::uint32_t{entry.bits} << 16);
}
__device__ __forceinline__ float bias_of(FloatEntry entry) { return __uint_as_float(entry.bits); }

/// Stages 16 rows x 32 keys of a dense mask in shared memory as fp32 biases. Each lane loads one key, so
/// global loads coalesce at any dtype and alignment, and then reads the biases in the accumulator layout.
class BiasSlab {
 public:
  static constexpr int kRows = 16;

  template <int kColumns>
  __device__ __forceinline__ void add_to(Accumulator<kColumns>& scores, const Input& mask,
                                         const DenseBlock& block) {
#pragma unroll 1
    for (int first = 0; first < block.keys; first += kWarpSize) {
      const int key = min(first + ptx::fresh_lane_index(), block.keys - 1);
      visit_mask_type(mask.dtype, [&]<typename Entry>(Entry) { fill<Entry>(mask, block, key); });
      __syncwarp();
#pragma unroll
      for (int column = 0; column < kColumns; column += kWarpSize) {
        if (column == first) add_from(scores, column);
      }
      __syncwarp();
    }
  }

 private:
  /// The XOR swizzle keeps both writes and reads free of bank conflicts.
  __device__ float& at(unsigned row, unsigned key) { return biases_[row][key ^ (row % 4 * 8)]; }

  template <typename Entry>
  __device__ void fill(const Input& mask, const DenseBlock& block, int key) {
    const Entry* next = block.first<Entry>(mask) + key * mask.channel_stride;
#pragma unroll 8
    for (int row = 0; row < kRows; ++row, next += mask.row_stride) {
      at(row, ptx::fresh_lane_index()) =
          bias_of(Entry{row < block.rows ? __ldg(&next->bits) : Entry::kNeutral});
    }
  }

  template <int kColumns>
  __device__ void add_from(Accumulator<kColumns>& scores, int column) {
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
#pragma unroll
      for (int index = 0; index < kWarpSize / kQuadLanes; index += 2) {
        const int key = StepScores::first_column() + StepScores::column_offset(index);
        const float2 biases = reinterpret_cast<const float2&>(at(warp_row(row), key));
        scores.at(row, column / kQuadLanes + index) += biases.x;
        scores.at(row, column / kQuadLanes + index + 1) += biases.y;
      }
    }
  }

  alignas(8) float biases_[kRows][kWarpSize];
};

template <int kBytes>
using Word = std::tuple_element_t<std::countr_zero(unsigned{kBytes}),
                                  std::tuple<std::uint8_t, std::uint16_t, std::uint32_t, std::uint64_t>>;

/// Fast path for a full step: each lane loads its own entries into registers, kRun adjacent ones per load.
template <typename Entry, int kRun>
__device__ __forceinline__ void add_whole_step(StepScores& scores, const Input& mask,
                                               const DenseBlock& block) {
  using Run = Word<kRun * sizeof(Entry)>;
  constexpr int kRuns = sizeof(Run) > 4 ? 8 : 16;  // Loads in flight.
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) {
    const Entry* first = block.first<Entry>(mask) + min(warp_row(row), block.rows - 1) * mask.row_stride +
                         StepScores::first_column();
    ptx::prefetch(first + plan::Bits::kSize + StepScores::first_column() * 16);  // For the next step.
#pragma unroll
    for (int batch = 0; batch < StepScores::kPerRow; batch += kRuns * kRun) {
      Run runs[kRuns];
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        runs[run] =
            __ldg(reinterpret_cast<const Run*>(first + StepScores::column_offset(batch + run * kRun)));
      }
#pragma unroll
      for (int index = 0; index < kRuns * kRun; ++index) {
        const Run bits = runs[index / kRun] >> (index % kRun * 8 * sizeof(Entry));
        scores.at(row, batch + index) += bias_of(Entry{static_cast<decltype(Entry::bits)>(bits)});
      }
      __syncwarp();  // Keeps ptxas from hoisting the next batch's loads, which would spill.
    }
  }
}

/// Adds the mask's biases to the scores. Columns from `block.keys` on are left unspecified.
__device__ __forceinline__ void add_dense_mask(StepScores& scores, const Input& mask, const DenseBlock& block,
                                               BiasSlab& slab) {
  if (block.keys < plan::Bits::kSize || mask.channel_stride != 1) return slab.add_to(scores, mask, block);
  visit_mask_type(mask.dtype, [&]<typename Entry>(Entry) {
    if (any_lane(reinterpret_cast<std::uintptr_t>(block.first<Entry>(mask)) % (2 * sizeof(Entry)) == 0 &&
                 mask.row_stride % 2 == 0)) {
      add_whole_step<Entry, 2>(scores, mask, block);
    } else {
      add_whole_step<Entry, 1>(scores, mask, block);
    }
  });
}

}  // namespace braid::cuda
