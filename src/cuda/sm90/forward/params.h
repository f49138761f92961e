// The arguments of the Hopper forward kernel.
#pragma once

#include <cuda.h>

#include "common/table.h"
#include "cuda/forward/params.h"
#include "cuda/ptx/eviction.h"
#include "cuda/sm90/forward/config.h"

namespace braid::sm90::forward {

struct QuerySource {
  CUtensorMap q{};
  cuda::QueryFacts facts{};
};

struct KeySource {
  CUtensorMap k{};
  CUtensorMap v{};
};

inline constexpr int kShortQueries = 3;
inline constexpr int kShortKeys = 4;

struct Params : cuda::ForwardParams {
  Table<QuerySource, kShortQueries> queries;
  Table<KeySource, kShortKeys> keys;

  /// Counts the tiles taken after each block's first. Null if they all cost the same.
  int* claimed = nullptr;
  bool is_self_contained = false;  ///< Whether all that planning reads is in these arguments.
  ptx::Eviction eviction = ptx::Eviction::kNormal;  ///< Of all loads, if there is a carry.
};

static_assert(sizeof(Params) <= 4096, "larger arguments launch slowly");

/// Which of the kernels to run.
struct Variant {
  DType dtype;
  int channels;
  Extra extra;
};

void launch_kernel(const Params& params, Variant variant, int blocks, const cuda::Queue& queue);

}  // namespace braid::sm90::forward
