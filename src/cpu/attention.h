// The attention kernels of the CPU.
#pragma once

#include <span>

#include "cpu/panel.h"
#include "ir/backward.h"
#include "plan/transpose.h"

namespace braid::cpu {

std::size_t carry_bytes(const Extent& queries);

void run_forward(const Forward& problem, const plan::Plan& plan, const PanelKernel& kernel, int threads);

/// The problem `has_tangents`.
void run_jvp(const Forward& problem, const plan::Plan& plan, const PanelKernel& kernel, int threads);

/// dQ is accumulated in a fixed order, so the result does not depend on the number of threads.
void run_backward(const Backward& problem, const plan::KeyPlan& plan, const PanelKernel& kernel, int threads);

/// `plan` is transposed, and `terms` is [B,H,Sq]. This reads K, so it must run before dK is written.
void add_mask_gradient(const Backward& problem, const plan::Plan& plan, std::span<const QueryTerms> terms,
                       const PanelKernel& kernel, int threads);

}  // namespace braid::cpu
