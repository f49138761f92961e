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

Quantized quantize(const Forward& problem, cuda::Queue& queue) {
  std::vector<Piece> pieces;
  std::vector<int> block_starts{0};
  int keys = 0;
  for (const KeyOperand& piece : problem.keys) {
    const Moments* moments = cuda::measure_across_heads(piece.k, piece.extent, piece.transform, queue);
    pieces.push_back({piece.k, piece.v, piece.mask, piece.transform, moments, keys, piece.extent.rows});
    block_starts.push_back(block_starts.back() + ceil_div(piece.extent.rows, kBlockKeys));
    keys += piece.extent.rows;
  }

  const Signature& signature = problem.signature;
  const std::size_t heads = std::int64_t{signature.samples} * signature.key_heads;
  const PrepassParams params{
      .pieces = {pieces, queue},
      .seen_keys = find_seen_keys(problem, queue),
      .signature = signature,
      .key_count = keys,
      .target = {.profiles = queue.allocate_array<Profile>(heads),
                 .blocks = queue.allocate_array<std::byte>(heads * block_starts.back() * kBlockBytes),
                 .block_starts = {block_starts, queue},
                 .key_heads = signature.key_heads}};
  launch_profile(params, queue);
  if (keys > 0) launch_quantize(params, block_starts.back(), queue);
  return params.target;
}

}  // namespace

std::size_t carry_bytes(const Signature& signature, int rows) {
  return forward::carry_bytes_of(signature, rows, kChannels);
}

void run(const Forward& problem, cuda::Queue& queue) {
  const Quantized keys = quantize(problem, queue);
  const auto [query_params, blocks] = forward::make_schedule(problem, queue);
  hold_places(problem.round.spare_processors, queue);
  launch_kernel({query_params, keys}, problem.signature.dtype, blocks, queue);
}

}  // namespace braid::sm90::eight_bit
