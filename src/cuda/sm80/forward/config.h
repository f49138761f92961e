// The shapes of the mma.sync forward kernel.
#pragma once

#include "cuda/runtime/kernel_table.h"
#include "cuda/sm80/attention.h"
#include "cuda/tile/tiling.h"

namespace braid::sm80::forward {

/// The registers of an SM are shared out among kFullWarps.
constexpr int blocks_per_sm(const cuda::KernelSpec& kernel) { return kFullWarps / kernel.warps; }

template <typename ElementType, cuda::KernelSpec kKernel>
struct Config {
  using Element = ElementType;
  static constexpr int kChannels = kKernel.channels;
  static constexpr int kTileRows = kKernel.tile_rows;
  static constexpr int kStepKeys = kKernel.step_rows;
  static constexpr int kWarps = kKernel.warps;
  static constexpr int kBlocksPerSm = blocks_per_sm(kKernel);

  /// The warps that share a row. Each takes a part of the channels, of the scores' sums and of the output.
  static constexpr int kChannelWarps = kKernel.channel_warps();
  static constexpr int kWarpChannels = kChannels / kChannelWarps;

  /// The 16-row blocks per warp. Two halve the reads of K and V from shared memory.
  static constexpr int kRowBlocks = kTileRows * kChannelWarps / (kWarps * cuda::kWarpRows);

  /// Each slice of the output has its own thread block.
  static constexpr bool kSlices = kKernel.has(cuda::kSlices);

  static constexpr bool kPreparesQueries = cuda::prepares_queries(kKernel.element_bytes, kChannels);

  /// With one block of a narrow head, a warp has the registers to keep its Q.
  static constexpr bool kHoldsQueries = kPreparesQueries && kRowBlocks == 1;
};

}  // namespace braid::sm80::forward
