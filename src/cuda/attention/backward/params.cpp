#include "cuda/attention/backward/params.h"

#include <algorithm>
#include <numbers>

#include "cuda/attention/plan_prepass.h"

namespace braid::cuda {
namespace {

/// Split-Q: how many thread blocks share each of the last wave's `tiles`. Each tile has `runs` of `steps`
/// steps, and each run is dealt out by itself.
int choose_splits(int tiles, int runs, int steps, int sms, plan::SumOrder order) {
  constexpr int kMostWaves = 3;  // Bounds the memory for partial results.

  // A wave's prologue and epilogue, in steps. In a fixed order, its tiles also wait for those before them.
  const int overhead = order == plan::SumOrder::kFixed ? 16 : 3;
  const auto cost = [&](int parts) {
    const int adding_up = parts > 1 ? parts : 0;
    return ceil_div(tiles * parts, sms) * (std::int64_t{runs} * ceil_div(steps, parts) + overhead) +
           adding_up;
  };
  int best = 1;
  for (int parts = 2; tiles > 0 && tiles * parts <= kMostWaves * sms; ++parts) {
    if (cost(parts) < cost(best)) best = parts;
  }
  return best;
}

/// In a fixed order, how many queries a tile should start behind the one before it. A long lag takes more
/// heads at once, so chains are short and the first wave waits less. But rows of Q, dO and dQ then leave L2
/// between two tiles, which costs more over many `waves`.
int choose_lag(const KernelSpec& kernel, int waves) {
  constexpr int kLongLag = 512;
  constexpr int kFewWaves = 9;
  constexpr int kShortLag = 240;  // As long as the semaphore takes to pass, with wgmma at 128 channels.
  if (kernel.isa != Isa::kWgmma) return kLongLag;
  return std::min(std::max(kLongLag * kFewWaves / waves, kShortLag * 128 / kernel.gradient_channels()),
                  kLongLag);
}

/// `sms` tiles start in the time that one takes for its `queries`. So heads take turns, until neighbours
/// start about `lag` queries apart.
int choose_interleaved_heads(int heads, std::int64_t queries, std::int64_t lag, int sms) {
  const auto wanted = static_cast<int>(1 + lag * sms / std::max(queries, lag));
  return ceil_div(heads, std::max((heads + wanted / 2) / wanted, 1));
}

}  // namespace

BackwardLaunch prepare_backward(const KernelSpec& kernel, const Backward& problem,
                                BackwardScheduling scheduling, Queue& queue) {
  const auto [order, may_split_tiles] = scheduling;
  const Forward& forward = problem.forward;
  const Signature& signature = forward.signature;
  if (total_rows(forward.keys) == 0) return {{.terms = prepare_queries(problem, queue)}};
  const int most_blocks = queue.usable_sms(forward.round.spare_sms);
  const int queries = total_rows(forward.queries);
  const int group = signature.heads / signature.key_heads;
  const bool is_ordered = order == plan::SumOrder::kFixed;
  plan::KeyPlan plan = plan::make_key_plan(forward, kTileKeys, most_blocks, order, queue);
  const int tiles = plan.prepass.tiles;

  // Maps would make each biased step a run of its own, for which the wgmma kernel's loader is too slow.
  const bool has_key_biases =
      kernel.isa == Isa::kWgmma && forward.is_additive() && forward.dense_mask.row_stride == 0;
  if (has_key_biases) plan.prepass.plan.maps.unbiased = nullptr;

  // Uneven tiles are ordered with light ones last, so they are split only if they do not fill one wave.
  const bool is_even = plan.prepass.plan.interleaved_tiles == 0;
  const bool ends_light = !is_even && tiles >= most_blocks;

  // The parts of split tiles can be ordered only if all tiles have the same steps.
  const bool splits = may_split_tiles && !forward.segments && !ends_light && (is_even || !is_ordered);
  const int last_wave = splits ? tiles % most_blocks : 0;

  // The wgmma kernel deals out the steps of all a tile's query heads together.
  const int steps = ceil_div(queries, kernel.step_rows);
  const int parts = kernel.isa == Isa::kWgmma ? choose_splits(last_wave, 1, steps * group, most_blocks, order)
                                              : choose_splits(last_wave, group, steps, most_blocks, order);
  const int split_tiles = parts > 1 ? last_wave : 0;
  const int blocks = std::min(tiles + split_tiles * (parts - 1), most_blocks);
  const bool has_chunks = exceeds_chunk(forward.queries, kernel.step_rows, signature.dtype, group);
  const auto allocate_sums = [&](std::size_t count) {
    return count > 0 ? queue.allocate_array<float4>(count * 2 * kTileKeys * kernel.gradient_channels() / 4)
                     : nullptr;
  };

  const std::int64_t positions = std::int64_t{queries} * group;
  const bool has_lag = is_ordered && is_even && tiles > most_blocks;
  const int interleaved_heads =
      has_lag ? choose_interleaved_heads(signature.samples * signature.key_heads, positions,
                                         choose_lag(kernel, tiles / most_blocks), most_blocks)
              : 1;

  const std::size_t arrivals = std::size_t{kKeyWarps} * split_tiles;
  const std::size_t counter_count = 1 + arrivals + (is_ordered ? tiles * parts : 0);
  int* const counters = queue.allocate_array<int>(counter_count);
  queue.clear(counters, counter_count * sizeof(int));
  complete(plan, queue);

  return {.params = {.plan = plan.prepass.plan,
                     .seen_keys = plan.dead_keys.seen.as_input(),
                     .terms = prepare_queries(problem, queue),
                     .tile_counter = counters,
                     .semaphores = is_ordered ? counters + 1 + arrivals : nullptr,
                     .split_q = {tiles - split_tiles, parts,
                                 allocate_sums(std::size_t{1} * split_tiles * parts), counters + 1},
                     .interleaved_heads = interleaved_heads,
                     .query_count = queries,
                     .heads_per_key_head = group,
                     .head_dim = signature.head_dim,
                     .value_dim = signature.value_dim,
                     .scale = forward.scale,
                     .scale_log2 = static_cast<float>(forward.scale * std::numbers::log2e),
                     .has_key_biases = has_key_biases,
                     .softcap = Softcap::of(forward),
                     .chunks = allocate_sums(has_chunks ? blocks : 0)},
          .blocks = blocks,
          .counter_bytes = counter_count * sizeof(int),
          .lag = has_lag ? positions * interleaved_heads / most_blocks : 0};
}

}  // namespace braid::cuda
