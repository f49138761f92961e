#include <memory>
#include <vector>

#include "cuda/rowwise/rowwise.h"
#include "cuda/sm90/attention.h"
#include "cuda/sm90/eight_bit/params.h"
#include "cuda/sm90/placeholder.h"
#include "cuda/survey.h"

namespace braid::sm90::eight_bit {
namespace {

/// Keys that no query sees may hold anything, and must have no part in any scale.
Input find_seen_keys(const Forward& problem, cuda::Queue& queue) {
  if (problem.ranges.empty() && !problem.dense_mask.present()) return {};
  const plan::KeyPlan plan = plan::make_key_plan(problem, kBlockKeys, 1, plan::SumOrder::kAny, queue);
  cuda::run_census(plan, queue);
  return plan.census.seen.as_input();
}

/// They are aligned as in shared memory.
std::byte* allocate_blocks(std::size_t count, cuda::Queue& queue) {
  constexpr std::size_t kAlignment = 1024;
  std::size_t bytes = count * kBlockBytes + kAlignment;
  void* start = queue.allocate_array<std::byte>(bytes);
  return static_cast<std::byte*>(std::align(kAlignment, count * kBlockBytes, start, bytes));
}

/// `first_blocks` ends with the number of blocks in a head.
Quantized quantize(const Forward& problem, const std::vector<int>& first_blocks, cuda::Queue& queue) {
  std::vector<Piece> pieces;
  int keys = 0;
  for (const KeyOperand& piece : problem.keys) {
    const Moments* moments = cuda::measure_across_heads(piece.k, piece.extent, piece.transform, queue);
    pieces.push_back({piece.k, piece.v, piece.mask, piece.transform, moments, keys,
                      first_blocks[pieces.size()], piece.extent.rows, cuda::twin_layout(piece.transform)});
    keys += piece.extent.rows;
  }

  const Signature& signature = problem.signature;
  const std::size_t heads = std::int64_t{signature.samples} * signature.key_heads;
  const PrepassParams params{.pieces = {pieces, queue},
                             .seen_keys = find_seen_keys(problem, queue),
                             .signature = signature,
                             .key_count = keys,
                             .target = {.profiles = queue.allocate_array<Profile>(heads),
                                        .blocks = allocate_blocks(heads * first_blocks.back(), queue),
                                        .block_count = first_blocks.back(),
                                        .key_heads = signature.key_heads}};
  launch_profile(params, queue);
  if (keys > 0) launch_quantize(params, queue);
  return params.target;
}

}  // namespace

std::size_t carry_bytes(const Signature& signature, int rows) {
  return forward::carry_bytes_of(signature, rows, kChannels);
}

void run(const Forward& problem, cuda::Queue& queue) {
  std::vector<int> first_blocks{0};
  for (const KeyOperand& piece : problem.keys)
    first_blocks.push_back(first_blocks.back() + ceil_div(piece.extent.rows, kBlockKeys));
  const Quantized keys = quantize(problem, first_blocks, queue);
  const Table<int, 16> table{first_blocks, queue};
  const auto [query_params, blocks] = forward::make_schedule(problem, {kBlockKeys, kChannels}, queue);
  hold_places(problem.round.spare_processors, queue);
  launch_kernel({query_params, keys, table}, problem.signature.dtype, blocks, queue);
}

}  // namespace braid::sm90::eight_bit
