// Attention with tangents, on the CPU.
#pragma once

#include "cpu/panel.h"
#include "ir/operands.h"
#include "plan/plan.h"

namespace braid::cpu {

/// The problem `has_tangents`.
void run_jvp(const Forward& problem, const plan::Plan& plan, const PanelKernel& kernel, int threads);

}  // namespace braid::cpu
