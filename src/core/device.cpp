#include "core/device.h"

#include "cpu/backend.h"
#include "cuda/backend.h"

namespace braid {

std::unique_ptr<Backend> open_backend(const Context& context) {
  if (context.device.kind == DeviceKind::kCpu) return cpu::open_backend(context, cpu::chosen_kernel());
#ifdef BRAID_CUDA_VERSION
  return cuda::open_backend(context);
#else
  throw Unsupported("device: got a GPU, but Braid was built without CUDA; reinstall it with nvcc on PATH");
#endif
}

}  // namespace braid
