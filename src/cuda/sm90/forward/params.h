// The arguments of the Hopper forward kernel.
#pragma once

#include "cuda/sm90/forward/schedule.h"

namespace braid::sm90::forward {

struct KeySource {
  CUtensorMap k{};
  CUtensorMap v{};
};

struct Params : QueryParams {
  Table<KeySource> keys;
  bool is_self_contained = false;  ///< Whether planning reads nothing but these arguments.
};

static_assert(sizeof(Params) <= 4096, "larger arguments launch slowly");

decltype(Params::keys) key_table(const Forward& problem, int step, cuda::Queue& queue);

template <DType kDType>
void launch_kernel(const cuda::KernelSpec& kernel, const Params& params, int blocks,
                   const cuda::Queue& queue);

}  // namespace braid::sm90::forward
