// The gradient of an additive mask, on the CPU.
#pragma once

#include <span>

#include "cpu/panel.h"
#include "ir/backward.h"
#include "ir/query_terms.h"
#include "plan/plan.h"

namespace braid::cpu {

/// `plan` is transposed, and `terms` is [B,H,Sq]. This reads K, so it must run before dK is written.
void add_mask_gradient(const Backward& problem, const plan::Plan& plan, std::span<const QueryTerms> terms,
                       const PanelKernel& kernel, int threads);

}  // namespace braid::cpu
