// The arguments of the Hopper backward kernel.
#pragma once

#include <cuda.h>

#include "common/table.h"
#include "cuda/backward/params.h"

namespace braid::sm90::backward {

struct QuerySource {
  CUtensorMap q{};
  CUtensorMap out_gradient{};
};

struct KeySource {
  CUtensorMap k{};
  CUtensorMap v{};
  cuda::KeyFacts facts{};
};

struct Tensors {
  CUtensorMap query_sums{};
  Table<QuerySource, 3> queries;
  Table<KeySource, 3> keys;
};

/// In the other order, ptxas keeps little of the query loader in uniform registers, and it spills.
struct Params : Tensors, cuda::BackwardParams {};

static_assert(sizeof(Params) <= 4096, "larger arguments launch slowly");

/// Starts the kernel for `dtype` whose tiles have `channels` channels.
void launch_kernel(const Params& params, DType dtype, int channels, int blocks, const cuda::Queue& queue);

}  // namespace braid::sm90::backward
