#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numbers>

#include "common/message.h"
#include "common/weights.h"
#include "cuda/placeholder.h"
#include "cuda/rowwise/rowwise.h"
#include "cuda/sm90/attention.h"
#include "cuda/sm90/forward/config.h"
#include "cuda/sm90/forward/params.h"
#include "cuda/survey.h"
#include "plan/planner.h"

namespace braid::sm90::forward {
namespace {

/// In a round this short, the blocks keep in step and the carry fits in L2.
constexpr int kFewWaves = 4;

decltype(Params::queries) query_table(const Forward& problem, cuda::Queue& queue) {
  std::vector<QuerySource> sources;
  sources.reserve(problem.queries.size());
  for (const QueryOperand& piece : problem.queries) {
    sources.push_back(
        {.q = make_map(piece.q, piece.extent, kTileRows),
         .facts = {.transform = piece.transform,
                   .moments = cuda::measure_across_heads(piece.q, piece.extent, piece.transform, queue),
                   .rows = piece.extent.rows,
                   .out = piece.out,
                   .lse = piece.lse,
                   .mask = piece.mask}});
  }
  return {sources, queue};
}

decltype(Params::keys) key_table(const Forward& problem, cuda::Queue& queue) {
  std::vector<KeySource> sources;
  sources.reserve(problem.keys.size());
  for (const KeyOperand& piece : problem.keys) {
    sources.push_back(
        {make_map(piece.k, piece.extent, kStepKeys), make_map(piece.v, piece.extent, kStepKeys)});
  }
  return {sources, queue};
}

bool vanishes(float scale) { return std::abs(scale) < FLT_MIN; }

SoftmaxScale softmax_scale(const Forward& problem, float signed_scale) {
  // Weights run from 2^exponent, at the reference, up to 2^highest. In fp16 they must stay in range, with
  // room below for faint ones. In bf16 range is no concern, but large values must not overflow the output.
  const bool half = problem.signature.dtype == DType::kFloat16;
  const int highest = half ? 15 : safe_weight_exponent(problem);
  const int exponent = highest - (half ? 11 : 15);
  const float scale = vanishes(signed_scale) ? 1 : std::abs(signed_scale);
  return {.natural = scale,
          .log2 = static_cast<float>(scale * std::numbers::log2e),
          .reference_exponent = static_cast<float>(exponent),
          .sum_limit = std::ldexp(1.0F, highest)};
}

int count_tiles(const Forward& problem) {
  int tiles = 0;
  for (const QueryOperand& piece : problem.queries) tiles += ceil_div(piece.extent.rows, kTileRows);
  return tiles * problem.signature.heads * problem.signature.samples;
}

/// The host cannot count the tiles of segments. Blocks that find none leave at once.
int count_blocks(const Forward& problem, const plan::Plan& plan, int processors) {
  if (problem.segments) return processors;
  const int tiles = count_tiles(problem);

  // Transfers also get the processors that would not shorten the work by a wave.
  if (plan.is_open && problem.round.spare_processors > 0) return ceil_div(tiles, ceil_div(tiles, processors));
  return std::min(tiles, processors);
}

}  // namespace

std::string describe(const Signature& signature) {
  return message("sm_90a wgmma, tiles of ", kTileRows, " queries x ", kStepKeys, " keys x ",
                 tile_channels(signature), " channels");
}

std::size_t carry_bytes(const Extent& queries) {
  const std::size_t row_bytes = carried_row_bytes(tile_channels({.head_dim = queries.channels}));
  return row_bytes * round_up(queries.rows, kTileRows) * queries.heads * queries.samples;
}

void run(const Forward& problem, cuda::Queue& queue) {
  const Signature& signature = problem.signature;
  const int processors = usable_processors(problem.round, queue);
  const plan::Survey survey = plan::make_plan(problem, kTileRows, processors, queue);
  const bool is_additive = problem.is_additive();
  const float late_scale = is_additive ? 1 : problem.scale;

  const int blocks = count_blocks(problem, survey.plan, processors);
  const bool is_short = survey.plan.is_open && count_tiles(problem) <= kFewWaves * blocks;

  // A transfer may hold more processors than were left to it. In a long round, the blocks that it delays can
  // make up for that by taking fewer tiles.
  const bool is_even = is_short || (survey.plan.is_open && problem.round.spare_processors == 0);
  const Params params{.queries = query_table(problem, queue),
                      .keys = key_table(problem, queue),
                      .plan = survey.plan,
                      .claimed = is_even ? nullptr : cuda::run_survey(survey, queue),
                      .is_self_contained = survey.plan.is_self_contained() &&
                                           problem.queries.size() <= kShortQueries &&
                                           problem.keys.size() <= kShortKeys,
                      .heads_per_key_head = signature.heads / signature.key_heads,
                      .head_dim = signature.head_dim,
                      .query_sign = vanishes(late_scale) ? 0 : std::copysign(1.0F, late_scale),
                      .scale = softmax_scale(problem, late_scale),
                      .is_additive = is_additive,
                      .keeps_remainders = problem.keeps_remainders,
                      .logit_scale = problem.scale,
                      .round = problem.round,
                      .eviction = is_short ? ptx::Eviction::kFirst : ptx::Eviction::kNormal};
  cuda::hold_places(problem.round.spare_processors, queue);
  launch_kernel(params, signature.dtype, tile_channels(signature), blocks, queue);
}

}  // namespace braid::sm90::forward
