// The arguments shared by the backward kernels, whose tiles are made of keys.
#pragma once

#include "cuda/attention/softcap.h"
#include "cuda/runtime/kernel_table.h"
#include "cuda/runtime/queue.h"
#include "cuda/tile/tiling.h"
#include "ir/backward.h"
#include "ir/query_terms.h"
#include "plan/transpose.h"

namespace braid::cuda {

/// The number of warps that accumulate dK and dV in registers.
inline constexpr int kKeyWarps = 8;
inline constexpr int kTileKeys = kKeyWarps * kWarpRows;

/// Everything that a kernel needs of a key piece besides K and V.
struct KeyInfo {
  Input mask{};
  KeyValueGradients gradients{};
};

/// The last wave's tiles would leave SMs idle, so `parts` thread blocks share each. Each takes every nth step
/// and stores its partial dK and dV, and the last to finish sums them.
struct SplitQ {
  int first_tile = 0;
  int parts = 1;
  float4* sums = nullptr;   ///< [tile][part][warp][register / 4][lane]
  int* arrivals = nullptr;  ///< [tile][warp]
};

struct BackwardParams {
  plan::Plan plan{};
  Input seen_keys{};
  const QueryTerms* terms = nullptr;  ///< [B,H,Sq]
  int* tile_counter = nullptr;        ///< The tile scheduler's counter.
  int* semaphores = nullptr;          ///< The dQ semaphores. Null unless dQ is deterministic.
  SplitQ split_q{};
  int interleaved_heads = 1;  ///< The tiles of this many heads take turns in the scheduling order.
  int query_count = 0;
  int heads_per_key_head = 0;
  int head_dim = 0;
  int value_dim = 0;
  float scale = 1;
  float scale_log2 = 1;
  bool has_key_biases = false;  ///< If so, the dense mask applies to all steps, though no run is `dense`.
  Softcap softcap{};
  float4* chunks = nullptr;  ///< [block][warp][register / 4][lane]: the sums of a tile's earlier chunks.

  /// How many heads take turns from `first_head` on, counted through samples. The last group may have fewer.
  [[nodiscard]] BRAID_HOST_DEVICE int heads_in_group(int first_head) const {
    return min_of(interleaved_heads, plan.samples * plan.heads - first_head);
  }

  /// The first head of the group whose tile is claimed as this `number`.
  [[nodiscard]] BRAID_HOST_DEVICE int group_of(int number) const {
    return number / (interleaved_heads * plan.tile_count()) * interleaved_heads;
  }

  /// The index in `plan.work` of the tile that is claimed as this `number`.
  [[nodiscard]] BRAID_HOST_DEVICE int work_index(int number) const {
    if (interleaved_heads == 1) return number;
    const int tiles = plan.tile_count();
    const int first_head = group_of(number);
    const int heads = heads_in_group(first_head);
    const int place = number - first_head * tiles;
    return (first_head + place % heads) * tiles + place / heads;
  }

  /// The terms of a query head, from its first row on.
  [[nodiscard]] BRAID_HOST_DEVICE const QueryTerms* terms_of(int sample, int head) const {
    return terms + (sample * plan.heads * heads_per_key_head + head) * query_count;
  }

  /// A query's position in the order that the dQ semaphore enforces.
  [[nodiscard]] BRAID_HOST_DEVICE int position_of(int head, int query) const {
    return head % heads_per_key_head * query_count + query;
  }
};

struct BackwardLaunch {
  BackwardParams params{};
  int blocks = 0;                 ///< 0 if there are no keys.
  std::size_t counter_bytes = 0;  ///< From `params.tile_counter` on. They must be zeroed for each launch.

  /// How many queries apart the neighbours in a chain start. 0 for uneven tiles, and for a single wave.
  std::int64_t lag = 0;
};

void find_large_lses(const LargeLseScan& job, const Queue& queue);

/// Returns each query's LSE and delta as [B,H,Sq] in scratch memory. The first round also zeroes dQ's sums.
const QueryTerms* prepare_queries(const Backward& problem, Queue& queue);

inline plan::SumOrder sum_order(const Backward& problem) {
  return problem.deterministic ? plan::SumOrder::kFixed : plan::SumOrder::kAny;
}

struct BackwardScheduling {
  plan::SumOrder order = plan::SumOrder::kAny;
  bool may_split_tiles = true;
};

/// Plans the work, and queues everything that must run before the main kernel.
BackwardLaunch prepare_backward(const KernelSpec& kernel, const Backward& problem,
                                BackwardScheduling scheduling, Queue& queue);

}  // namespace braid::cuda
