// The host side of planning.
#pragma once

#include "base/memory.h"
#include "ir/operands.h"
#include "plan/prepass.h"

namespace braid::plan {

/// The tiles that a kernel takes.
struct Tiling {
  int rows = 0;  ///< At most. Under a block mask, a tile has no more than its lists serve.
  Side side = Side::kQueries;
  int lists = 1;  ///< How many lists of a block mask a tile can iterate over side by side.
};

/// Builds a plan in `memory`, for `threads` workers (CPU threads or CTAs) that each take one tile at a time.
/// It is complete once the back end has run the plan pre-pass.
PlanPrepass make_plan(const Forward& problem, const Tiling& tiling, int threads, Memory& memory);

/// Whether two tiles of a head may have different steps. If not, a tile has either all those steps or none.
bool is_uneven(const Forward& problem);

}  // namespace braid::plan
