// The CUDA back end.
#pragma once

#include <memory>

#include "braid/context.h"
#include "common/backend.h"

namespace braid::cuda {

/// Throws Unsupported if this build has no code for the device. `context` must outlive the result.
std::unique_ptr<Backend> open_backend(const Context& context);

}  // namespace braid::cuda
