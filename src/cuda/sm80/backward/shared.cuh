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

  cuda::SwizzledTile<Element, Config::kStepQueries, Config::kChannels> queries[Config::kStages];
  cuda::SwizzledTile<Element, Config::kStepQueries, Config::kChannels> out_gradients[Config::kStages];
  union {
    /// dS for all the tile's keys, followed by P for the keys of the even warps, or with two stages, of all.
    cuda::SwizzledTile<Element, Config::kSharesAllWeights ? 2 * kTileKeys : 3 * kTileKeys / 2,
                       Config::kStepQueries>
        exchange;
    cuda::EpilogueStaging<Element> stagings[kKeyWarps];
  };

  SharedIterator<Element, plan::Side::kKeys, kTileKeys, Config::kStepQueries> shared_iterator;
  cuda::StepTerms<Element, Config::kStepQueries> terms;
  cuda::KeyWorkTile work;
  cuda::RowSource key_rows;
  cuda::RowSource value_rows;
  DqSemaphore semaphore;
  unsigned steps_begun;  ///< In this tile. No warp has a register to spare for it.
};

}  // namespace braid::sm80::backward
