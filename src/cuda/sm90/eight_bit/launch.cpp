#include <vector>

#include "cuda/sm90/attention.h"
#include "cuda/sm90/eight_bit/params.h"
#include "cuda/sm90/reserve_sms.h"

namespace braid::sm90::eight_bit {

void run(const cuda::KernelSpec& kernel, const Forward& problem, cuda::Queue& queue) {
  const std::vector<int> first_blocks = quant::number_blocks(problem);
  const quant::Quantized keys = quant::quantize(problem, first_blocks, quant::ValueFormat::kE4m3, queue);
  const Table<int, 16> table{first_blocks, queue};
  const auto [query_params, blocks] = forward::make_schedule(problem, {kBlockKeys, kChannels}, queue);
  reserve_sms(problem.round.spare_sms, queue);
  launch_kernel(kernel, {query_params, keys, table}, problem.signature.dtype, blocks, queue);
}

}  // namespace braid::sm90::eight_bit
