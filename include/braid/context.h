// Where a call runs, and where its scratch memory comes from.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace braid {

enum class DeviceKind : std::uint8_t { kCpu, kCuda };

struct Device {
  DeviceKind kind = DeviceKind::kCpu;
  int index = 0;
};

struct Context {
  Device device{};

  /// The cudaStream_t that GPU work is queued on. No call waits for it.
  void* stream = nullptr;

  /// CPU threads; 0 leaves the choice to OpenMP.
  int threads = 0;

  /// Returns scratch memory on `device`, aligned to 64 bytes, that stays valid until the call's work is
  /// done. Braid never frees it. When this is empty, Braid allocates and frees its own.
  std::function<void*(std::size_t bytes)> allocate{};
};

}  // namespace braid
