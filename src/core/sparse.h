// Sparse attention, composed of a back end's sparse stages and its ordinary attention kernels.
#pragma once

#include <cstddef>

#include "core/lower.h"
#include "ir/backend.h"

namespace braid {

/// A call may hold this much beyond the size of q, k and v, less what split-KV and small tables take.
inline constexpr std::size_t kSparseSpareBytes = std::size_t{256 - 64} << 20;

/// Runs a problem that has a sparsity, in any layout, and writes the keys and values that it keeps.
void attend_sparsely(Backend& backend, const Problem& problem, LoweredProblem lowered,
                     std::size_t spare_bytes = kSparseSpareBytes);

}  // namespace braid
