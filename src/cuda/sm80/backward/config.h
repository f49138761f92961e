// The shapes of the mma.sync backward kernel.
#pragma once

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

  /// The buffers for Q and dO.
  static constexpr int kStages = kHoldsValues && kKernel.shared_kb > cuda::kGeforceSharedKb ? 2 : 1;
  static constexpr bool kSharesAllWeights = kStages > 1 || sizeof(Element) > 2;
  static constexpr int kVariant = kKernel.variant;

  static_assert(kKernel.tile_rows == cuda::kTileKeys && kKernel.has(cuda::kSoftcap) == kSlices);
};

}  // namespace braid::sm80::backward
