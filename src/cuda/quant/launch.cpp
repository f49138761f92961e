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

Rows rows_of_keys(const Forward& problem, const std::vector<int>& first_blocks, cuda::Queue& queue) {
  std::vector<Piece> pieces;
  int count = 0;
  for (const KeyOperand& piece : problem.keys) {
    const Moments* moments = cuda::measure_across_heads(piece.k, piece.extent, piece.transform, queue);
    pieces.push_back({piece.k, piece.v, piece.mask, piece.transform, moments, count,
                      first_blocks[pieces.size()], piece.extent.rows, cuda::two_row_layout(piece.transform)});
    count += piece.extent.rows;
  }
  return {{pieces, queue}, find_seen_keys(problem, queue), count};
}

Rows rows_of_queries(const Forward& problem, cuda::Queue& queue) {
  std::vector<Piece> pieces;
  int count = 0;
  for (const QueryOperand& piece : problem.queries) {
    pieces.push_back({.x = piece.q,
                      .mask = piece.mask,
                      .transform = piece.transform,
                      .first_row = count,
                      .rows = piece.extent.rows});
    count += piece.extent.rows;
  }
  return {.pieces = {pieces, queue}, .count = count};
}

}  // namespace

std::vector<int> number_blocks(const Forward& problem) {
  std::vector<int> first_blocks{0};
  for (const KeyOperand& piece : problem.keys)
    first_blocks.push_back(first_blocks.back() + ceil_div(piece.extent.rows, kBlockKeys));
  return first_blocks;
}

Quantized quantize(const Forward& problem, const std::vector<int>& first_blocks, ValueFormat value_format,
                   cuda::Queue& queue) {
  const Signature& signature = problem.signature;
  const std::size_t heads = std::int64_t{signature.samples} * signature.key_heads;
  const PrepassParams params{.keys = rows_of_keys(problem, first_blocks, queue),
                             .signature = signature,
                             .value_format = value_format,
                             .target = {.calibrations = queue.allocate_array<Calibration>(heads),
                                        .blocks = allocate_blocks(heads * first_blocks.back(), queue),
                                        .block_count = first_blocks.back(),
                                        .key_heads = signature.key_heads}};
  launch_calibrate({params, rows_of_queries(problem, queue)}, queue);
  if (params.keys.count > 0) launch_quantize(params, queue);
  return params.target;
}

}  // namespace braid::quant
