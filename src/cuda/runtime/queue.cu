#include "cuda/runtime/queue.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <span>
#include <utility>

#include "base/host_device.h"
#include "base/message.h"
#include "braid/error.h"
#include "cuda/runtime/forced_kernels.h"
#include "cuda/runtime/launch.cuh"
#include "cuda/tile/element.cuh"

namespace braid::cuda {
namespace {

template <int kWords>
struct Payload {
  uint4* target;
  int count;
  uint4 words[kWords];
};

// Kernel arguments of up to 4 KB launch at full speed, and the limit is 32 KB.
using SmallPayload = Payload<248>;
using LargePayload = Payload<2040>;

template <typename Payload>
__global__ void deliver(const __grid_constant__ Payload payload) {
  follow_previous_kernel();
  const unsigned word = blockIdx.x * blockDim.x + threadIdx.x;
  if (word < payload.count) payload.target[word] = payload.words[word];
}

/// Sends as many of the bytes as fit, and returns the rest.
template <typename Payload>
std::span<const std::byte> send(std::span<const std::byte> bytes, std::byte* target, const Queue& queue) {
  Payload payload{};
  const std::size_t size = std::min(bytes.size(), sizeof(payload.words));
  payload.target = reinterpret_cast<uint4*>(target);
  payload.count = static_cast<int>(ceil_div(size, sizeof(uint4)));
  std::memcpy(payload.words, bytes.data(), size);
  launch_early(deliver<Payload>, {dim3(ceil_div(payload.count, kWarpSize)), kWarpSize}, queue, payload);
  return bytes.subspan(size);
}

/// `device` must be current.
Gpu examine_gpu(int device) {
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, device), "describe the device");
    return value;
  };
  Gpu gpu{.capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                        attribute(cudaDevAttrComputeCapabilityMinor),
          .sms = attribute(cudaDevAttrMultiProcessorCount),
          .l2_bytes = attribute(cudaDevAttrL2CacheSize),
          .shared_kb = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor) / 1024};
  cudaFuncAttributes kernel{};
  const cudaError_t status = cudaFuncGetAttributes(&kernel, deliver<SmallPayload>);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
      status == cudaErrorUnsupportedPtxVersion) {
    cudaGetLastError();
  } else {
    check(status, "load Braid's kernels");
    gpu.code = kernel.ptxVersion;
  }
  return gpu;
}

/// Unlike a context's address, its ID changes after cudaDeviceReset.
unsigned long long current_context_id() {
  static const auto kGetId = reinterpret_cast<decltype(&cuCtxGetId)>(find_driver_function("cuCtxGetId"));
  unsigned long long context = 0;
  check(kGetId(nullptr, &context), "identify the current context");
  return context;
}

DeviceErrorSlot* register_device_error_slot() {
  // Registering queues nothing, but a graph that is being captured forbids it unless the mode is relaxed.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode), "relax the capture mode");
  const cudaError_t status = cudaHostRegister(&device_error_slot, sizeof(device_error_slot),
                                              cudaHostRegisterPortable | cudaHostRegisterMapped);
  void* address = nullptr;
  const cudaError_t lookup = cudaHostGetDevicePointer(&address, &device_error_slot, 0);
  check(cudaThreadExchangeStreamCaptureMode(&mode), "restore the capture mode");
  if (status != cudaErrorHostMemoryAlreadyRegistered) check(status, "pin host memory");
  check(lookup, "map host memory");
  return static_cast<DeviceErrorSlot*>(address);
}

Gpu find_gpu(int device) {
  static std::mutex mutex;
  static std::map<int, Gpu> known;
  const std::scoped_lock lock(mutex);
  const auto found = known.find(device);
  return found != known.end() ? found->second : known.emplace(device, examine_gpu(device)).first->second;
}

}  // namespace

void check(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, which the next launch would report again.
  throw DeviceError(message("CUDA failed to ", action, ": ", cudaGetErrorString(status)));
}

void check(CUresult status, std::string_view action) {
  if (status == CUDA_SUCCESS) return;
  throw DeviceError(message("the CUDA driver failed to ", action, ": error ", static_cast<int>(status)));
}

void* find_driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), "load its driver");
#else
  check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault), "load its driver");
#endif
  if (function == nullptr) throw DeviceError(message("the CUDA driver lacks ", name, "; it is too old"));
  return function;
}

void reserve_shared_memory(const void* kernel, std::size_t bytes) {
  const unsigned long long context = current_context_id();
  thread_local std::set<std::pair<unsigned long long, const void*>> reserved;
  if (reserved.contains({context, kernel})) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(bytes)),
        "reserve shared memory");
  if (forced_kernels() == ForcedKernels::kGeforce) {
    constexpr int kPercentOfHopper = 100 * kGeforceSharedKb / 228;
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, kPercentOfHopper),
          "limit shared memory");
  }
  reserved.emplace(context, kernel);
}

DeviceErrorSlot* map_device_error_slot() {
  static std::mutex mutex;
  static std::map<unsigned long long, DeviceErrorSlot*> addresses;
  const std::scoped_lock lock(mutex);
  DeviceErrorSlot*& address = addresses[current_context_id()];
  if (address == nullptr) address = register_device_error_slot();
  return address;
}

DeviceGuard::DeviceGuard(int device) {
  static const auto kGetCurrent =
      reinterpret_cast<decltype(&cuCtxGetCurrent)>(find_driver_function("cuCtxGetCurrent"));
  static const auto kSetCurrent =
      reinterpret_cast<decltype(&cuCtxSetCurrent)>(find_driver_function("cuCtxSetCurrent"));
  check(kGetCurrent(&previous_), "find the current context");
  int current = -1;
  if (previous_ != nullptr) check(cudaGetDevice(&current), "find the current device");
  if (current == device) return;
  check(cudaSetDevice(device), "select the device");
  restore_ = kSetCurrent;
}

DeviceGuard::~DeviceGuard() {
  if (restore_ != nullptr) restore_(previous_);
}

Queue::Queue(const Context& context)
    : context_(context), guard_(context.device.index), gpu_(find_gpu(context.device.index)) {}

Queue::~Queue() {
  for (void* memory : owned_) cudaFreeAsync(memory, stream());
}

void* Queue::obtain(std::size_t bytes) {
  if (context_.allocate) return context_.allocate(bytes);
  void* memory = nullptr;
  check(cudaMallocAsync(&memory, bytes, stream()), "allocate scratch memory");
  return owned_.emplace_back(memory);
}

void Queue::clear(void* memory, std::size_t bytes) const {
  check(cudaMemsetAsync(memory, 0, bytes, stream()), "clear scratch memory");
}

const void* Queue::upload(const void* source, std::size_t bytes) {
  auto* const target = static_cast<std::byte*>(allocate(round_up(bytes, sizeof(uint4))));
  for (std::span rest(static_cast<const std::byte*>(source), bytes); !rest.empty();) {
    std::byte* const next = target + (bytes - rest.size());
    const bool small = rest.size() <= sizeof(SmallPayload::words);
    rest = small ? send<SmallPayload>(rest, next, *this) : send<LargePayload>(rest, next, *this);
  }
  return target;
}

}  // namespace braid::cuda
