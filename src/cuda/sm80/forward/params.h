// The arguments of the mma.sync forward kernel.
#pragma once

#include "base/table.h"
#include "cuda/attention/forward/params.h"
#include "cuda/sm80/attention.h"
#include "cuda/sm80/forward/config.h"

namespace braid::sm80::forward {

struct QuerySource {
  Input q{};
  cuda::QueryInfo info{};
};

/// Scratch memory for the partial results of a tile's earlier chunks.
struct Slots {
  void* memory = nullptr;  ///< [slot][16-row block] of Partial.
  int* locks = nullptr;    ///< They start at 0.
  int count = 0;
};

struct Params : cuda::ForwardParams {
  Table<QuerySource, 3> queries;
  Table<RowPair, 8> keys;
  Slots chunk_slots{};
};

static_assert(sizeof(Params) <= 4096, "larger arguments launch slowly");

decltype(Params::queries) query_table(const Forward& problem, cuda::Queue& queue);

struct Launch {
  Params params;
  dim3 blocks;  ///< (tiles, slices of the output)
};

/// Plans the work, and queues the plan pre-pass. A row keeps `chunk_row_bytes` between two chunks.
Launch prepare_launch(const cuda::KernelSpec& kernel, const Forward& problem, int chunk_row_bytes,
                      cuda::Queue& queue);

void launch_kernel(const cuda::KernelSpec& kernel, const Params& params, DType dtype, dim3 blocks,
                   const cuda::Queue& queue);

}  // namespace braid::sm80::forward
