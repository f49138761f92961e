#include <gtest/gtest.h>

#include <map>
#include <random>
#include <tuple>
#include <vector>

#include "plan/planner.h"

namespace braid::plan {
namespace {

std::vector<Span> steps_of(const PlanView& plan, const Work& work, int step_rows) {
  std::vector<Span> steps;
  plan.for_each_step(work, step_rows, [&](Span step) { steps.push_back(step); });
  return steps;
}

/// Expects `parts` to run through all the rows of all the pieces, once and in order.
void expect_partition(const std::vector<Span>& parts, const std::vector<int>& rows, int most) {
  std::vector<int> covered(rows.size());
  for (const Span& part : parts) {
    EXPECT_EQ(part.begin, covered[part.piece]);
    EXPECT_TRUE(part.size() > 0 && part.size() <= most);
    covered[part.piece] = part.end;
  }
  EXPECT_EQ(covered, rows);
}

TEST(Plan, DensePlansCoverEveryPairOnce) {
  std::mt19937 random(0);
  const auto some_pieces = [&] {
    std::vector<int> rows(1 + random() % 6);
    for (int& count : rows) count = random() % 3 == 0 ? 0 : static_cast<int>(random() % 500);
    return rows;
  };
  constexpr int kSamples = 2;
  constexpr int kHeads = 3;
  for (int trial = 0; trial < 200; ++trial) {
    const std::vector<int> queries = some_pieces();
    const std::vector<int> keys = some_pieces();
    const Plan plan = plan_dense(queries, keys, 128);
    std::map<std::tuple<int, int>, std::vector<Span>> tiles;
    for (int index = 0; index < plan.tile_count * kSamples * kHeads; ++index) {
      const Work work = plan.view().work(index, kHeads);
      tiles[{work.sample, work.head}].push_back(work.rows);
      expect_partition(steps_of(plan.view(), work, 96), keys, 96);
    }
    for (int slice = 0; slice < kSamples * kHeads; ++slice) {
      expect_partition(tiles[{slice / kHeads, slice % kHeads}], queries, 128);
    }
  }
}

TEST(Plan, SizeDoesNotGrowWithRows) {
  const std::vector<int> rows{77, 10'000'000};
  const Plan plan = plan_dense(rows, rows, 128);
  EXPECT_EQ(plan.bands.size(), 2);
  EXPECT_EQ(plan.spans.size(), 2);
  EXPECT_EQ(plan.tile_count, 1 + 78'125);
}

TEST(Plan, BandsAndSpansMayBeginAndEndAnywhere) {
  const Plan plan{.bands = {{.rows = {0, 0, 5}, .first_tile = 0, .first_span = 0, .span_count = 1},
                            {.rows = {0, 5, 12}, .first_tile = 2, .first_span = 1, .span_count = 2}},
                  .spans = {{0, 0, 3}, {0, 2, 7}, {1, 9, 10}},
                  .tile_rows = 4,
                  .tile_count = 4};
  EXPECT_EQ(plan.view().work(1, 1).rows, (Span{0, 4, 5}));
  const Work last = plan.view().work(3, 1);
  EXPECT_EQ(last.rows, (Span{0, 9, 12}));
  EXPECT_EQ(steps_of(plan.view(), last, 4), (std::vector<Span>{{0, 2, 6}, {0, 6, 7}, {1, 9, 10}}));
}

}  // namespace
}  // namespace braid::plan
