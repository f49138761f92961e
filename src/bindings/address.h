// Python gives addresses as integers.
#pragma once

#include <cstdint>

namespace braid {

inline void* to_pointer(std::uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace braid
