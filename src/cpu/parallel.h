// Parallel loops in OpenMP 2.0, which is all that MSVC has. It lacks `collapse`.
#pragma once

#include <cstdint>

namespace braid::cpu {

/// Calls `visit(head, index)` for each index below `count` of each head, in parallel.
template <typename Visit>
void for_each_in_heads(int heads, int count, int threads, Visit visit) {
  const std::int64_t tasks = std::int64_t{heads} * count;
#pragma omp parallel for num_threads(threads)
  for (std::int64_t task = 0; task < tasks; ++task)
    visit(static_cast<int>(task / count), static_cast<int>(task % count));
}

}  // namespace braid::cpu
