// The arguments of the mma.sync tangent kernel.
#pragma once

#include "cuda/attention/tangent/params.h"
#include "cuda/sm80/forward/params.h"

namespace braid::sm80::tangent {

struct Params : forward::Params {
  cuda::TangentParams tangents;
};

static_assert(sizeof(Params) <= 4096, "larger arguments launch slowly");

/// The grid is (tiles, slices of the output).
void launch_kernel(const cuda::KernelSpec& kernel, const Params& params, DType dtype, dim3 blocks,
                   const cuda::Queue& queue);

}  // namespace braid::sm80::tangent
