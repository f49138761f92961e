// What the Hopper kernels have in common: a persistent block of three warpgroups, of which the first feeds
// the two that do the math.
#pragma once

namespace braid::sm90 {

/// A TMA box is one row of the 128-byte swizzle wide, which is 64 channels of 16 bits.
inline constexpr int kBoxRowBytes = 128;
inline constexpr int kBoxChannels = 64;

/// The swizzle repeats after this many rows.
inline constexpr int kSwizzleRows = 8;

inline constexpr int kGroupWarps = 4;
inline constexpr int kMathWarps = 2 * kGroupWarps;
inline constexpr int kThreads = 32 * (kGroupWarps + kMathWarps);

inline constexpr int kWarpRows = 16;
inline constexpr int kGroupRows = kGroupWarps * kWarpRows;
inline constexpr int kTileRows = kMathWarps * kWarpRows;

/// A block is launched with 168 registers a thread, and its warpgroups trade them.
constexpr int math_registers(int feeder_registers) { return (3 * 168 - feeder_registers) / 2; }

}  // namespace braid::sm90
