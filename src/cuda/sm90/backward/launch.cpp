#include <algorithm>
#include <numbers>
#include <vector>

#include "cuda/placeholder.h"
#include "cuda/rowwise/rowwise.h"
#include "cuda/sm90/attention.h"
#include "cuda/sm90/backward/config.h"
#include "cuda/sm90/backward/params.h"
#include "cuda/survey.h"

namespace braid::sm90::backward {
namespace {

decltype(Params::queries) query_table(const Backward& problem, cuda::Queue& queue) {
  std::vector<QuerySource> sources;
  sources.reserve(problem.results.size());
  for (const QueryOperand& piece : problem.forward.queries) {
    sources.push_back({make_map(piece.q, piece.extent, kStepQueries),
                       make_map(problem.results[sources.size()].out, piece.extent, kStepQueries)});
  }
  return {sources, queue};
}

decltype(Params::keys) key_table(const Backward& problem, cuda::Queue& queue) {
  std::vector<KeySource> sources;
  sources.reserve(problem.keys.size());
  for (const KeyOperand& piece : problem.forward.keys) {
    sources.push_back({make_map(piece.k, piece.extent, kTileRows), make_map(piece.v, piece.extent, kTileRows),
                       piece.mask, problem.keys[sources.size()]});
  }
  return {sources, queue};
}

/// The host cannot count the tiles of segments, and takes the most that there can be.
int count_tiles(const Forward& problem) {
  int tiles = problem.segments ? problem.segments->count + 2 : 0;
  for (const KeyOperand& piece : problem.keys) tiles += ceil_div(piece.extent.rows, kTileRows);
  return std::min(tiles, total_rows(problem.keys)) * problem.signature.key_heads * problem.signature.samples;
}

/// How many blocks should share each of the `tiles` of the last wave, which have `steps` each.
int choose_parts(int tiles, int steps, int processors) {
  constexpr int kMostWaves = 3;     // Of parts. This bounds the memory for their sums.
  constexpr int kStepsPerPart = 3;  // What it costs to begin a part and to leave its sums.
  const auto cost = [&](int parts) {
    const int adding_up = parts > 1 ? parts : 0;
    return ceil_div(tiles * parts, processors) * (std::int64_t{ceil_div(steps, parts)} + kStepsPerPart) +
           adding_up;
  };
  int best = 1;
  for (int parts = 2; tiles > 0 && tiles * parts <= kMostWaves * processors; ++parts) {
    if (cost(parts) < cost(best)) best = parts;
  }
  return best;
}

}  // namespace

void run(const Backward& problem, cuda::Queue& queue) {
  const Forward& forward = problem.forward;
  const Signature& signature = forward.signature;
  const int tiles = count_tiles(forward);
  if (tiles == 0) {
    cuda::prepare_queries(problem, queue);
    return;
  }
  const int processors = usable_processors(forward.round, queue);
  const int queries = total_rows(forward.queries);
  const int group = signature.heads / signature.key_heads;
  const int channels = tile_channels(signature);
  const auto order = problem.deterministic ? plan::SumOrder::kFixed : plan::SumOrder::kAny;
  const plan::KeyPlan plan = plan::make_key_plan(forward, kTileRows, processors, order, queue);

  // Uneven tiles end the work with light ones, so they are shared only if they are too few for one wave.
  const bool ends_light = plan.survey.plan.closing_tiles > 0 && tiles >= processors;
  const int last_wave = problem.deterministic || forward.segments || ends_light ? 0 : tiles % processors;
  const int parts = choose_parts(last_wave, ceil_div(queries, kStepQueries) * group, processors);
  const int shared_tiles = parts > 1 ? last_wave : 0;
  const std::size_t shared_floats = std::size_t{2} * shared_tiles * parts * kTileRows * channels;

  const std::size_t counter_count = 1 + (problem.deterministic ? tiles : shared_tiles * kMathWarps);
  int* const counters = queue.allocate_array<int>(counter_count);
  queue.clear(counters, counter_count * sizeof(int));
  cuda::complete(plan, queue);

  const Extent all_queries{signature.samples, queries, signature.heads, signature.head_dim};
  const Params params{
      .query_sums = make_map(problem.query_sums.as_input(), all_queries, kStepQueries),
      .queries = query_table(problem, queue),
      .keys = key_table(problem, queue),
      .plan = plan.survey.plan,
      .seen_keys = plan.census.seen.as_input(),
      .terms = cuda::prepare_queries(problem, queue),
      .claimed = counters,
      .posts = problem.deterministic ? counters + 1 : nullptr,
      .sharing = {tiles - shared_tiles, parts,
                  shared_tiles > 0 ? queue.allocate_array<float4>(shared_floats / 4) : nullptr, counters + 1},
      .query_count = queries,
      .heads_per_key_head = group,
      .head_dim = signature.head_dim,
      .scale = forward.scale,
      .scale_log2 = static_cast<float>(forward.scale * std::numbers::log2e)};
  cuda::hold_places(forward.round.spare_processors, queue);
  launch_kernel(params, signature.dtype, channels, std::min(tiles + shared_tiles * (parts - 1), processors),
                queue);
}

}  // namespace braid::sm90::backward
