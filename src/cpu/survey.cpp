#include "cpu/survey.h"

#include <algorithm>
#include <atomic>

#include "plan/team.h"

namespace braid::cpu {

void run_survey(const plan::Survey& survey, int threads) {
  if (survey.segments.sections != nullptr)
    plan::survey_segments<plan::Solo>(survey.segments, survey.plan.tile_rows);

  const plan::KeyMaps& maps = survey.plan.maps;
  if (maps.seen == nullptr) return;
#pragma omp parallel for num_threads(threads)
  for (std::int64_t word = 0; word < maps.count() * maps.words; ++word) {
    const plan::Tile tile = plan::tile_of_map(survey.plan, static_cast<int>(word / maps.words));
    const int first_key = static_cast<int>(word % maps.words) * plan::kWordBits;
    std::uint32_t seen = 0;
    std::uint32_t plain = 0;
    for (int bit = 0; bit < plan::kWordBits; ++bit) {
      const plan::KeyFacts facts = plan::survey_key(survey, tile, first_key + bit);
      seen |= (facts.seen ? 1U : 0U) << bit;
      plain |= (facts.plain ? 1U : 0U) << bit;
    }
    maps.seen[word] = seen;
    if (maps.plain != nullptr) maps.plain[word] = plain;
  }
}

void complete(const plan::KeyPlan& plan, int threads) {
  run_survey(plan.survey, threads);
  const plan::Census& census = plan.census;
  if (!census.seen.present()) return;
  std::fill_n(census.seen.at<std::uint8_t>({}), census.bytes, 0);
#pragma omp parallel for num_threads(threads)
  for (std::int64_t item = 0; item < census.item_count(); ++item) {
    if (std::uint8_t* seen = census.find_seen(plan.survey.plan, item))
      std::atomic_ref(*seen).store(1, std::memory_order_relaxed);
  }
}

}  // namespace braid::cpu
