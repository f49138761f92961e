// The scale of softmax weights before they are divided by their sum.
#pragma once

#include <bit>
#include <cstdint>

#include "common/backend.h"

namespace braid {

struct SoftmaxScale {
  float natural;             ///< Multiplies the scores; positive.
  float log2;                ///< The same, times log2(e).
  float reference_exponent;  ///< The reference weighs 2 to this power.
  float sum_limit;           ///< The reference moves if a lane's weights in one step sum to more.
};

/// If no weight exceeds 2 to this power, a row's weights sum to at most 1/2. Its weighted values then cannot
/// overflow fp32, however large they are.
inline int safe_weight_exponent(const Forward& problem) {
  const auto keys = static_cast<std::uint32_t>(total_rows(problem.keys));
  return -static_cast<int>(std::bit_width(keys)) - 1;
}

/// The same for any number of keys.
inline constexpr int kSafestWeightExponent = -32;

}  // namespace braid
