// Which scores of a step count. Every kind of mask comes down to these bits before the math sees it.
#pragma once

#include <cstdint>

#include "cuda/accumulator.cuh"

namespace braid::cuda {

/// One query's view of a step of 128 keys: bit k is set if it sees key k.
struct alignas(16) KeyBits {
  static constexpr int kWords = 4;

  std::uint32_t words[kWords];

  /// Keys [0, count).
  __device__ static KeyBits first(int count) {
    KeyBits bits;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      bits.words[word] = __funnelshift_lc(~0U, 0, max(count - 32 * word, 0));
    }
    return bits;
  }
};

/// Sets hidden scores to -inf, by selection, so that NaN in them does no harm. `rows` are the warp's.
__device__ __forceinline__ void hide_scores(Accumulator<128>& scores, const KeyBits* rows) {
  using Scores = Accumulator<128>;
#pragma unroll
  for (int row = 0; row < kLaneRows; ++row) {
    KeyBits bits = rows[warp_row(row)];
#pragma unroll
    for (std::uint32_t& word : bits.words) word >>= Scores::first_column();
#pragma unroll
    for (int index = 0; index < Scores::kPerRow; ++index) {
      const int column = Scores::column_offset(index);
      if ((bits.words[column / 32] & (1U << column % 32)) == 0) scores.at(row, index) = -kInfinity;
    }
  }
}

}  // namespace braid::cuda
