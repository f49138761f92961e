// Parallel loops in OpenMP 2.0, which is all that MSVC has. It lacks `collapse`.
#pragma once

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

namespace braid::cpu {

/// Calls `visit(head, index)` for each index below `count` of each head, in parallel.
template <typename Visit>
void for_each_in_heads(int heads, int count, int threads, Visit visit) {
  const std::int64_t tasks = std::int64_t{heads} * count;
#pragma omp parallel for num_threads(threads)
  for (std::int64_t task = 0; task < tasks; ++task)
    visit(static_cast<int>(task / count), static_cast<int>(task % count));
}

/// Calls `visit(worker, task)` for each task below `count`. Threads claim the tasks in ascending order, and
/// each has a Worker of its own. Those are made first, since no exception can leave a parallel region.
template <typename Worker, typename Int, typename Visit, typename... Arguments>
void run_tasks(Int count, int threads, Visit visit, Arguments&... arguments) {
  if (count == 0) return;
  threads = static_cast<int>(std::min<Int>(threads, count));
  std::vector<Worker> workers;
  workers.reserve(threads);
  for (int thread = 0; thread < threads; ++thread) workers.emplace_back(arguments...);
  std::atomic<Int> next = 0;
#pragma omp parallel num_threads(threads)
  for (Int task = next++; task < count; task = next++) visit(workers[omp_get_thread_num()], task);
}

}  // namespace braid::cpu
