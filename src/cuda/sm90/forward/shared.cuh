// The forward kernel's shared memory, which carries all communication between its warp roles.
#pragma once

#include "cuda/sm90/forward/params.h"
#include "cuda/sm90/forward/query_side.cuh"
#include "cuda/sm90/forward/step_info.cuh"

namespace braid::sm90::forward {

template <typename Config>
struct Shared : QuerySide<Config> {
  using Element = typename Config::Element;

  static constexpr int kKeyStages = Config::kKeyStages;

  /// One more than the stages, since a step's mask is written before its stage is acquired.
  static constexpr int kMasks = kKeyStages + 1;

  SharedTile<Element, Config::kStepKeys, Config::kChannels> keys[kKeyStages][Config::kLists];
  SharedTile<Element, Config::kStepKeys, Config::kChannels> values[Config::kValueStages][Config::kLists];

  plan::Bits masks[kMasks][kTileRows];  ///< The keys that each row sees.
  StepInfo step_infos[kKeyStages];
  alignas(16) float key_biases[kKeyStages][Config::kChangesScores ? Config::kStepKeys : 1];

  ptx::Barrier values_landed;  ///< For V tiles whose hidden rows the key loader must zero first.

  Pipeline<kKeyStages> key_pipeline;
  Pipeline<Config::kValueStages> value_pipeline;

  __device__ void init_barriers() {
    QuerySide<Config>::init_barriers();
    values_landed.init(1);
    key_pipeline.init(1, kMathWarps);
    value_pipeline.init(1, kMathWarps);
    ptx::fence_async_proxy();
  }
};

}  // namespace braid::sm90::forward
