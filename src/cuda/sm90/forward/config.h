// The compile-time configuration of the Hopper forward kernel.
#pragma once

#include "cuda/sm90/block.h"
#include "cuda/sm90/forward/schedule.h"
#include "plan/step_iterator.h"

namespace braid::sm90::forward {

/// The first producer warp loads K and V. The others are the query warps, which load and prepare Q.
inline constexpr int kQueryWarps = kGroupWarps - 1;
inline constexpr int kThreads = 32 * (kGroupWarps + kMathWarps);

// The kernel is launched with 168 registers per thread, which setmaxnreg then redistributes.
inline constexpr int kProducerRegisters = 56;
inline constexpr int kMathRegisters = (3 * 168 - kProducerRegisters) / 2;

template <typename ElementType, cuda::KernelSpec kKernel>
struct Config {
  using Element = ElementType;
  static constexpr int kChannels = kKernel.channels;
  static constexpr int kStepKeys = kKernel.step_rows;
  static constexpr bool kChangesScores = kKernel.has(cuda::kBias | cuda::kSoftcap);
  static constexpr bool kIsForRounds = kKernel.has(cuda::kCarry);
  static constexpr bool kSplitsKeys = kKernel.features == cuda::kNoFeatures;
  static constexpr int kLists = lists_of(kKernel);

  /// Whether Q fits in registers beside O. If not, it stays in shared memory for the whole tile.
  static constexpr bool kHoldsQueries = kChannels <= 128;
  static constexpr plan::StepEnd kStepEnd = plan::StepEnd::kWhenFull;

  /// The columns of P that are computed while the previous step's P V still reads the other columns.
  static constexpr int kEarlyKeys = kStepKeys == 128 ? 48 : 32;

  // The pipeline stages. V is used one step later than K, so it gets one more if there is room.
  static constexpr int kKeyStages = 2;
  static constexpr int kValueStages = kHoldsQueries ? 3 : 2;

  static_assert(kKernel.tile_rows == kTileRows);
};

}  // namespace braid::sm90::forward
