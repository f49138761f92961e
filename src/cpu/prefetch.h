// Software prefetch, which standard C++ lacks.
#pragma once

#include <cstddef>

#ifdef BRAID_HIGHWAY
#include <hwy/cache_control.h>
#endif

namespace braid::cpu {

/// Does nothing in a build without Highway.
inline void prefetch([[maybe_unused]] const std::byte* address) {
#ifdef BRAID_HIGHWAY
  hwy::Prefetch(address);
#endif
}

}  // namespace braid::cpu
