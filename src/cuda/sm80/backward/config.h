// The shapes of the mma.sync backward kernel.
#pragma once

#include <type_traits>

#include "cuda/attention/backward/params.h"
#include "cuda/runtime/kernel_table.h"

namespace braid::sm80::backward {

template <typename ElementType, cuda::KernelSpec kKernel>
struct Config {
  using Element = ElementType;
  static constexpr int kChannels = kKernel.channels;
  static constexpr int kStepQueries = kKernel.step_rows;

  /// Each slice of the gradients has its own launch. Only a sliced kernel holds S and dP at once, which a
  /// softcap needs.
  static constexpr bool kSlices = kKernel.has(cuda::kSlices);

  /// Whether a warp's rows of V fit in its registers. If not, they are in shared memory.
  static constexpr bool kHoldsValues = kChannels * sizeof(Element) <= 256;

  /// A large SM has room for two stages of Q, dO and dS, and half the warps then run out of phase.
  static constexpr bool kIsStaggered = !kSlices && kKernel.shared_kb > cuda::kGeforceSharedKb;
  static constexpr int kStages = kIsStaggered ? 2 : 1;

  /// The steps in use at once. If staggered: those whose dQ and dK are made, one that is fetched, and one
  /// that is posted.
  static constexpr int kSlots = 2 * kStages;

  /// In fp32, there are no registers for a pair's P or dS, so both warps' blocks pass through shared memory.
  static constexpr bool kSharesAllWeights = std::is_same_v<Element, float>;

  static_assert(kKernel.tile_rows == cuda::kTileKeys && kKernel.has(cuda::kSoftcap) == kSlices);
};

}  // namespace braid::sm80::backward
