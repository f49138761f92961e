// The arguments of the Hopper backward kernel.
#pragma once

#include <cuda.h>

#include "base/table.h"
#include "cuda/attention/backward/params.h"

namespace braid::sm90::backward {

struct QuerySource {
  CUtensorMap q{};
  CUtensorMap out_gradient{};
};

struct KeySource {
  CUtensorMap k{};
  CUtensorMap v{};
  cuda::KeyInfo info{};
};

struct Tensors {
  CUtensorMap query_sums{};
  Table<QuerySource, 3> queries;
  Table<KeySource, 3> keys;
};

/// With the bases swapped, ptxas keeps little of the query loader in uniform registers, and it spills.
struct Params : Tensors, cuda::BackwardParams {
  bool streams_queries = false;  ///< Whether L2 should evict Q and dO before the sums of dQ.
  int first_channel = 0;         ///< Of this launch's slice of the gradients.

  template <typename Config>
  [[nodiscard]] BRAID_HOST_DEVICE int slice_start() const {
    return Config::kHasSlices ? first_channel : 0;
  }
};

static_assert(sizeof(Params) <= 4096, "larger arguments launch slowly");

Params make_params(const cuda::KernelSpec& kernel, const Backward& problem,
                   const cuda::BackwardParams& common, cuda::Queue& queue);

void launch_kernel(const cuda::KernelSpec& kernel, const Params& params, DType dtype, int blocks,
                   const cuda::Queue& queue);

}  // namespace braid::sm90::backward
