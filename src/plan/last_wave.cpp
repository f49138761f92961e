#include "plan/last_wave.h"

#include <algorithm>

namespace braid::plan {
namespace {

constexpr int kPartSteps = LastWave::kPartSteps;

/// With more, the steps of all the tiles could not be numbered.
constexpr int kMostSteps = 1 << 20;

/// An owner reads its parts one after another, each in about the time of a step.
constexpr int kMostHelpersEach = 8;

/// One way to share the wave.
struct Deal {
  int helpers;
  int lent;
  int stretch;
  int time;  ///< In steps.
};

/// Each tile has helpers of its own. Their parts reach the owner a step after they end.
Deal by_tiles(int tiles, TileCost cost, int helpers_each, int stretch) {
  const int lent = helpers_each * stretch - kPartSteps;
  return {tiles * helpers_each, lent, stretch,
          std::max(cost.steps - lent, std::min(stretch, lent) + 1) + helpers_each};
}

/// Each helper has tiles of its own. It spends no less on a part than it takes to prepare the next.
Deal by_helpers(int tiles, TileCost cost, int tiles_each) {
  const int total = cost.steps + kPartSteps;
  const int pitch = std::min(total / (tiles_each + 1), (total - (tiles_each - 1) * cost.preparation) / 2);
  return {ceil_div(tiles, tiles_each), pitch - kPartSteps, tiles_each * pitch, total - pitch + 1};
}

/// No helper idles, but a part may be too short to cover the preparation of the next.
Deal evenly(int tiles, TileCost cost, int helpers) {
  const int own = ceil_div((cost.steps + kPartSteps) * tiles, helpers + tiles);
  const int lent = cost.steps - own;
  return {helpers, lent, ceil_div((lent + kPartSteps) * tiles, helpers),
          own + ceil_div(helpers, tiles) + 1 + ceil_div(tiles, helpers) * cost.preparation};
}

}  // namespace

LastWave share_last_wave(int all_tiles, TileCost cost, int most_blocks) {
  const int tiles = all_tiles % most_blocks;
  if (tiles == 0 || cost.steps > kMostSteps) return {};
  const int idle = most_blocks - tiles;
  const int most_helpers = std::min(idle, kMostHelpersEach * tiles);

  Deal best{.helpers = 0, .lent = 0, .stretch = 0, .time = cost.steps - 1};
  const auto consider = [&](const Deal& deal) {
    const bool is_sound = deal.lent > 0 && deal.lent < cost.steps && deal.stretch > kPartSteps;
    if (is_sound && deal.time < best.time) best = deal;
  };
  for (int each = 1; each * tiles <= most_helpers; ++each) {
    const int stretch = (cost.steps + kPartSteps) / (each + 1);
    consider(by_tiles(tiles, cost, each, stretch));
    consider(by_tiles(tiles, cost, each, stretch + 1));
  }
  consider(by_helpers(tiles, cost, ceil_div(tiles, idle)));
  consider(evenly(tiles, cost, most_helpers));
  if (best.helpers == 0) return {};
  return {.first_tile = all_tiles - tiles,
          .tiles = tiles,
          .first_owner = all_tiles > most_blocks ? idle : best.helpers,
          .steps = cost.steps,
          .lent = best.lent,
          .stretch = best.stretch};
}

}  // namespace braid::plan
