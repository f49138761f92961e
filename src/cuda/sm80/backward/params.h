// The arguments of the mma.sync backward kernel.
#pragma once

#include "base/table.h"
#include "cuda/attention/backward/params.h"
#include "cuda/sm80/attention.h"
#include "cuda/sm80/backward/config.h"

namespace braid::sm80::backward {

struct KeySource {
  RowPair rows{};
  cuda::KeyInfo info{};
};

struct Params : cuda::BackwardParams {
  Table<RowPair, 4> queries;
  Table<KeySource, 4> keys;
  Output query_sums{};
  int first_channel = 0;  ///< Of the slice of the gradients that this launch makes.
  int semaphore_granularity = 1;
};

struct MaskGradientParams : Params {
  Output mask_gradient{};
};

/// A bias that is the same for all of a query's keys changes only its LSE, so its gradient is dLSE.
struct RowBiasParams {
  Extent extent{};  ///< Of a query piece.
  Input lse{};
  Input lse_gradient{};
  Output mask_gradient{};  ///< From the piece's first row on.
};

static_assert(sizeof(MaskGradientParams) <= 4096, "larger arguments launch slowly");

void launch_kernel(const cuda::KernelSpec& kernel, const Params& params, DType dtype, int blocks,
                   const cuda::Queue& queue);
void launch_kernel(const cuda::KernelSpec& kernel, const MaskGradientParams& params, DType dtype, int blocks,
                   const cuda::Queue& queue);
void launch_kernel(const RowBiasParams& params, const cuda::Queue& queue);

}  // namespace braid::sm80::backward
