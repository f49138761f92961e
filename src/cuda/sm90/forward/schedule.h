// How a Hopper forward kernel of any precision takes its queries.
#pragma once

#include <cuda.h>

#include "common/table.h"
#include "cuda/forward/params.h"
#include "cuda/ptx/eviction.h"

namespace braid::sm90::forward {

struct QuerySource {
  CUtensorMap q{};
  cuda::QueryFacts facts{};
};

struct QueryParams : cuda::ForwardParams {
  Table<QuerySource, 3> queries;

  /// Counts the tiles taken after each block's first. Null if they all cost the same.
  int* claimed = nullptr;
  ptx::Eviction eviction = ptx::Eviction::kNormal;  ///< Of all loads, if there is a carry.
};

struct Schedule {
  QueryParams params;
  int blocks;
};

/// Plans the problem, and queues what completes the plan.
Schedule make_schedule(const Forward& problem, cuda::Queue& queue);

/// For this many queries, in tiles of `channels`.
std::size_t carry_bytes_of(const Signature& signature, int rows, int channels);

}  // namespace braid::sm90::forward
