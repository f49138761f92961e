// What the Hopper kernels have in common: in a persistent block, one warpgroup feeds two that do the math on
// a tile.
#pragma once

namespace braid::sm90 {

/// A TMA box is one row of the 128-byte swizzle wide, which is 64 channels of 16 bits.
inline constexpr int kBoxRowBytes = 128;
inline constexpr int kBoxChannels = 64;

/// The swizzle repeats after this many rows.
inline constexpr int kSwizzleRows = 8;

inline constexpr int kGroupWarps = 4;
inline constexpr int kMathWarps = 2 * kGroupWarps;

inline constexpr int kWarpRows = 16;
inline constexpr int kGroupRows = kGroupWarps * kWarpRows;
inline constexpr int kTileRows = kMathWarps * kWarpRows;

}  // namespace braid::sm90
