// Loads from global memory, by cp.async into shared memory or directly into registers.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/tile/swizzled_tile.cuh"

namespace braid::sm80 {

/// A slice of a head's channels.
struct Slice {
  int first;
  int end;  ///< The head dim, which may lie beyond the slice.
};

/// The whole thread block issues the cp.async copies of a tile. Rows that are not `wanted` are zero-filled,
/// since 0 * NaN is NaN, and so are channels beyond the head dim.
template <int kWarps, typename Tile>
__device__ __forceinline__ void fetch(Tile& tile, const cuda::RowSource& source, const plan::Bits& wanted,
                                      Slice slice) {
  constexpr int kRowLanes = cuda::kBoxRowBytes / sizeof(uint4);
  constexpr int kRowsAtOnce = kWarps * cuda::kWarpSize / kRowLanes;
  static_assert(kRowsAtOnce <= plan::kWordBits && Tile::kRows % kRowsAtOnce == 0);

  const unsigned thread = ptx::fresh_thread_index();
  const unsigned own_row = thread / kRowLanes;
  const int own_channel = static_cast<int>(thread % kRowLanes) * Tile::kChunk;
  const int channel = slice.first + own_channel;
  const std::uint32_t target = ptx::shared_address(&tile.at(own_row, own_channel));
  const std::int64_t row_bytes = source.row_bytes;
  const plan::Bits rows = wanted;
  const std::byte* next = source.first + own_row * row_bytes + channel * sizeof(typename Tile::Element);
#pragma unroll
  for (int row = 0; row < Tile::kRows; row += kRowsAtOnce, next += kRowsAtOnce * row_bytes) {
    const bool is_wanted = (rows.words[row / plan::kWordBits] >> own_row >> row % plan::kWordBits & 1) != 0;
#pragma unroll
    for (int box = 0; box < Tile::kBoxes; ++box) {
      ptx::copy_or_clear_async(target + box * Tile::kBoxBytes + row * cuda::kBoxRowBytes,
                               next + box * cuda::kBoxRowBytes,
                               is_wanted && channel + box * Tile::kBoxWidth < slice.end);
    }
  }
}

/// Like `fetch`, for a warp's 16 rows, directly into the registers of an A operand.
template <typename Element, int kChannels>
__device__ __forceinline__ cuda::Operand<Element, kChannels> read_operand(const cuda::RowSource& source,
                                                                          const plan::Bits& wanted,
                                                                          int first_row, Slice slice) {
  constexpr int kChunk = sizeof(uint4) / sizeof(Element);
  cuda::Operand<Element, kChannels> operand;
#pragma unroll
  for (int index = 0; index < cuda::kLaneRows; ++index) {
    const int row = first_row + cuda::warp_row(index);
    const int channels = wanted.has(row) ? slice.end - slice.first : 0;
    const auto* words = reinterpret_cast<const std::uint32_t*>(source.first + row * source.row_bytes +
                                                               slice.first * sizeof(Element)) +
                        ptx::fresh_lane_index() % cuda::kQuadLanes;
#pragma unroll
    for (int chunk = 0; chunk < kChannels / kChunk; ++chunk) {
      operand.fragments[chunk / 2].registers[chunk % 2 * 2 + index] =
          chunk * kChunk < channels ? __ldg(words + chunk * cuda::kQuadLanes) : 0;
    }
  }
  return operand;
}

/// Waits for all of the thread block's copies, and acts as a barrier.
__device__ __forceinline__ void await_fetches() {
  ptx::wait_for_copies();
  __syncthreads();
}

}  // namespace braid::sm80
