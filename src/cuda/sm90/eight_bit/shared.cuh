// The shape of the 8-bit kernel, and its shared memory.
#pragma once

#include "cuda/sm90/eight_bit/block.cuh"
#include "cuda/sm90/forward/query_side.cuh"
#include "cuda/sm90/forward/step_note.cuh"

namespace braid::sm90::eight_bit {

using forward::Assignment;
using forward::Extra;
using forward::StepFlags;
using forward::StepNote;

/// The math warps hold two at a time.
inline constexpr int kStages = 4;

/// A carry needs no kernel of its own here, since tiles end outside the loop.
template <typename ElementType, Extra kExtraKind>
struct Config {
  using Element = ElementType;
  static constexpr Extra kExtra = kExtraKind;
  static constexpr int kChannels = eight_bit::kChannels;
  static constexpr int kStepKeys = kBlockKeys;
  static constexpr plan::StepEnd kStepEnd = plan::StepEnd::kOnGrid;
};

/// Eight channels of ones lie before the values, so the product with them also sums the weights.
struct Stage {
  std::uint32_t ones[cuda::kSwizzleRows * kBlockKeys / sizeof(std::uint32_t)];
  Block block;
};

template <typename Config>
struct Shared : forward::QuerySide<Config> {
  /// A mask is written before there is room for its block.
  static constexpr int kMasks = kStages + 1;

  Stage stages[kStages];
  plan::Bits masks[kMasks][kTileRows];  ///< The keys of a block that each row sees.
  StepNote notes[kStages];              ///< One with no keys stands for a leg that has none.
  Ring<kStages> ring;

  /// All threads call this.
  __device__ void init() {
    constexpr std::uint32_t kFourOnes = 0x38383838;
    if (threadIdx.x < std::size(stages[0].ones)) {
      for (Stage& stage : stages) stage.ones[threadIdx.x] = kFourOnes;
    }
    if (threadIdx.x == 0) {
      this->init_barriers();
      ring.init(1, kMathWarps);
    }
    ptx::fence_async_proxy();
    __syncthreads();
  }
};

}  // namespace braid::sm90::eight_bit
