// The shared memory through which the loaders pass tiles of K and V, and steps of Q and dO, to the other
// warps.
#pragma once

#include <cstdint>

#include "cuda/attention/backward/weights.cuh"
#include "cuda/attention/backward/work_tile.cuh"
#include "cuda/sm90/backward/params.h"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tile.cuh"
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

/// How many warps read from each pipeline, besides the consumer warps and the key loader.
struct OtherReaders {
  int of_work = 0;
  int of_keys = 0;
  int of_steps = 0;
};

template <typename Config>
struct Operands {
  using Element = typename Config::Element;

  static constexpr int kStepQueries = Config::kStepQueries;
  static constexpr int kStepStages = Config::kStepStages;
  static constexpr int kWorkTiles = 2;

  /// One more than the stages, since a step's mask is written before its stage is acquired.
  static constexpr int kMasks = kStepStages + 1;

  SharedTile<Element, kTileRows, Config::kChannels> keys;
  SharedTile<Element, kTileRows, Config::kChannels> values;
  SharedTile<Element, kStepQueries, Config::kChannels> queries[kStepStages];
  SharedTile<Element, kStepQueries, Config::kChannels> out_gradients[kStepStages];

  plan::Bits masks[kMasks][kTileRows];  ///< The queries that see each row.
  plan::RowCursor row_cursors[kTileRows];
  StepInfo step_infos[kStepStages];
  cuda::StepTerms<Element, kStepQueries> terms[kStepStages];
  WorkTile work_tiles[kWorkTiles];

  // For tiles in which a loader must zero some rows before the consumer warps read them.
  ptx::Barrier keys_landed;
  ptx::Barrier queries_landed;

  Pipeline<kWorkTiles> work_pipeline;
  Pipeline<1> key_pipeline;
  Pipeline<kStepStages> step_pipeline;

  __device__ void init_barriers(OtherReaders others = {}) {
    keys_landed.init(1);
    queries_landed.init(1);
    work_pipeline.init(1, kMathWarps + 1 + others.of_work);
    key_pipeline.init(1, kMathWarps + others.of_keys);
    step_pipeline.init(1, kMathWarps + others.of_steps);
    ptx::fence_async_proxy();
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
