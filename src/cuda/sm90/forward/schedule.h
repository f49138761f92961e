// The host side of tile scheduling, shared by the 16-bit and 8-bit Hopper forward kernels.
#pragma once

#include <cuda.h>

#include "base/table.h"
#include "cuda/attention/forward/params.h"
#include "cuda/ptx/eviction.h"
#include "cuda/sm90/block.h"
#include "plan/split_kv.h"

namespace braid::sm90::forward {

struct QuerySource {
  CUtensorMap q{};
  cuda::QueryInfo info{};
};

/// The scratch memory in which split-KV helpers leave their partial results.
struct SplitPartials {
  void* memory = nullptr;

  /// A partial's flag holds this value from when it is complete until its owner clears it. The value is
  /// random and new for each call, so the memory needs no zeroing, which would take a launch.
  std::uint64_t ready_value = 0;
};

/// The size of one Partial for each consumer warp.
constexpr std::size_t partial_tile_bytes(int channels) {
  return std::size_t{kTileRows} * cuda::carried_row_bytes(channels);
}

struct QueryParams : cuda::ForwardParams {
  Table<QuerySource, 3> queries;

  /// Counts the tiles claimed after each thread block's first. Null if tiles are scheduled statically.
  int* tile_counter = nullptr;
  ptx::Eviction eviction = ptx::Eviction::kNormal;  ///< L2 hint for Q, K and V, if there is a carry.

  plan::SplitKv split_kv{};
  SplitPartials partials{};

  /// A Partial for each consumer warp of the grid, over its tile's earlier chunks. Null if there are none.
  void* chunks = nullptr;

  /// See `Forward::has_key_biases`.
  [[nodiscard]] BRAID_HOST_DEVICE bool has_key_biases() const {
    return plan.is_unmasked && plan.dense_mask.present();
  }
};

struct Schedule {
  QueryParams params;
  int blocks;
};

/// With small blocks, each consumer warpgroup has its own list of key blocks, and its own K and V.
constexpr int lists_of(const cuda::KernelSpec& kernel) { return kernel.has(cuda::kSmallBlocks) ? 2 : 1; }

struct StepShape {
  int keys;
  int channels;
  int lists = 1;
};

/// Plans the problem, and queues the plan pre-pass if one is needed.
Schedule make_schedule(const Forward& problem, StepShape step, cuda::Queue& queue);

}  // namespace braid::sm90::forward
