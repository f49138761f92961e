#include "cuda/survey.h"

#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/team.cuh"

namespace braid::cuda {
namespace {

constexpr int kSurveyWarps = 8;
constexpr std::int64_t kMaxBlocks = 1 << 20;

struct SurveyParams {
  plan::Survey survey;
  int* counter;
};

/// A warp makes a word of each map, with a lane for each key.
__global__ void __launch_bounds__(kSurveyWarps* kWarpSize, 4)
    survey_kernel(const __grid_constant__ SurveyParams params) {
  follow_previous_kernel();
  const plan::Survey& survey = params.survey;
  const int warp = static_cast<int>(blockIdx.x) * kSurveyWarps + warp_index();
  if (warp == 0) {
    if (lane_index() == 0) *params.counter = 0;
    if (survey.segments.sections != nullptr)
      plan::survey_segments<WarpTeam>(survey.segments, survey.plan.tile_rows);
  }

  const plan::KeyMaps& maps = survey.plan.maps;
  for (std::int64_t word = warp; word < maps.count() * maps.words;
       word += std::int64_t{gridDim.x} * kSurveyWarps) {
    const plan::Tile tile = plan::tile_of_map(survey.plan, static_cast<int>(word / maps.words));
    const int key = static_cast<int>(word % maps.words) * plan::kWordBits + lane_index();
    const plan::KeyFacts facts = plan::survey_key(survey, tile, key);
    const std::uint32_t seen = ballot(facts.seen);
    const std::uint32_t plain = ballot(facts.plain);
    if (lane_index() != 0) continue;
    maps.seen[word] = seen;
    if (maps.plain != nullptr) maps.plain[word] = plain;
  }
}

__global__ void __launch_bounds__(kSurveyWarps* kWarpSize)
    census_kernel(const __grid_constant__ plan::KeyPlan plan) {
  follow_previous_kernel();
  const std::int64_t threads = std::int64_t{gridDim.x} * blockDim.x;
  for (std::int64_t item = blockIdx.x * blockDim.x + threadIdx.x; item < plan.census.item_count();
       item += threads) {
    if (std::uint8_t* seen = plan.census.find_seen(plan.survey.plan, item)) *seen = 1;
  }
}

Grid grid_for(std::int64_t warps) {
  return {dim3(std::clamp<std::int64_t>(ceil_div<std::int64_t>(warps, kSurveyWarps), 1, kMaxBlocks)),
          kSurveyWarps * kWarpSize};
}

}  // namespace

int* run_survey(const plan::Survey& survey, Queue& queue) {
  const SurveyParams params{survey, queue.allocate_array<int>(1)};
  launch_early(survey_kernel, grid_for(survey.plan.maps.count() * survey.plan.maps.words), queue, params);
  return params.counter;
}

void complete(const plan::Survey& survey, Queue& queue) {
  if (survey.plan.maps.seen != nullptr || survey.segments.sections != nullptr) run_survey(survey, queue);
}

void complete(const plan::KeyPlan& plan, Queue& queue) {
  complete(plan.survey, queue);
  run_census(plan, queue);
}

void run_census(const plan::KeyPlan& plan, Queue& queue) {
  if (!plan.census.seen.present()) return;
  queue.clear(plan.census.seen.data, plan.census.bytes);
  launch_early(census_kernel, grid_for(ceil_div<std::int64_t>(plan.census.item_count(), kWarpSize)), queue,
               plan);
}

}  // namespace braid::cuda
