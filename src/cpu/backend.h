// The CPU back end.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "braid/context.h"
#include "cpu/panel.h"
#include "ir/backend.h"

namespace braid::cpu {

/// `supported_kernels`, found once.
const std::vector<PanelKernel>& usable_kernels();

/// The usable kernel of that name, or the fastest for "auto" or "". Throws a braid::Error for any other.
const PanelKernel& kernel_named(std::string_view isa);

/// The kernel that the environment variable BRAID_CPU_ISA names.
const PanelKernel& chosen_kernel();

/// `context` must outlive the result.
std::unique_ptr<Backend> open_backend(const Context& context, const PanelKernel& kernel);

}  // namespace braid::cpu
