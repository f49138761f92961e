// The 8-bit kernel's compile-time configuration and shared memory.
#pragma once

#include "cuda/quant/queries.cuh"
#include "cuda/sm90/eight_bit/params.h"
#include "cuda/sm90/forward/query_side.cuh"
#include "cuda/sm90/forward/step_info.cuh"

namespace braid::sm90::eight_bit {

using forward::StepFlags;
using forward::StepInfo;
using forward::WorkTile;

/// The consumer warps use two stages at a time, and look ahead at a third.
inline constexpr int kStages = 4;

template <typename ElementType, cuda::KernelSpec kKernel>
struct Config {
  using Element = ElementType;
  static constexpr int kWidth = kKernel.channels;  ///< The MMAs skip channels from this one on.
  static constexpr bool kIsForRounds = false;      ///< One kernel serves calls with a carry and without.
  static constexpr int kChannels = eight_bit::kChannels;
  static constexpr int kStepKeys = kBlockKeys;
  static constexpr int kLists = 1;
  static constexpr plan::StepEnd kStepEnd = plan::StepEnd::kOnGrid;

  static_assert(kKernel.tile_rows == kTileRows && kKernel.step_rows == kBlockKeys);
};

/// Eight rows of a wgmma operand, filled with one byte value.
struct alignas(1024) FilledRows {
  std::uint32_t words[cuda::kSwizzleRows * cuda::kBoxRowBytes / sizeof(std::uint32_t)];

  /// All threads call this.
  __device__ void fill(std::uint8_t byte) {
    if (threadIdx.x < std::size(words)) words[threadIdx.x] = byte * 0x01010101U;
  }
};

/// Eight channels of ones precede V, so that P V also yields the row sums of P.
struct Stage {
  FilledRows ones;
  quant::Block block;
};

template <typename Config>
struct Shared : forward::QuerySide<Config> {
  /// One more than the stages, since a step's mask is written before its stage is acquired.
  static constexpr int kMasks = kStages + 1;

  Stage stages[kStages];
  FilledRows largest_bytes;
  quant::QueryResiduals query_residuals[kMathWarps];
  plan::Bits masks[kMasks][kTileRows];  ///< The keys of a key block that each row sees.
  StepInfo step_infos[kStages];         ///< `keys == 0` marks a shift group with no keys.
  Pipeline<kStages> pipeline;

  /// All threads call this.
  __device__ void init() {
    constexpr std::uint8_t kOneInE4m3 = 0x38;
    for (Stage& stage : stages) stage.ones.fill(kOneInE4m3);
    largest_bytes.fill(UINT8_MAX);
    if (threadIdx.x == 0) {
      this->init_barriers();
      pipeline.init(1, kMathWarps);
    }
    ptx::fence_async_proxy();
    __syncthreads();
  }
};

}  // namespace braid::sm90::eight_bit
