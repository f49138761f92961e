// The arguments of the 8-bit kernel.
#pragma once

#include "cuda/quant/params.h"
#include "cuda/sm90/forward/schedule.h"

namespace braid::sm90::eight_bit {

using quant::Calibration;
using quant::kBlockKeys;
using quant::kChannels;

struct Params : forward::QueryParams {
  quant::Quantized keys;
  Table<int, 16> first_blocks;  ///< The index of each piece's first key block.
};

void launch_kernel(const cuda::KernelSpec& kernel, const Params& params, DType dtype, int blocks,
                   const cuda::Queue& queue);

}  // namespace braid::sm90::eight_bit
