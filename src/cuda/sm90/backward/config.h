// The shape of the Hopper backward kernel. Its tiles are made of keys.
#pragma once

#include "cuda/sm90/block.h"

namespace braid::sm90::backward {

/// A math thread keeps 128 registers of gradients, and two products of this many queries take 64 more.
inline constexpr int kStepQueries = 64;
inline constexpr int kStepStages = 2;

inline constexpr int kFeederRegisters = 40;
inline constexpr int kMathRegisters = math_registers(kFeederRegisters);

template <typename ElementType, int kChannelCount>
struct Config {
  using Element = ElementType;
  static constexpr int kChannels = kChannelCount;
};

}  // namespace braid::sm90::backward
