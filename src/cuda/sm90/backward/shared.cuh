// The backward kernel's shared memory, which carries all communication between its warp roles.
#pragma once

#include <cstdint>

#include "cuda/attention/backward/weights.cuh"
#include "cuda/attention/backward/work_tile.cuh"
#include "cuda/sm90/backward/config.h"
#include "cuda/sm90/backward/params.h"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tile.cuh"
#include "cuda/tile/epilogue_staging.cuh"
#include "cuda/tile/thread_group.cuh"
#include "plan/block_iterator.h"

namespace braid::sm90::backward {

struct StepFlags {
  enum Flag : std::uint8_t {
    kEndsTile = 1,  ///< An end marker, which carries no queries.
    kMasked = 2,    ///< Some scores are hidden, as the step's mask says.
    kDense = 4,     ///< The dense mask applies, or some query's LSE needs its remainder.
  };

  static constexpr int kMaskShift = 8;

  std::uint32_t bits;

  [[nodiscard]] __device__ bool has(Flag flag) const { return (bits & flag) != 0; }

  /// The index of the step's mask in shared memory.
  [[nodiscard]] __device__ std::uint32_t mask() const { return bits >> kMaskShift; }
};

struct StepInfo {
  StepFlags flags;
  cuda::QueryRun queries;
  plan::Bits seen;  ///< The queries that see some key of the tile.
};

using WorkTile = cuda::KeyWorkTile;

static_assert(kMathWarps == cuda::kKeyWarps);

template <typename Config>
struct Shared {
  using Element = typename Config::Element;

  static constexpr int kStepQueries = Config::kStepQueries;
  static constexpr int kWorkTiles = 2;

  /// One more than the stages, since a step's mask is written before its stage is acquired.
  static constexpr int kMasks = kStepStages + 1;

  SharedTile<Element, kTileRows, Config::kChannels> keys;
  SharedTile<Element, kTileRows, Config::kChannels> values;
  SharedTile<Element, kStepQueries, Config::kChannels> queries[kStepStages];
  SharedTile<Element, kStepQueries, Config::kChannels> out_gradients[kStepStages];
  SharedTile<float, kStepQueries, kBoxChannels> query_gradients[Config::kSumStages];

  /// Passes dS to the dQ warpgroup, with the stages side by side. Between tiles, a warp's rows of the next
  /// stage's box serve as its epilogue staging.
  union {
    SharedTile<Element, kTileRows, kExchanges * kStepQueries> logit_gradients;
    cuda::EpilogueStaging<Element> stagings[kExchanges * kStepQueries / kBoxChannels][kMathWarps];
  };

  plan::Bits masks[kMasks][kTileRows];  ///< The queries that see each row.
  plan::RowCursor row_cursors[kTileRows];
  StepInfo step_infos[kStepStages];
  cuda::StepTerms<Element, kStepQueries> terms[kStepStages];
  WorkTile work_tiles[kWorkTiles];
  int semaphores[kWorkTiles][2];  ///< Copies of a tile's own dQ semaphore, and of the preceding tile's.

  // For tiles in which a loader must zero some rows before the consumer warps read them.
  ptx::Barrier keys_landed;
  ptx::Barrier queries_landed;

  Pipeline<kWorkTiles> work_pipeline;
  Pipeline<1> key_pipeline;
  Pipeline<kStepStages> step_pipeline;
  Pipeline<kExchanges> exchange_pipeline;
  Pipeline<Config::kSumStages> sum_pipeline;  ///< For `query_gradients`.

  __device__ void init_barriers() {
    for (auto& [own, preceding] : semaphores) own = preceding = 0;
    keys_landed.init(1);
    queries_landed.init(1);
    work_pipeline.init(1, kMathWarps + kGroupWarps + 3);
    key_pipeline.init(1, kMathWarps + kGroupWarps);
    step_pipeline.init(1, kMathWarps + kGroupWarps + 1);
    exchange_pipeline.init(kMathWarps, kGroupWarps);
    sum_pipeline.init(kGroupWarps, 1);
    ptx::fence_async_proxy();
  }

  __device__ auto& semaphores_of(const WorkTile& work) { return semaphores[&work == work_tiles ? 0 : 1]; }

  /// Reads a step's info and releases the stage, for warps that do not need its Q and dO.
  __device__ StepInfo take_info(PipelineState<kStepStages>& at) {
    step_pipeline.wait(at);
    const StepInfo info = step_infos[at.stage];
    step_pipeline.release(at);
    return info;
  }

  /// Calls `visit(work tile)` for each of the thread block's work tiles, and then releases its stage.
  template <typename Visit>
  __device__ __forceinline__ void for_each_work_tile(Visit visit) {
    for (PipelineState<kWorkTiles> state;; work_pipeline.release(state)) {
      work_pipeline.wait(state);
      if (work_tiles[state.stage].ends_work()) return;
      visit(work_tiles[state.stage]);
    }
  }
};

}  // namespace braid::sm90::backward
