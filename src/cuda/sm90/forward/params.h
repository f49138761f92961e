// The arguments of the Hopper forward kernel.
#pragma once

#include <cuda.h>

#include "common/backend.h"
#include "common/table.h"
#include "common/weights.h"
#include "cuda/ptx/eviction.h"
#include "cuda/runtime.h"
#include "plan/plan.h"

namespace braid::sm90::forward {

/// All that the kernel needs of a query piece except its rows, which come by TMA.
struct QueryFacts {
  RowTransform transform{};
  const Moments* moments = nullptr;  ///< [B,S], for a norm across heads.
  int rows = 0;
  Output out{};
  Output lse{};
  Input mask{};
};

struct QuerySource {
  CUtensorMap q{};
  QueryFacts facts{};
};

struct KeySource {
  CUtensorMap k{};
  CUtensorMap v{};
};

inline constexpr int kShortQueries = 3;
inline constexpr int kShortKeys = 4;

struct Params {
  Table<QuerySource, kShortQueries> queries;
  Table<KeySource, kShortKeys> keys;
  plan::Plan plan;
  int* claimed =
      nullptr;  ///< Counts the tiles taken after each block's first. Null if they all cost the same.
  bool is_self_contained = false;  ///< Whether all that planning reads is in these arguments.
  int heads_per_key_head = 0;
  int head_dim = 0;

  /// The softmax needs a positive scale, so the sign of the caller's, or its being 0, goes into the queries.
  float query_sign = 1;
  SoftmaxScale scale{};

  /// With an additive mask the scale comes before the softmax instead, and as it is.
  bool is_additive = false;
  bool keeps_remainders = false;
  float logit_scale = 1;

  Round round{};
  ptx::Eviction eviction = ptx::Eviction::kNormal;  ///< Of all loads, if there is a carry.
};

static_assert(sizeof(Params) <= 4096, "larger arguments launch slowly");

/// Starts the kernel for `dtype` whose tiles have `channels` channels.
void launch_kernel(const Params& params, DType dtype, int channels, int blocks, const cuda::Queue& queue);

}  // namespace braid::sm90::forward
