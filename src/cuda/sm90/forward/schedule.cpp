#include "cuda/sm90/forward/schedule.h"

#include <algorithm>
#include <atomic>
#include <random>

#include "cuda/attention/plan_prepass.h"
#include "cuda/sm90/attention.h"
#include "cuda/sm90/block.h"
#include "plan/planner.h"

namespace braid::sm90::forward {
namespace {

/// In a round of at most this many waves, the thread blocks stay in lockstep and the carry fits in L2.
constexpr int kFewWaves = 4;

decltype(QueryParams::queries) query_table(const Forward& problem, cuda::Queue& queue) {
  std::vector<QuerySource> sources;
  sources.reserve(problem.queries.size());
  for (const QueryOperand& piece : problem.queries)
    sources.push_back({make_map(piece.q, piece.extent, kTileRows), cuda::make_query_info(piece, queue)});
  return {sources, queue};
}

/// Key biases need no key maps, which would cost the key loader several dependent loads in every step.
plan::PlanPrepass plan_tiles(const Forward& problem, plan::Tiling tiling, int sms, cuda::Queue& queue) {
  if (!problem.has_key_biases) return plan::make_plan(problem, tiling, sms, queue);
  Forward unmasked = problem;
  unmasked.dense_mask = {};
  plan::PlanPrepass prepass = plan::make_plan(unmasked, tiling, sms, queue);
  prepass.plan.dense_mask = problem.dense_mask;
  return prepass;
}

int count_blocks(const Forward& problem, const plan::Plan& plan, int tiles, int sms) {
  // Use the fewest SMs that take the same number of waves, and leave the rest to transfers.
  if (plan.is_unmasked && problem.round.spare_sms > 0) return ceil_div(tiles, ceil_div(tiles, sms));
  return std::min(tiles, sms);
}

/// Split-KV needs tiles with identical steps, one shift group, and a kernel with no optional features.
bool may_split_kv(const Forward& problem, const plan::Plan& plan) {
  return plan.is_unmasked && plan.shift_groups.size() == 1 && problem.round.is_only() &&
         problem.round.spare_sms == 0 && problem.softcap == 0 && !problem.has_key_biases &&
         !problem.has_tangents;
}

plan::TileCost tile_cost(const Forward& problem, int step_keys) {
  constexpr int kTransformSteps = 12;  // A tile's norm and RoPE take about 26,000 cycles.
  plan::TileCost cost;
  for (const KeyOperand& piece : problem.keys) cost.steps += ceil_div(piece.extent.rows, step_keys);
  for (const QueryOperand& piece : problem.queries) {
    if (!piece.transform.is_identity()) cost.preparation = kTransformSteps;
  }
  return cost;
}

/// The value is odd, so it never equals a cleared flag.
std::uint64_t new_ready_value() {
  static std::atomic<std::uint64_t> next = [] {
    std::random_device random;
    return std::uint64_t{random()} << 32 | random() | 1;
  }();
  return next += 2;
}

}  // namespace

Schedule make_schedule(const Forward& problem, StepShape step, cuda::Queue& queue) {
  const int sms = queue.usable_sms(problem.round.spare_sms);
  const plan::PlanPrepass prepass = plan_tiles(problem, {.rows = kTileRows, .lists = step.lists}, sms, queue);
  const int tiles = prepass.tiles;
  const int blocks = count_blocks(problem, prepass.plan, tiles, sms);
  const bool is_short = prepass.plan.is_unmasked && tiles <= kFewWaves * blocks;

  // A transfer may occupy more SMs than were left to it. A long round therefore schedules tiles dynamically,
  // so that the thread blocks that start late take fewer.
  const bool is_static = is_short || (prepass.plan.is_unmasked && problem.round.spare_sms == 0);
  Schedule schedule{{cuda::make_forward_params(problem, prepass.plan), query_table(problem, queue),
                     is_static ? nullptr : cuda::run_plan_prepass(prepass, queue),
                     is_short ? ptx::Eviction::kFirst : ptx::Eviction::kNormal},
                    blocks};

  plan::SplitKv& split = schedule.params.split_kv;
  if (may_split_kv(problem, prepass.plan))
    split = plan::plan_split_kv(tiles, tile_cost(problem, step.keys), sms);
  if (split.tiles > 0) {
    schedule.blocks = split.blocks();
    schedule.params.partials = {queue.allocate(split.blocks() * partial_tile_bytes(step.channels)),
                                new_ready_value()};
  }
  return schedule;
}

}  // namespace braid::sm90::forward
