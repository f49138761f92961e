// The backward kernel's shared memory, which carries all communication between its warp roles.
#pragma once

#include "cuda/sm90/backward/config.h"
#include "cuda/sm90/backward/operands.cuh"
#include "cuda/tile/epilogue_staging.cuh"

namespace braid::sm90::backward {

template <typename Config>
struct Shared : Operands<Config> {
  using Base = Operands<Config>;
  using Element = typename Config::Element;

  static constexpr int kStepQueries = Config::kStepQueries;

  int semaphores[Base::kWorkTiles][2];  ///< Copies of a tile's own dQ semaphore, and of the preceding tile's.
  Pipeline<kExchanges> exchange_pipeline;
  Pipeline<Config::kSumStages> sum_pipeline;  ///< For `query_gradients`.

  SharedTile<float, kStepQueries, kBoxChannels> query_gradients[Config::kSumStages];

  /// Passes dS to the dQ warpgroup, with the stages side by side. Between tiles, a warp's rows of the next
  /// stage's box serve as its epilogue staging.
  union {
    SharedTile<Element, kTileRows, kExchanges * kStepQueries> logit_gradients;
    cuda::EpilogueStaging<Element> stagings[kExchanges * kStepQueries / kBoxChannels][kMathWarps];
  };

  __device__ void init_barriers() {
    for (auto& [own, preceding] : semaphores) own = preceding = 0;
    exchange_pipeline.init(kMathWarps, kGroupWarps);
    sum_pipeline.init(kGroupWarps, 1);
    Base::init_barriers({.of_work = kGroupWarps + 2, .of_keys = kGroupWarps, .of_steps = kGroupWarps + 1});
  }

  __device__ auto& semaphores_of(const WorkTile& work) {
    return semaphores[&work == this->work_tiles ? 0 : 1];
  }

  /// Reads a step's info and releases the stage, for warps that do not need its Q and dO.
  __device__ StepInfo take_info(PipelineState<Config::kStepStages>& at) {
    this->step_pipeline.wait(at);
    const StepInfo info = this->step_infos[at.stage];
    this->step_pipeline.release(at);
    return info;
  }
};

}  // namespace braid::sm90::backward
