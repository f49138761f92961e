// BRAID_GPU_KERNELS, with which a Hopper GPU runs the kernels of the others.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "base/message.h"
#include "braid/error.h"

namespace braid::cuda {

enum class ForcedKernels : std::uint8_t {
  kNone,
  kMma,
  kGeforce,  ///< The mma.sync kernels in the shapes for kGeforceSharedKb, and no more shared memory than
             ///< that.
};

/// The shared memory of an SM of compute capability 8.6, 8.9 or 12.x.
inline constexpr int kGeforceSharedKb = 100;

inline ForcedKernels forced_kernels() {
  static const ForcedKernels kForced = [] {
    const char* const setting = std::getenv("BRAID_GPU_KERNELS");
    const std::string_view name = setting == nullptr ? "" : setting;
    if (name.empty() || name == "auto") return ForcedKernels::kNone;
    if (name == "mma") return ForcedKernels::kMma;
    if (name == "geforce") return ForcedKernels::kGeforce;
    throw InvalidArgument(message("BRAID_GPU_KERNELS: is '", name, "'; expected auto, mma or geforce"));
  }();
  return kForced;
}

}  // namespace braid::cuda
