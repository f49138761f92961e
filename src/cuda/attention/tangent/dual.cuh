// Dual numbers: a value together with its tangent.
#pragma once

#include "ir/operands.h"

namespace braid::cuda {

template <typename Part>
struct Dual {
  Part primal;
  Part tangent;
};

/// Where a channel lies in a row that holds tangents too. Its tangent lies kTangentGroup further on.
__device__ constexpr int packed_channel(int channel) {
  return channel / kTangentGroup * 2 * kTangentGroup + channel % kTangentGroup;
}

}  // namespace braid::cuda
