// A key block: 128 quantised keys and their values. Its layout in global memory is the one that the tensor
// cores read in shared memory, so one contiguous copy loads a step.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/quant/params.h"
#include "cuda/tile/swizzled_tile.cuh"
#include "plan/split_kv.h"

namespace braid::quant {

inline constexpr float kLargestInteger = 127;
inline constexpr float kLargestE4m3 = 448;

/// The lower bound on the absolute maximum that a scale is made from, so that the scale can be inverted.
inline constexpr float kLeastPeak = 0x1p-100F;

/// Of every 16 keys, a lane holds S for keys 2i, 2i + 1, 2i + 8 and 2i + 9, but must supply P for four
/// adjacent columns. V is permuted so that those keys have adjacent slots, and P needs no shuffle.
inline constexpr int kRunKeys = 16;

__device__ constexpr int slot_of(int key) {
  return key / kRunKeys * kRunKeys + key % 8 / 2 * 4 + key % kRunKeys / 8 * 2 + key % 2;
}

/// Keys are refined in groups of one MMA's columns, and at most this many groups in a block.
inline constexpr int kGroupKeys = 8;
inline constexpr int kMostRefinedGroups = 4;

/// Four numbers to 15 bits: x = code + residual / 256, both int8.
struct Codes {
  static constexpr int kResidualBits = 8;

  std::uint32_t codes;
  std::uint32_t residuals;

  /// Of `four * factor`, which must lie within +-127. Adding 1.5 * 2^23 leaves the nearest integer to 256 x
  /// in the low bits. With 128 more, its upper byte is x to nearest.
  __device__ __forceinline__ static Codes of(float4 four, float factor) {
    const auto bits = [&](float x) {
      return __float_as_uint(fmaf(x, factor * (1 << kResidualBits), 0x1.8p23F + 128));
    };
    const std::uint32_t first = __byte_perm(bits(four.x), bits(four.y), 0x5140);
    const std::uint32_t second = __byte_perm(bits(four.z), bits(four.w), 0x5140);
    return {__byte_perm(first, second, 0x7632), __byte_perm(first, second, 0x5410) ^ 0x80808080};
  }
};

/// A scale for each row of V, by slot. The weight of a row takes it on, and the denominator takes it out
/// again.
struct RowScales {
  float logs[kBlockKeys];
  float inverses[kBlockKeys];
};

struct StoredBlock;

struct Block {
  /// In the ValueFormat, with a row for each channel and a column for each slot.
  cuda::SwizzledTile<std::uint8_t, kChannels, kBlockKeys> values;
  cuda::SwizzledTile<std::int8_t, kBlockKeys, kChannels> keys;
  float key_scales[kBlockKeys];  ///< By slot.
  float common_key_scale;        ///< The scale that all keys share, or else 0.
  float common_value_scale;      ///< The same for the values.
  std::uint32_t
      refined_groups;         ///< A bit for each group that has residuals, as one of its keys is very large.
  const StoredBlock* stored;  ///< This block in global memory.
};

/// The size of a Block without most of its trailing padding.
inline constexpr int kFetchedBytes = round_up(offsetof(Block, stored) + sizeof(void*), sizeof(uint4));

/// After a Block comes what only some blocks have, and few steps need.
struct StoredBlock {
  Block block;
  RowScales row_scales;  ///< Unless the values are E4M3 and share a scale.
  std::int8_t key_residuals[kMostRefinedGroups][kGroupKeys][kChannels];
};

static_assert(sizeof(StoredBlock) == kBlockBytes);

/// Calls `visit(value, row, index, of_key)` for a step's scores, with each key's entry of `by_slot`.
template <typename Visit>
__device__ __forceinline__ void for_each_score(cuda::Accumulator<kBlockKeys>& scores,
                                               const float (&by_slot)[kBlockKeys], Visit visit) {
  const auto* const fours =
      reinterpret_cast<const float4*>(by_slot) + ptx::fresh_lane_index() % cuda::kQuadLanes;
#pragma unroll
  for (int run = 0; run < kBlockKeys / kRunKeys; ++run) {
    const auto [x, y, z, w] = fours[run * cuda::kQuadLanes];
    const float own[] = {x, y, z, w};
#pragma unroll
    for (int index = 4 * run; index < 4 * run + 4; ++index) {
#pragma unroll
      for (int row = 0; row < cuda::kLaneRows; ++row)
        visit(scores.at(row, index), row, index, own[index % 4]);
    }
  }
}

}  // namespace braid::quant
