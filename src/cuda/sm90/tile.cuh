// TMA copies and wgmma products on tiles in shared memory.
#pragma once

#include <cstddef>

#include "base/strided.h"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/block.h"
#include "cuda/tile/swizzled_tile.cuh"

namespace braid::sm90 {

/// One thread calls the TMA methods. A warpgroup calls the products, each of which is one commit group.
template <typename Element, int kRows, int kChannels>
class SharedTile : public cuda::SwizzledTile<Element, kRows, kChannels> {
  using Layout = cuda::SwizzledTile<Element, kRows, kChannels>;
  using Layout::boxes_;

 public:
  using Layout::kBoxBytes;
  using Layout::kBoxes;
  using Layout::kBoxWidth;

  static constexpr int kBytes = kBoxes * kBoxBytes;

  /// Loads the rows from `site` on. `barrier` must already expect their bytes.
  template <typename... Policy>
  __device__ void fetch(const CUtensorMap& map, Site site, ptx::Barrier& barrier, Policy... policy) {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box)
      ptx::tma_load(boxes_[box], map, corner(site, box), barrier, policy...);
  }

  /// The same, but first arrives at `barrier` with the expected bytes.
  template <typename... Policy>
  __device__ void load(const CUtensorMap& map, Site site, ptx::Barrier& barrier, Policy... policy) {
    barrier.arrive_expecting(kBytes);
    fetch(map, site, barrier, policy...);
  }

  __device__ void prefetch(const CUtensorMap& map, Site site) const {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) ptx::tma_prefetch(map, corner(site, box));
  }

  /// Starts a TMA reduce-add of the tile to global memory at `site` and `first_channel`, as one bulk group.
  __device__ void add_to(const CUtensorMap& map, Site site, int first_channel) const {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box)
      ptx::tma_add(boxes_[box], map, corner(site, first_channel / kBoxWidth + box));
    ptx::tma_commit();
  }

  /// Issues product = left * this^T.
  __device__ void multiply_by_transpose(cuda::Accumulator<kRows>& product,
                                        const cuda::Operand<Element, kChannels>& left) const {
    const ptx::MatrixDescriptor tile = descriptor();
    ptx::pin(product.values);
    ptx::wgmma_fence();
#pragma unroll
    for (int channel = 0; channel < kChannels; channel += 16) {
      ptx::wgmma<Element, ptx::Major::kDepth, kRows>(product.values, left.fragments[channel / 16],
                                                     tile.advanced(offset_of(0, channel)), channel > 0);
    }
    ptx::wgmma_commit();
  }

  /// The same, where `left` is the 64 rows of another tile from `first_row` on.
  template <int kLeftRows>
  __device__ void multiply_by_transpose(cuda::Accumulator<kRows>& product,
                                        const SharedTile<Element, kLeftRows, kChannels>& left,
                                        int first_row) const {
    const ptx::MatrixDescriptor rows = left.descriptor(first_row, 0);
    const ptx::MatrixDescriptor tile = descriptor();
    ptx::wgmma_fence();
#pragma unroll
    for (int channel = 0; channel < kChannels; channel += 16) {
      ptx::wgmma<Element, ptx::Major::kDepth>(product.values, rows.advanced(left.offset_of(0, channel)),
                                              tile.advanced(offset_of(0, channel)), channel > 0);
    }
    ptx::wgmma_commit();
  }

  /// Issues sum = left * this, plus sum if `accumulate`, for the channels from `first_channel` on. Rows from
  /// kSplit on form a second commit group.
  template <int kSplit = kRows, int kColumns>
  __device__ void multiply(cuda::Accumulator<kColumns>& sum, const cuda::Operand<Element, kRows>& left,
                           bool accumulate, int first_channel = 0) const {
    const ptx::MatrixDescriptor tile = descriptor(0, first_channel);
    ptx::pin(sum.values);
    ptx::wgmma_fence();
#pragma unroll
    for (int row = 0; row < kRows; row += 16) {
      if (row == kSplit) ptx::wgmma_commit();
#pragma unroll
      for (int channel = 0; channel < kColumns; channel += kMostColumns) {
        ptx::wgmma<Element, ptx::Major::kColumns, min_of(kColumns, kMostColumns)>(
            &sum.at(0, channel / cuda::kQuadLanes), left.fragments[row / 16],
            tile.advanced(offset_of(row, channel)), accumulate || row > 0);
      }
    }
    ptx::wgmma_commit();
  }

  /// Issues product = left^T * this, for the 64 channels of `left` from `first_channel` on, and those of this
  /// tile from `first_column` on.
  template <int kColumns, int kLeftChannels>
  __device__ void multiply_transpose(cuda::Accumulator<kColumns>& product,
                                     const SharedTile<Element, kRows, kLeftChannels>& left, int first_channel,
                                     int first_column) const {
    const ptx::MatrixDescriptor columns = left.descriptor(0, first_channel);
    const ptx::MatrixDescriptor tile = descriptor(0, first_column);
    ptx::wgmma_fence();
#pragma unroll
    for (int row = 0; row < kRows; row += 16) {
      ptx::wgmma<Element, ptx::Major::kColumns>(product.values, columns.advanced(offset_of(row, 0)),
                                                tile.advanced(offset_of(row, 0)), row > 0);
    }
    ptx::wgmma_commit();
  }

 private:
  template <typename, int, int>
  friend class SharedTile;

  /// The largest N of one wgmma.
  static constexpr int kMostColumns = 128;

  __device__ static int4 corner(Site site, int box) {
    return {box * kBoxWidth, site.row, site.head, site.sample};
  }

  /// In bytes, before the swizzle, which the tensor cores apply themselves.
  __device__ static constexpr unsigned offset_of(unsigned row, unsigned channel) {
    return channel / kBoxWidth * kBoxBytes + row * cuda::kBoxRowBytes + channel % kBoxWidth * sizeof(Element);
  }

  [[nodiscard]] __device__ ptx::MatrixDescriptor descriptor(int row = 0, int channel = 0) const {
    return {reinterpret_cast<const std::byte*>(boxes_) + offset_of(row, channel), kBoxBytes};
  }
};

/// Waits until `product` is ready. The kPending later commit groups may still be running.
template <int kPending, int kColumns>
__device__ __forceinline__ void await(cuda::Accumulator<kColumns>& product) {
  ptx::wgmma_wait<kPending>();
  ptx::pin(product.values);
}

}  // namespace braid::sm90
