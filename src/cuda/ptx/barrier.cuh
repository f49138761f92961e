// Barriers and fences.
#pragma once

#include <cstdint>

namespace braid::ptx {

/// Whether the code is being compiled for compute capability 9.0 or later.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
inline constexpr bool kHasHopperInstructions = false;
#else
inline constexpr bool kHasHopperInstructions = true;
#endif

__device__ __forceinline__ std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// An mbarrier in shared memory. A phase completes once all arrivals and expected bytes have come.
class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  /// The same without the arrival.
  __device__ void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  /// Waits for the phase of this parity to end. On a new barrier, parity 1 does not wait.
  __device__ void wait(std::uint32_t parity) {
    asm volatile(
        "{\n"
        ".reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry;\n"
        "}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  [[nodiscard]] __device__ std::uint32_t address() { return shared_address(&state_); }

 private:
  std::uint64_t state_;
};

/// Waits at a named barrier for kThreads threads of the CTA. Number 0 belongs to __syncthreads.
template <int kThreads>
__device__ __forceinline__ void sync_threads(int number) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(kThreads) : "memory");
}

/// Arrives at a named barrier without waiting.
template <int kThreads>
__device__ __forceinline__ void arrive_with_threads(int number) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(kThreads) : "memory");
}

/// Waits until the kernel before this one in its stream has ended, and its writes can be seen.
__device__ __forceinline__ void wait_for_previous_grid() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

/// Programmatic dependent launch: lets the next kernel start early, wherever there is room for it.
__device__ __forceinline__ void allow_next_grid() { asm volatile("griddepcontrol.launch_dependents;"); }

/// Orders this thread's ordinary accesses to shared memory with those of TMA and wgmma.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// The same for global memory.
__device__ __forceinline__ void fence_async_proxy_in_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// Acquire and release at GPU scope, for synchronisation between thread blocks.
__device__ __forceinline__ int load_acquire(const int* source) {
  int value = 0;
  asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(source) : "memory");
  return value;
}

__device__ __forceinline__ std::uint64_t load_acquire(const std::uint64_t* source) {
  std::uint64_t value = 0;
  asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(value) : "l"(source) : "memory");
  return value;
}

__device__ __forceinline__ void store_release(void* target, int value) {
  asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(target), "r"(value) : "memory");
}

__device__ __forceinline__ void store_release(void* target, std::uint64_t value) {
  asm volatile("st.release.gpu.global.b64 [%0], %1;" ::"l"(target), "l"(value) : "memory");
}

// Acquire and release between the warps of a thread block.
__device__ __forceinline__ int load_acquire_shared(const int* source) {
  int value = 0;
  asm volatile("ld.acquire.cta.shared.b32 %0, [%1];" : "=r"(value) : "r"(shared_address(source)) : "memory");
  return value;
}

__device__ __forceinline__ void store_release_shared(void* target, int value) {
  asm volatile("st.release.cta.shared.b32 [%0], %1;" ::"r"(shared_address(target)), "r"(value) : "memory");
}

}  // namespace braid::ptx
