// The arguments of the Hopper backward kernel.
#pragma once

#include <cuda.h>

#include "common/backward.h"
#include "common/query_terms.h"
#include "common/table.h"
#include "cuda/runtime.h"
#include "plan/plan.h"

namespace braid::sm90::backward {

struct QuerySource {
  CUtensorMap q{};
  CUtensorMap out_gradient{};
};

struct KeySource {
  CUtensorMap k{};
  CUtensorMap v{};
  Input mask{};
  KeyValueGradients gradients{};
};

/// The last tiles of the work, which would leave SMs idle, are shared by several blocks. Each takes every nth
/// step and leaves its sums in memory, and the last to end adds them up.
struct Sharing {
  int first_tile = 0;
  int parts = 1;
  float4* sums = nullptr;   ///< [tile][part][math warp][register / 4][lane]
  int* arrivals = nullptr;  ///< [tile][math warp]
};

struct Params {
  CUtensorMap query_sums{};
  Table<QuerySource, 3> queries;
  Table<KeySource, 3> keys;
  plan::Plan plan;
  Input seen_keys{};
  const QueryTerms* terms = nullptr;  ///< [B,H,Sq]
  int* claimed = nullptr;             ///< Counts the work that has been taken.
  int* posts = nullptr;               ///< Of the relay. Null if the sums may come in any order.
  Sharing sharing{};
  int query_count = 0;
  int heads_per_key_head = 0;
  int head_dim = 0;
  float scale = 1;
  float scale_log2 = 1;
};

static_assert(sizeof(Params) <= 4096, "larger arguments launch slowly");

/// Starts the kernel for `dtype` whose tiles have `channels` channels.
void launch_kernel(const Params& params, DType dtype, int channels, int blocks, const cuda::Queue& queue);

}  // namespace braid::sm90::backward
