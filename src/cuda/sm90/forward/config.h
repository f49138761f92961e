// The shape of the Hopper forward kernel.
#pragma once

#include <cstdint>

#include "cuda/sm90/block.h"

namespace braid::sm90::forward {

inline constexpr int kStepKeys = 128;

/// The keys of a step whose weights are made while the rest of the previous step's are still being read.
inline constexpr int kEarlyKeys = 48;

/// The first of the feeding warps loads keys and values; the rest prepare queries.
inline constexpr int kQueryWarps = kGroupWarps - 1;
inline constexpr int kThreads = 32 * (kGroupWarps + kMathWarps);

// A block is launched with 168 registers a thread, and its warpgroups trade them.
inline constexpr int kFeederRegisters = 56;
inline constexpr int kMathRegisters = (3 * 168 - kFeederRegisters) / 2;

// Values are used one step later than their keys. With one stage more for them, the loader can fetch both in
// the same step and never holds back keys for want of room for values.
inline constexpr int kKeyStages = 2;
inline constexpr int kValueStages = 3;

/// What a row keeps between two rounds: its output, and four floats for its softmax.
constexpr int carried_row_bytes(int channels) { return 4 * (channels + 4); }

/// What the math warps can do beyond the usual. That code is large, and lying in the middle of the loop it
/// would cost every other call microseconds of instruction fetches.
enum class Extra : std::uint8_t { kNone, kDenseMask, kCarry };

template <typename ElementType, int kChannelCount, Extra kExtraKind>
struct Config {
  using Element = ElementType;
  static constexpr int kChannels = kChannelCount;
  static constexpr Extra kExtra = kExtraKind;
};

}  // namespace braid::sm90::forward
