// The shape of the Hopper forward kernel.
#pragma once

#include <cstdint>

namespace braid::sm90 {

/// A TMA box is 64 channels wide: one row of the 128-byte swizzle.
inline constexpr int kBoxChannels = 64;

/// The swizzle repeats after this many rows.
inline constexpr int kSwizzleRows = 8;

/// Queries in a tile, and keys in a step.
inline constexpr int kTileRows = 128;
inline constexpr int kStepKeys = 128;

/// The keys of a step whose weights are made while the rest of the previous step's are still being read.
inline constexpr int kEarlyKeys = 48;

// The first warpgroup feeds the two that do the math. Its first warp loads keys and values; the rest prepare
// queries.
inline constexpr int kGroupWarps = 4;
inline constexpr int kQueryWarps = kGroupWarps - 1;
inline constexpr int kMathWarps = 2 * kGroupWarps;
inline constexpr int kWarpRows = kTileRows / kMathWarps;
inline constexpr int kThreads = 32 * (kGroupWarps + kMathWarps);

// A block is launched with 168 registers a thread, and its warpgroups trade them.
inline constexpr int kFeederRegisters = 56;
inline constexpr int kMathRegisters = (3 * 168 - kFeederRegisters) / 2;

// Values are used one step later than their keys. With one stage more for them, the loader can fetch both in
// the same step and never holds back keys for want of room for values.
inline constexpr int kKeyStages = 2;
inline constexpr int kValueStages = 3;

/// Whether the math warps can read a dense mask. That code is large, and lying in the middle of the loop it
/// would cost every other call microseconds of instruction fetches.
enum class DenseMask : std::uint8_t { kAbsent, kRead };

/// Narrower heads run in the next size up: TMA fills the spare channels with zeros.
template <typename ElementType, int kChannelCount, DenseMask kDenseMaskKind>
struct Config {
  using Element = ElementType;
  static constexpr int kChannels = kChannelCount;
  static constexpr DenseMask kDenseMask = kDenseMaskKind;
};

}  // namespace braid::sm90
