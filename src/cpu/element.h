// Moves rows between tensors of any dtype and stride and fp32 buffers.
#pragma once

#include <bit>
#include <cstdint>

#include "base/strided.h"

namespace braid::cpu {

inline constexpr int kLineBytes = 64;

/// How many rows ahead of their use rows are prefetched.
inline constexpr int kPrefetchRows = 3;

inline constexpr std::uint32_t kFloatInfinity = 0x7F800000;
inline constexpr std::uint32_t kHalfInfinity = 0x7C00;
inline constexpr int kHalfShift = 13;  ///< The mantissa bits that fp16 lacks.
inline constexpr std::uint32_t kHalfRebias = (127 - 15) << 23;

// These are inline, so that each instruction set vectorises them for itself.

inline float widen_half(std::uint16_t bits) {
  const std::uint32_t sign = (bits & 0x8000U) << 16;
  const std::uint32_t magnitude = bits & 0x7FFFU;
  const std::uint32_t normal = (magnitude << kHalfShift) + kHalfRebias;
  const std::uint32_t special = magnitude >= kHalfInfinity ? kFloatInfinity : 0;
  const auto subnormal =
      std::bit_cast<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
  // A select by mask, because the compiler will not vectorise a branch around floating-point arithmetic.
  const std::uint32_t is_subnormal = magnitude < 0x400 ? ~0U : 0;
  return std::bit_cast<float>(sign | (subnormal & is_subnormal) | (normal & ~is_subnormal) | special);
}

inline float widen_bfloat(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

/// These round to nearest, ties to even.
std::uint16_t round_to_half(float value);
std::uint16_t round_to_bfloat(float value);

/// A head's rows are too far apart for the hardware prefetcher.
void prefetch_row(const Input& tensor, Site site, int channels);

void load_row(const Input& tensor, Site site, int channels, float* row);
void store_row(const Output& tensor, Site site, int channels, const float* row);

}  // namespace braid::cpu
