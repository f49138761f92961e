// A run is 8 adjacent channels that a thread loads or stores together.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>

#include "cuda/tile/element.cuh"

namespace braid::cuda {

inline constexpr int kRunChannels = 8;

/// Whether a run moves as whole 16-byte words, or element by element.
enum class RunAccess : std::uint8_t { kWide, kSingle };

template <typename Element>
struct alignas(16) Run {
  ElementPair<Element> pairs[kRunChannels / 2];

  [[nodiscard]] __device__ float at(int channel) const {
    const float2 pair = pairs[channel / 2].widened();
    return channel % 2 == 0 ? pair.x : pair.y;
  }

  __device__ __forceinline__ static Run rounded(const float (&values)[kRunChannels]) {
    Run run;
#pragma unroll
    for (int pair = 0; pair < kRunChannels / 2; ++pair)
      run.pairs[pair] = ElementPair<Element>::rounded({values[2 * pair], values[2 * pair + 1]});
    return run;
  }
};

/// Whether all these tensors allow 16-byte accesses. Absent ones are ignored.
inline bool moves_wide(int channels, std::initializer_list<Input> tensors) {
  return channels % kRunChannels == 0 && std::ranges::all_of(tensors, [](const Input& tensor) {
           return !tensor.present() || is_aligned(tensor, 16);
         });
}

}  // namespace braid::cuda
