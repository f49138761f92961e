// Applies masks to a warp's scores for one step.
#pragma once

#include <cstdint>

#include "common/entry.h"
#include "cuda/accumulator.cuh"
#include "plan/bits.h"

namespace braid::cuda {

using StepScores = Accumulator<plan::Bits::kSize>;

/// Sets hidden scores to -inf, by selection, so that NaN in them does no harm. `rows` are the warp's.
__device__ __forceinline__ void hide_scores(StepScores& scores, const plan::Bits* rows) {
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) {
    plan::Bits bits = rows[warp_row(row)];
#pragma unroll
    for (std::uint32_t& word : bits.words) word >>= StepScores::first_column();
#pragma unroll
    for (int index = 0; index < StepScores::kPerRow; ++index) {
      if (!bits.has(StepScores::column_offset(index))) scores.at(row, index) = -kInfinity;
    }
  }
}

/// The part of a dense mask that a warp's scores meet.
struct DenseBlock {
  Site site;  ///< Of the warp's first row.
  int rows_end;
  int first_key;
  int keys;
};

__device__ __forceinline__ float bias_of(BoolEntry entry) { return entry.hides() ? -kInfinity : 0; }
__device__ __forceinline__ float bias_of(HalfEntry entry) {
  return __half2float(__ushort_as_half(entry.bits));
}
__device__ __forceinline__ float bias_of(BFloatEntry entry) {
  return __uint_as_float(std::uint32_t{entry.bits} << 16);
}
__device__ __forceinline__ float bias_of(FloatEntry entry) { return __uint_as_float(entry.bits); }

/// Shared memory in which a warp turns a slab of a dense mask, with a key for each lane, into biases in the
/// layout of its scores. Rows of the mask are then read whole, whatever their dtype and alignment.
class BiasSlab {
 public:
  static constexpr int kRows = 16;

  /// It needs a free register for each row.
  __device__ __forceinline__ void add_to(StepScores& scores, const Input& mask, const DenseBlock& block) {
#pragma unroll 1
    for (int first = 0; first < block.keys; first += kWarpSize) {
      const int key = block.first_key + min(first + ptx::fresh_lane_index(), block.keys - 1);
      visit_mask_type(mask.dtype, [&]<typename Entry>(Entry) { fill<Entry>(mask, block, key); });
      __syncwarp();
#pragma unroll
      for (int column = 0; column < plan::Bits::kSize; column += kWarpSize) {
        if (column == first) add_from(scores, column);
      }
      __syncwarp();
    }
  }

 private:
  /// Rows are turned against each other, so that neither writing nor reading meets a bank twice.
  __device__ float& at(unsigned row, unsigned key) { return biases_[row][key ^ (row % 4 * 8)]; }

  template <typename Entry>
  __device__ void fill(const Input& mask, const DenseBlock& block, int key) {
    const Entry* next = mask.at<Entry>(block.site) + key * mask.channel_stride;
    const int rows = block.rows_end - block.site.row;
    Entry entries[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row, next += mask.row_stride) {
      entries[row] = {row < rows ? __ldg(&next->bits) : Entry::kNeutral};
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) at(row, ptx::fresh_lane_index()) = bias_of(entries[row]);
  }

  __device__ void add_from(StepScores& scores, int column) {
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

/// Each lane reads its own entries, kRun neighbours at a time, straight into free registers.
template <typename Entry, int kRun>
__device__ __forceinline__ void add_whole_step(StepScores& scores, const Input& mask,
                                               const DenseBlock& block) {
  struct alignas(kRun * sizeof(Entry)) Run {
    Entry entries[kRun];
  };
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) {
    const Site site{block.site.sample, min(block.site.row + warp_row(row), block.rows_end - 1),
                    block.site.head};
    const Entry* first = mask.at<Entry>(site) + block.first_key + StepScores::first_column();
    __builtin_assume(__isGlobal(first) != 0);
    ptx::prefetch(first + plan::Bits::kSize + StepScores::first_column() * 16);  // The next step is likely to want it.
    Run runs[StepScores::kPerRow / kRun];
#pragma unroll
    for (int index = 0; index < StepScores::kPerRow; index += kRun) {
      runs[index / kRun] = *reinterpret_cast<const Run*>(first + StepScores::column_offset(index));
    }
#pragma unroll
    for (int index = 0; index < StepScores::kPerRow; ++index) {
      scores.at(row, index) += bias_of(runs[index / kRun].entries[index % kRun]);
    }
  }
}

/// Scores beyond the block's keys are left with any value.
__device__ __forceinline__ void add_dense_mask(StepScores& scores, const Input& mask, const DenseBlock& block,
                                               BiasSlab& slab) {
  if (block.keys < plan::Bits::kSize || mask.channel_stride != 1) return slab.add_to(scores, mask, block);
  visit_mask_type(mask.dtype, [&]<typename Entry>(Entry) {
    const std::int64_t start =
        reinterpret_cast<std::intptr_t>(mask.data) / std::int64_t{sizeof(Entry)} + block.first_key;
    if (any_lane((start | mask.sample_stride | mask.head_stride | mask.row_stride) % 2 == 0)) {
      add_whole_step<Entry, 2>(scores, mask, block);
    } else {
      add_whole_step<Entry, 1>(scores, mask, block);
    }
  });
}

}  // namespace braid::cuda
