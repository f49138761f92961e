#include "plan/last_wave.h"

#include <algorithm>

namespace braid::plan {
namespace {

/// With more, the steps of all the tiles could not be numbered.
constexpr int kMostSteps = 1 << 20;

/// An owner reads its parts one after another, each in about the time of a step.
constexpr int kMostHelpersEach = 8;

}  // namespace

LastWave share_last_wave(int tiles, int steps, int most_blocks) {
  const int shared = tiles % most_blocks;
  if (shared == 0 || steps > kMostSteps) return {};

  LastWave best;
  int least = steps - 1;
  const int idle = most_blocks - shared;
  for (int each = 1; each <= kMostHelpersEach && (each - 1) * shared < idle; ++each) {
    // Whole numbers of helpers cut all tiles alike, and so make the fewest parts.
    const int helpers = std::min(each * shared, idle);
    const int own = ceil_div((steps + LastWave::kPartSteps) * shared, helpers + shared);
    const int lent = steps - own;
    const int time = own + (helpers == each * shared ? each : each + 1);
    if (time >= least) continue;
    least = time;
    best = {.first_tile = tiles - shared,
            .tiles = shared,
            .first_owner = tiles > most_blocks ? idle : helpers,
            .steps = steps,
            .lent = lent,
            .stretch = ceil_div((lent + LastWave::kPartSteps) * shared, helpers)};
  }
  return best;
}

}  // namespace braid::plan
