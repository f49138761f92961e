// The arguments of the 8-bit mma.sync kernel.
#pragma once

#include "cuda/quant/params.h"
#include "cuda/sm80/forward/params.h"

namespace braid::sm80::eight_bit {

/// Its `keys` are the key blocks, as tensors of bytes in which each key takes an equal share of its block.
struct Params : forward::Params {
  quant::Quantized quantized;
};

void launch_kernel(const cuda::KernelSpec& kernel, const Params& params, DType dtype, int tiles,
                   const cuda::Queue& queue);

}  // namespace braid::sm80::eight_bit
