// The arguments and the compile-time configuration of the Hopper tangent kernel.
#pragma once

#include "cuda/attention/tangent/params.h"
#include "cuda/sm90/forward/config.h"
#include "cuda/sm90/forward/params.h"

namespace braid::sm90::tangent {

/// To the producer warps, this is a forward kernel whose heads are twice as wide.
template <typename Element, cuda::KernelSpec kKernel>
struct Config : forward::Config<Element, kKernel> {
  /// There is no room for a second list's K and V, so a block of 64 queries leaves half a tile empty.
  static constexpr int kLists = 1;

  /// Without the tangents.
  static constexpr int kHeadDim = kKernel.channels / 2;
};

struct Params : forward::Params {
  cuda::TangentParams tangents;
};

void launch_kernel(const cuda::KernelSpec& kernel, const Params& params, DType dtype, int blocks,
                   const cuda::Queue& queue);

}  // namespace braid::sm90::tangent
