// One score's softcap and mask, for the kernels that take only their matrix products from a PanelKernel.
#pragma once

#include <cmath>

#include "cpu/panel.h"
#include "cpu/tile.h"

namespace braid::cpu {

struct Logit {
  float value = -kInfinity;  ///< -inf if it is masked.
  float slope = 0;           ///< Its derivative by the score.

  [[nodiscard]] bool is_masked() const { return value == -kInfinity; }
};

/// The logits of one panel in one step.
struct PanelLogits {
  PanelMask mask;
  int width;
  float softcap;

  /// `row` counts from the start of the step. An infinite score gives NaN, since -inf would look masked.
  [[nodiscard]] Logit of(float score, int row, int lane) const {
    const float bias = mask.bias != nullptr ? mask.bias[row * width + lane] : 0;
    const bool is_visible =
        mask.visible == nullptr || (mask.visible[row / 32 * width + lane] >> row % 32 & 1) != 0;
    if (!is_visible || bias == -kInfinity) return {};
    score += score * 0;
    if (softcap == 0) return {score + bias, 1};
    const float share = std::tanh(score / softcap);
    return {share * softcap + bias, 1 - share * share};
  }
};

/// exp(x) for x <= 0. Results near the subnormals are flushed to 0, since they would slow down the products.
inline float flushed_exp(float x) {
  constexpr float kFloor = -80;
  return x < kFloor ? 0 : std::exp(x);
}

}  // namespace braid::cpu
