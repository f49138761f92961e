#include <vector>

#include "cuda/attention/plan_prepass.h"
#include "cuda/sm80/eight_bit/params.h"
#include "plan/planner.h"

namespace braid::sm80::eight_bit {

void run(const cuda::KernelSpec& kernel, const Forward& problem, cuda::Queue& queue) {
  const std::vector<int> first_blocks = quant::number_blocks(problem);
  const quant::Quantized quantized = quant::quantize(problem, first_blocks, quant::ValueFormat::kInt8, queue);
  const plan::PlanPrepass prepass = plan::make_plan(problem, {kernel.tile_rows}, queue.gpu().sms, queue);
  cuda::complete(prepass, queue);

  static_assert(quant::kBlockBytes % quant::kBlockKeys == 0);
  const std::int64_t head_bytes = std::int64_t{quantized.block_count} * quant::kBlockBytes;
  std::vector<RowPair> keys(problem.keys.size());
  for (std::size_t piece = 0; piece < keys.size(); ++piece) {
    keys[piece].first = {.data = quantized.block(0, 0, first_blocks[piece]),
                         .dtype = DType::kUInt8,
                         .sample_stride = head_bytes * quantized.key_heads,
                         .row_stride = quant::kBlockBytes / quant::kBlockKeys,
                         .head_stride = head_bytes};
  }
  const Params params{
      {cuda::make_forward_params(problem, prepass.plan), forward::query_table(problem, queue), {keys, queue}},
      quantized};
  launch_kernel(kernel, params, problem.signature.dtype, prepass.tiles, queue);
}

}  // namespace braid::sm80::eight_bit
