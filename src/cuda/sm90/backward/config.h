// The compile-time configuration of the Hopper backward kernel, whose tiles are 128 keys.
#pragma once

#include "cuda/sm90/block.h"

namespace braid::sm90::backward {

/// The pipeline stages for dS.
inline constexpr int kExchanges = 2;

// The producer warpgroup comes first, then the dQ warpgroup, then the two consumer warpgroups.
inline constexpr int kThreads = 32 * (2 * kGroupWarps + kMathWarps);

template <typename ElementType, cuda::KernelSpec kKernel>
struct Config {
  using Element = ElementType;
  static constexpr int kChannels = kKernel.channels;
  static constexpr int kStepQueries = kKernel.step_rows;
  static constexpr bool kComputesQueries = true;  ///< Whether it computes dQ.

  /// A launch computes this many channels of each gradient, from the scores of all channels.
  static constexpr int kSliceChannels = kKernel.gradient_channels();
  static constexpr bool kHasSlices = kSliceChannels < kChannels;

  // The pipeline stages for Q and dO, and for 64 channels of dQ.
  static constexpr int kStepStages = 2;
  static constexpr int kSumStages = kHasSlices ? 1 : 3;

  // The kernel is launched with 128 registers per thread, which setmaxnreg then redistributes.
  static constexpr int kProducerRegisters = kHasSlices ? 40 : 32;
  static constexpr int kProductRegisters = kHasSlices ? 56 : 64;
  static constexpr int kMathRegisters = (4 * 128 - kProducerRegisters - kProductRegisters) / 2;

  static_assert(kKernel.tile_rows == kTileRows);
};

}  // namespace braid::sm90::backward
