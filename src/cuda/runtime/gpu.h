// What Braid needs to know of a GPU.
#pragma once

#include <string_view>

#include "base/message.h"
#include "braid/error.h"

namespace braid::cuda {

struct Gpu {
  int capability = 0;  ///< 90 for sm_90.
  int sms = 0;
  int l2_bytes = 0;
  int shared_kb = 0;  ///< Of an SM.

  /// The PTX version (virtual architecture) of the kernels that run on it. 0 if the build has none.
  int code = 0;
};

/// Throws Unsupported, with the remedy, unless a build for these architectures runs on the GPU.
inline void require_code(const Gpu& gpu, int index, std::string_view built) {
  if (gpu.code > 0) return;
  if (gpu.capability < 80) {
    throw Unsupported(message("device: GPU ", index, " is sm_", gpu.capability,
                              "; Braid runs on sm_80 (Ampere) and later, and on the CPU"));
  }
  throw Unsupported(message("device: GPU ", index, " is sm_", gpu.capability,
                            ", but this build of Braid is for ", built,
                            ". In Braid's source tree, run: BRAID_CUDA_ARCHITECTURES=", built, ",",
                            gpu.capability, " pip install --force-reinstall --no-deps ."));
}

}  // namespace braid::cuda
