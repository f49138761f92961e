// The kernel's shared memory.
#pragma once

#include "cuda/attention/backward/terms.cuh"
#include "cuda/attention/backward/work_tile.cuh"
#include "cuda/sm80/backward/params.h"
#include "cuda/sm80/shared_iterator.cuh"
#include "cuda/tile/epilogue_staging.cuh"
#include "plan/dq_semaphore.h"

namespace braid::sm80::backward {

using cuda::kKeyWarps;
using cuda::kTileKeys;
using DqSemaphore = plan::DqSemaphore<cuda::DeviceAtomics>;

inline constexpr int kThreads = kKeyWarps * cuda::kWarpSize;

template <typename Config>
struct KeyTiles {
  cuda::SwizzledTile<typename Config::Element, kTileKeys, Config::kChannels> keys;
  cuda::SwizzledTile<typename Config::Element, kTileKeys, Config::kChannels> values;
};

/// A warp needs only its own rows of V, so they stay in its registers if they fit.
template <typename Config>
  requires Config::kHoldsValues
struct KeyTiles<Config> {
  cuda::SwizzledTile<typename Config::Element, kTileKeys, Config::kChannels> keys;
};

template <typename Config>
struct Shared : KeyTiles<Config> {
  using Element = typename Config::Element;
  static constexpr int kStageRows = kTileKeys + (Config::kSharesAllWeights ? kTileKeys : kTileKeys / 2);

  cuda::SwizzledTile<Element, Config::kStepQueries, Config::kChannels> queries[Config::kStages];
  cuda::SwizzledTile<Element, Config::kStepQueries, Config::kChannels> out_gradients[Config::kStages];
  union {
    /// dS for all keys, then P for those of the even warps or of all, then any second stage of dS.
    cuda::SwizzledTile<Element, kStageRows + (Config::kIsStaggered ? kTileKeys : 0), Config::kStepQueries>
        exchange;
    cuda::EpilogueStaging<Element> stagings[kKeyWarps];
  };

  SharedIterator<Element, plan::Side::kKeys, kTileKeys, Config::kStepQueries, Config::kSlots> shared_iterator;
  cuda::StepTerms<Element, Config::kStepQueries> terms[Config::kStages];
  cuda::KeyWorkTile work;
  cuda::RowSource key_rows;
  cuda::RowSource value_rows;
  DqSemaphore semaphore;
  unsigned steps_begun[kKeyWarps];  ///< In this tile. No warp has a register to spare for it.

  /// The first row of a step's dS in `exchange`.
  [[nodiscard]] __device__ static int logit_gradients_row(int slot) {
    return Config::kIsStaggered ? (slot & 1) * kStageRows : 0;
  }
};

}  // namespace braid::sm80::backward
