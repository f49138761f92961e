// What the stages that multiply on mma.sync share. A thread block has four warps.
#pragma once

#include "cuda/runtime/launch.cuh"
#include "cuda/sm80/attention.h"
#include "cuda/sm80/fetch.cuh"
#include "cuda/sm80/product.cuh"
#include "cuda/sparse/rows.cuh"

namespace braid::cuda {

inline constexpr int kSparseWarps = 4;
inline constexpr int kSparseThreads = kSparseWarps * kWarpSize;

/// A tile of this many gives each warp 16 rows.
inline constexpr int kSparseTileRows = kSparseWarps * kWarpRows;

/// Narrower heads are padded with zeros.
template <typename Element, int kRows>
using SparseTile = SwizzledTile<Element, kRows, sparse::kMaxChannels>;

/// Copies rows that lie anywhere into a tile of at most 128. Finding a row costs more instructions than
/// copying it, so each thread finds just one, and its warp shares the addresses.
struct Gather {
  static constexpr int kRowLanes = kBoxRowBytes / sizeof(uint4);
  static constexpr int kWarpRowsAtOnce = kWarpSize / kRowLanes;
  static constexpr int kRowsAtOnce = kSparseWarps * kWarpRowsAtOnce;

  /// The row of the tile that this thread finds. It may lie beyond a small tile, and is then not read.
  __device__ static int own_row() {
    const unsigned thread = ptx::fresh_thread_index();
    const unsigned pass = thread % kWarpSize / kWarpRowsAtOnce;
    return static_cast<int>(pass * kRowsAtOnce + thread / kWarpSize * kWarpRowsAtOnce +
                            thread % kWarpRowsAtOnce);
  }

  /// Starts the copies. `own` is that row's first channel, or null for zeros.
  template <typename Tile>
  __device__ __forceinline__ static void start(Tile& tile, const typename Tile::Element* own, int channels) {
    const unsigned thread = ptx::fresh_thread_index();
    const int first_channel = static_cast<int>(thread % kRowLanes) * Tile::kChunk;
    const std::uint32_t target = ptx::shared_address(&tile.at(thread / kRowLanes, first_channel));
#pragma unroll
    for (int pass = 0; pass < Tile::kRows / kRowsAtOnce; ++pass) {
      const auto* const source =
          from_lane(own, pass * kWarpRowsAtOnce + static_cast<int>(thread % kWarpSize / kRowLanes));
#pragma unroll
      for (int box = 0; box < Tile::kBoxes; ++box) {
        ptx::copy_or_clear_async(target + box * Tile::kBoxBytes + pass * kRowsAtOnce * kBoxRowBytes,
                                 source + first_channel + box * Tile::kBoxWidth,
                                 source != nullptr && first_channel + box * Tile::kBoxWidth < channels);
      }
    }
  }

  /// The same where `own` is at a site of `tensor`, and is zeros from row `end` on.
  template <typename Tile>
  __device__ __forceinline__ static void start(Tile& tile, const Output& tensor, Site own, int end,
                                               int channels) {
    start(tile, own.row < end ? tensor.at<typename Tile::Element>(own) : nullptr, channels);
  }
};

/// Which key to put in a column of the scores, so that each lane gets runs of kRun adjacent keys: its entry
/// `index` is then key `(index / kRun * 4 + lane % 4) * kRun + index % kRun`.
template <int kRun>
__device__ __forceinline__ int key_in_column(unsigned column) {
  const unsigned lane = column / 2 % kQuadLanes;
  const unsigned index = column / 8 * 2 + column % 2;
  return static_cast<int>((index / kRun * kQuadLanes + lane) * kRun + index % kRun);
}

/// Adds the dot products of the rows of `left`, from `first_row` on, with all the rows of `right`.
template <typename Sums, typename Left, typename Right>
__device__ __forceinline__ void add_scores(Sums& scores, Left& left, int first_row, Right& right) {
  using sm80::Depth, sm80::operand, sm80::Side;
  sm80::multiply_add<sm80::Exact<typename Left::Element>, sparse::kMaxChannels>(
      scores, operand<Side::kLeft, Depth::kChannels>(left, first_row),
      operand<Side::kRight, Depth::kChannels>(right));
}

/// A thread block's share of one head's probes, and of the blocks of keys.
template <int kProbes, int kKeyBlocks>
struct ProbeWork {
  int head;
  int first_probe;
  int first_key_block;

  /// The grid begins at this head and probe.
  __device__ static ProbeWork of_thread_block(int head, int probe) {
    return {head + static_cast<int>(blockIdx.z), probe + static_cast<int>(blockIdx.x) * kProbes,
            static_cast<int>(blockIdx.y) * kKeyBlocks};
  }

  /// Thread blocks that read the same keys run together.
  template <typename Shared>
  static Grid grid(int heads, int probes, int key_blocks) {
    return {dim3(ceil_div(probes, kProbes), ceil_div(key_blocks, kKeyBlocks), heads), kSparseThreads,
            sizeof(Shared)};
  }
};

}  // namespace braid::cuda
