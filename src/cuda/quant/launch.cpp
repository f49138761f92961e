#include <memory>

#include "cuda/attention/block_prepass.h"
#include "cuda/attention/plan_prepass.h"
#include "cuda/norm_rope/norm_rope.h"
#include "cuda/quant/params.h"

namespace braid::quant {
namespace {

/// Keys that no query sees may hold any value, so they must not affect any scale.
Input find_seen_keys(const Forward& problem, cuda::Queue& queue) {
  const bool is_masked = !problem.ranges.empty() || problem.dense_mask.present() || problem.blocks;
  if (!is_masked || !problem.may_have_dead_keys) return {};
  const plan::KeyPlan plan = plan::make_dead_key_plan(problem, queue);
  cuda::run_block_prepass(plan.prepass, queue);
  cuda::scan_dead_keys(plan, queue);
  return plan.dead_keys.seen.as_input();
}

/// Key blocks get the alignment that they have in shared memory.
std::byte* allocate_blocks(std::size_t count, cuda::Queue& queue) {
  constexpr std::size_t kAlignment = 1024;
  std::size_t bytes = count * kBlockBytes + kAlignment;
  void* start = queue.allocate_array<std::byte>(bytes);
  return static_cast<std::byte*>(std::align(kAlignment, count * kBlockBytes, start, bytes));
}

}  // namespace

Quantized quantize(const Forward& problem, const std::vector<int>& first_blocks, cuda::Queue& queue) {
  std::vector<Piece> pieces;
  int keys = 0;
  for (const KeyOperand& piece : problem.keys) {
    const Moments* moments = cuda::measure_across_heads(piece.k, piece.extent, piece.transform, queue);
    pieces.push_back({piece.k, piece.v, piece.mask, piece.transform, moments, keys,
                      first_blocks[pieces.size()], piece.extent.rows, cuda::two_row_layout(piece.transform)});
    keys += piece.extent.rows;
  }

  const Signature& signature = problem.signature;
  const std::size_t heads = std::int64_t{signature.samples} * signature.key_heads;
  const PrepassParams params{.pieces = {pieces, queue},
                             .seen_keys = find_seen_keys(problem, queue),
                             .signature = signature,
                             .key_count = keys,
                             .target = {.calibrations = queue.allocate_array<Calibration>(heads),
                                        .blocks = allocate_blocks(heads * first_blocks.back(), queue),
                                        .block_count = first_blocks.back(),
                                        .key_heads = signature.key_heads}};
  launch_calibrate(params, queue);
  if (keys > 0) launch_quantize(params, queue);
  return params.target;
}

}  // namespace braid::quant
