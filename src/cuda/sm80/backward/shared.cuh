// The kernel's shared memory. V stays in registers: there is no room, and a warp needs only its own rows.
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
struct Shared {
  using Element = typename Config::Element;

  cuda::SwizzledTile<Element, kTileKeys, Config::kChannels> keys;
  cuda::SwizzledTile<Element, Config::kStepQueries, Config::kChannels> queries;
  cuda::SwizzledTile<Element, Config::kStepQueries, Config::kChannels> out_gradients;
  union {
    /// dS for all the tile's keys, followed by P for the keys of the even warps.
    cuda::SwizzledTile<Element, kTileKeys * 3 / 2, Config::kStepQueries> exchange;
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
