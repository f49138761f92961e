// The CPU back end.
#pragma once

#include <memory>
#include <vector>

#include "braid/context.h"
#include "common/backend.h"
#include "cpu/panel.h"

namespace braid::cpu {

/// The kernels in this build, and those of them that this processor can run. The fastest comes first.
std::vector<PanelKernel> built_kernels();
const std::vector<PanelKernel>& usable_kernels();

/// `context` must outlive the result.
std::unique_ptr<Backend> open_backend(const Context& context, const PanelKernel& kernel);

}  // namespace braid::cpu
