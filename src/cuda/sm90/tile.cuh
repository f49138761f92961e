// Tiles in shared memory, and the tiles in registers that their products give.
#pragma once

#include <cstddef>

#include "common/strided.h"
#include "cuda/accumulator.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/config.h"
#include "plan/bits.h"

namespace braid::sm90 {

/// Rows of 16-bit elements, as TMA lays them out: boxes of 64 channels, in which the 16-byte chunks of each
/// row are permuted by the row's low bits so that a column of them covers all banks.
template <typename Element, int kRows, int kChannels>
class alignas(1024) SharedTile {
 public:
  static constexpr int kBytes = kRows * kChannels * sizeof(Element);

  __device__ Element& at(unsigned row, unsigned channel) {
    return boxes_[channel / kBoxChannels][row][(channel % kBoxChannels) ^ (row % kSwizzleRows * 8)];
  }

  /// Fetches rows from `site` on, and arrives at `barrier` for them. One thread calls this.
  __device__ void load(const CUtensorMap& map, Site site, ptx::Barrier& barrier) {
    barrier.arrive_expecting(kBytes);
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      ptx::tma_load(boxes_[box], map, {box * kBoxChannels, site.row, site.head, site.sample}, barrier);
    }
  }

  /// A warp zeroes these rows. All its writes to the tile are then in order with later wgmma and TMA.
  __device__ void clear_rows(const plan::Bits& rows) {
    const int lane = ptx::fresh_lane_index();
#pragma unroll
    for (int word = 0; word < kRows / plan::kWordBits; ++word) {
      if ((rows.words[word] >> lane & 1) == 0) continue;
#pragma unroll 4
      for (int channel = 0; channel < kChannels; channel += sizeof(uint4) / sizeof(Element)) {
        reinterpret_cast<uint4&>(at(word * plan::kWordBits + lane, channel)) = {};
      }
    }
    ptx::fence_async_proxy();
  }

  /// Starts product = left * transpose(this), as one batch.
  __device__ void multiply_by_transpose(cuda::Accumulator<kRows>& product,
                                        const cuda::Operand<kChannels>& left) const {
    const ptx::MatrixDescriptor tile(boxes_, kBoxBytes);
    ptx::pin(product.values);
    ptx::wgmma_fence();
#pragma unroll
    for (int channel = 0; channel < kChannels; channel += 16) {
      const int offset = channel / kBoxChannels * kBoxBytes + channel % kBoxChannels * sizeof(Element);
      ptx::wgmma<Element, ptx::Major::kDepth>(product.values, left.fragments[channel / 16],
                                              tile.advanced(offset), channel > 0);
    }
    ptx::wgmma_commit();
  }

  /// Starts sum = left * this, plus sum if `accumulate`, as two batches. The second begins at row kSplit.
  template <int kSplit>
  __device__ void multiply(cuda::Accumulator<kChannels>& sum, const cuda::Operand<kRows>& left,
                           bool accumulate) const {
    const ptx::MatrixDescriptor tile(boxes_, kBoxBytes);
    ptx::pin(sum.values);
    ptx::wgmma_fence();
#pragma unroll
    for (int row = 0; row < kRows; row += 16) {
      if (row == kSplit) ptx::wgmma_commit();
      ptx::wgmma<Element, ptx::Major::kColumns>(sum.values, left.fragments[row / 16],
                                                tile.advanced(row * kRowBytes), accumulate || row > 0);
    }
    ptx::wgmma_commit();
  }

 private:
  static constexpr int kBoxes = kChannels / kBoxChannels;
  static constexpr int kRowBytes = kBoxChannels * sizeof(Element);
  static constexpr int kBoxBytes = kRows * kRowBytes;

  Element boxes_[kBoxes][kRows][kBoxChannels];
};

/// Waits until `product` is ready, with kPending later batches still running.
template <int kPending, int kColumns>
__device__ __forceinline__ void await(cuda::Accumulator<kColumns>& product) {
  ptx::wgmma_wait<kPending>();
  ptx::pin(product.values);
}

}  // namespace braid::sm90
