// Pseudo-random numbers that depend on their index alone, and so are the same on any number of threads.
#pragma once

#include <cstdint>

#include "base/host_device.h"

namespace braid {

/// Output number `index` of SplitMix64.
BRAID_HOST_DEVICE std::uint64_t split_mix(std::uint64_t seed, std::uint64_t index) {
  std::uint64_t bits = seed + (index + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

/// Draw number `index` of a stratified sample of `count` positions in [0, size). Each is jittered within its
/// stratum, since an even stride could alias with a video's width. If count == size, it is `index` itself.
BRAID_HOST_DEVICE int stratified(int index, int count, int size, std::uint64_t seed = 0) {
  const auto wide = static_cast<std::uint64_t>(size);
  return static_cast<int>((index * wide + ((split_mix(seed, index) >> 32) * wide >> 32)) / count);
}

/// The same for a sample of at most kCount positions, which takes them all if there are no more.
template <int kCount>
BRAID_HOST_DEVICE int sampled(int index, int size) {
  return size <= kCount ? index : stratified(index, kCount, size);
}

}  // namespace braid
