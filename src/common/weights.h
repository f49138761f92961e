// The scale of softmax weights before they are divided by their sum.
#pragma once

#include <bit>
#include <cstdint>

#include "common/backend.h"

namespace braid {

/// On the GPU, weights may grow to 2^kHeadroom times that of a row's reference before the reference moves.
/// Starting from 1, that is as far as fp16 goes.
inline constexpr int kHeadroom = 15;

/// If no weight exceeds 2 to this power, a row's weights sum to at most 1/2. Its weighted values then cannot
/// overflow fp32, however large they are.
inline int safe_weight_exponent(const Forward& problem) {
  std::uint32_t keys = 0;
  for (const KeyOperand& piece : problem.keys) keys += piece.extent.rows;
  return -static_cast<int>(std::bit_width(keys)) - 1;
}

}  // namespace braid
