#include <algorithm>

#include "common/message.h"
#include "cuda/rowwise/rowwise.h"
#include "cuda/sm90/attention.h"
#include "cuda/sm90/forward/params.h"
#include "cuda/sm90/placeholder.h"
#include "cuda/survey.h"
#include "plan/planner.h"

namespace braid::sm90::forward {
namespace {

/// In a round this short, the blocks keep in step and the carry fits in L2.
constexpr int kFewWaves = 4;

/// Only two sizes of tile have the extras, since each kernel takes seconds to compile.
int tile_channels(const Signature& signature, Extra extra) {
  const int channels = cuda::widest_dim(signature);
  if (channels > 128) return 256;
  return extra == Extra::kNone && channels <= 96 ? std::max(round_up(channels, 16), 64)
                                                 : round_up(channels, 64);
}

decltype(Params::queries) query_table(const Forward& problem, cuda::Queue& queue) {
  std::vector<QuerySource> sources;
  sources.reserve(problem.queries.size());
  for (const QueryOperand& piece : problem.queries)
    sources.push_back({make_map(piece.q, piece.extent, kTileRows), cuda::gather_facts(piece, queue)});
  return {sources, queue};
}

/// With heads of 72 or 88 channels, rows begin and end inside sectors, and TMA then takes longer than the
/// math. If enough queries will read them, this orders a copy whose rows begin on lines, and returns that.
Input aligned(const Forward& problem, const Input& tensor, const Extent& extent, std::vector<Rewrite>& copies,
              cuda::Queue& queue) {
  constexpr int kSectorBytes = 32;
  constexpr int kEnoughQueries = 2048;
  constexpr int kPitch = 128;
  const bool is_slow = extent.channels > 64 && extent.channels < 96 && !is_aligned(tensor, kSectorBytes);
  if (!is_slow || problem.segments || total_rows(problem.queries) < kEnoughQueries || extent.elements() == 0)
    return tensor;
  const std::int64_t row = std::int64_t{extent.heads} * kPitch;
  void* const memory = queue.allocate(extent.positions() * row * size_of(tensor.dtype));
  const Output copy{memory, tensor.dtype, extent.rows * row, row, kPitch, 1};
  copies.push_back({.extent = extent, .source = tensor, .target = copy});
  return copy.as_input();
}

decltype(Params::keys) key_table(const Forward& problem, int step, cuda::Queue& queue) {
  std::vector<Rewrite> copies;
  const auto map_of = [&](const Input& tensor, const Extent& extent) {
    return make_map(aligned(problem, tensor, extent, copies, queue), extent, step);
  };
  std::vector<KeySource> sources;
  sources.reserve(problem.keys.size());
  for (const KeyOperand& piece : problem.keys)
    sources.push_back(
        {map_of(piece.k, piece.extent), map_of(piece.v, problem.signature.of_values(piece.extent))});
  cuda::rewrite(copies, queue);
  return {sources, queue};
}

int count_blocks(const Forward& problem, const plan::Plan& plan, int tiles, int processors) {
  // Transfers also get the processors that would not shorten the work by a wave.
  if (plan.is_open && problem.round.spare_processors > 0) return ceil_div(tiles, ceil_div(tiles, processors));
  return std::min(tiles, processors);
}

Extra extra_for(const Forward& problem, const plan::Plan& plan) {
  if (!problem.round.is_only()) return Extra::kCarry;
  return plan.maps.plain != nullptr || problem.softcap > 0 ? Extra::kLogits : Extra::kNone;
}

}  // namespace

bool serves(const Forward& problem) {
  if (has_narrow_tiles(problem.signature)) return true;
  return problem.signature.dtype != DType::kFloat32 && cuda::widest_dim(problem.signature) <= 256 &&
         problem.round.is_only() && !problem.dense_mask.present() && !cuda::scales_first(problem) &&
         problem.softcap == 0;
}

std::string describe(const Signature& signature) {
  const int channels = tile_channels(signature, Extra::kNone);
  return message("sm_90a wgmma, tiles of ", kTileRows, " queries x ", step_keys(channels), " keys x ",
                 channels, " channels");
}

std::size_t carry_bytes(const Signature& signature, int rows) {
  const std::size_t row_bytes = cuda::carried_row_bytes(tile_channels(signature, Extra::kCarry));
  return row_bytes * round_up(rows, kTileRows) * signature.heads * signature.samples;
}

void run(const Forward& problem, cuda::Queue& queue) {
  const int processors = queue.usable_processors(problem.round.spare_processors);
  const plan::Survey survey = plan::make_plan(problem, kTileRows, processors, queue);
  const Extra extra = extra_for(problem, survey.plan);
  const Variant variant{problem.signature.dtype, tile_channels(problem.signature, extra), extra};

  const int tiles = cuda::count_query_tiles(problem, kTileRows);
  const int blocks = count_blocks(problem, survey.plan, tiles, processors);
  const bool is_short = survey.plan.is_open && tiles <= kFewWaves * blocks;

  // A transfer may hold more processors than were left to it. In a long round, the blocks that it delays can
  // make up for that by taking fewer tiles.
  const bool is_even = is_short || (survey.plan.is_open && problem.round.spare_processors == 0);
  Params params{cuda::make_forward_params(problem, survey.plan), query_table(problem, queue),
                key_table(problem, step_keys(variant.channels), queue)};
  params.claimed = is_even ? nullptr : cuda::run_survey(survey, queue);
  params.is_self_contained = survey.plan.is_self_contained() && problem.queries.size() <= kShortQueries &&
                             problem.keys.size() <= kShortKeys;
  params.eviction = is_short ? ptx::Eviction::kFirst : ptx::Eviction::kNormal;
  hold_places(problem.round.spare_processors, queue);
  launch_kernel(params, variant, blocks, queue);
}

}  // namespace braid::sm90::forward
