// The measures that all the attention kernels share.
#pragma once

#include "common/backend.h"

namespace braid::cuda {

/// A warp's share of one product on the tensor cores.
inline constexpr int kWarpRows = 16;

/// Tiles in shared memory are made of boxes this wide, whose swizzle repeats after this many rows.
inline constexpr int kBoxRowBytes = 128;
inline constexpr int kSwizzleRows = 8;

/// Rows move in chunks of 16 bytes, and so may be read and written up to a multiple of this many channels.
inline constexpr int kChannelMultiple = 8;

/// Queries, keys and values share one size of tile. Spare channels hold zeros.
inline int widest_dim(const Signature& signature) { return max_of(signature.head_dim, signature.value_dim); }

/// Whether the forward kernels apply norm, RoPE and shifts to their queries. In fp32 a pre-pass rounds
/// nothing, and beside the products of a wide head it costs little.
constexpr bool prepares_queries(int element_bytes, int channels) {
  return element_bytes == 2 && channels <= 128;
}

inline bool prepares_queries(const Signature& signature) {
  return prepares_queries(size_of(signature.dtype), widest_dim(signature));
}

/// What a row keeps between two rounds: its output, and four floats for its softmax.
constexpr int carried_row_bytes(int channels) { return 4 * (channels + 4); }

}  // namespace braid::cuda
