// Runs a plan on the CPU.
#pragma once

#include "common/backend.h"
#include "cpu/panel.h"
#include "plan/plan.h"

namespace braid::cpu {

/// A multiple of every kernel's panel width. Each step of keys is widened to fp32 once for this many queries.
inline constexpr int kTileRows = 192;

void run_forward(const Forward& problem, const plan::Plan& plan, const PanelKernel& kernel, int threads);

}  // namespace braid::cpu
