// How soon L2 gives up what a load brought.
#pragma once

#include <cstdint>

namespace braid::ptx {

/// The values are what `createpolicy` makes, so that the host can choose.
enum class Eviction : std::uint64_t { kNormal = 0x1000'0000'0000'0000, kFirst = 0x12F0'0000'0000'0000 };

}  // namespace braid::ptx
