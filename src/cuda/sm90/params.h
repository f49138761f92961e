// The arguments of the Hopper forward kernel.
#pragma once

#include <cuda.h>

#include "common/backend.h"
#include "common/weights.h"
#include "cuda/table.h"
#include "plan/plan.h"

namespace braid::sm90 {

/// All that the kernel needs of a query piece except its rows, which come by TMA.
struct QueryFacts {
  RowTransform transform{};
  const Moments* moments = nullptr;  ///< [B,S], for a norm across heads.
  int rows = 0;
  Output out{};
  Output lse{};
};

struct QuerySource {
  CUtensorMap q{};
  QueryFacts facts{};
};

struct KeySource {
  CUtensorMap k{};
  CUtensorMap v{};
};

struct Params {
  cuda::Table<QuerySource> queries;
  cuda::Table<KeySource> keys;
  cuda::Table<plan::Band> bands;
  cuda::Table<plan::Span> spans;
  int tile_count = 0;
  int work_count = 0;
  int heads = 0;
  int heads_per_key_head = 0;
  int head_dim = 0;

  /// The softmax needs a positive scale, so the sign of the caller's, or its being 0, goes into the queries.
  float query_sign = 1;
  SoftmaxScale scale{};
};

static_assert(sizeof(Params) <= 4096, "larger arguments launch slowly");

/// Starts the kernel for `dtype` whose tiles have `channels` channels.
void launch_forward(const Params& params, DType dtype, int channels, const cuda::Queue& queue);

}  // namespace braid::sm90
