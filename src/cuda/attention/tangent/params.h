// What the tangent kernels need beyond the arguments of a forward kernel.
#pragma once

#include "base/table.h"
#include "cuda/runtime/queue.h"
#include "cuda/tile/tiling.h"
#include "ir/operands.h"

namespace braid::cuda {

struct TangentParams {
  Table<Output, 2> lse_tangents;  ///< One for each query piece. Any may be absent.
  Input mask_tangent{};
};

/// The LSE's tangent is kept between chunks as an accumulator of the least width.
inline constexpr int kLseTangentColumns = 8;

/// What a row keeps between two chunks. `channels` counts the tangents too.
constexpr int tangent_row_bytes(int channels) {
  return 2 * carried_row_bytes(channels / 2) + carried_row_bytes(kLseTangentColumns);
}

/// Also queues a kernel that zeroes the LSE tangents of pieces with a query mask, since the tangent kernels
/// store only live rows.
TangentParams prepare_tangents(const Forward& problem, Queue& queue);

}  // namespace braid::cuda
