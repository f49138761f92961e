// The per-query statistics from which the backward pass recomputes the softmax.
#pragma once

#include <cmath>
#include <limits>

#include "base/strided.h"

namespace braid {

/// P = exp(logit - lse - remainder), and dS = P * (dO . v - delta). The defaults mask a query: P = 0.
struct alignas(16) QueryTerms {
  float lse = std::numeric_limits<float>::infinity();
  float remainder = 0;  ///< The rounding error of `lse`, if it is known.
  float delta = 0;      ///< dO . O - dLSE

  /// Rounding the LSE to fp32 gives P a relative error of up to |lse| * 2^-23, which is about 1% at kLargest.
  [[nodiscard]] BRAID_HOST_DEVICE bool needs_remainder() const {
    constexpr float kLargest = 65536;
    return std::abs(lse) > kLargest && lse < std::numeric_limits<float>::infinity();
  }

  /// `refined` is an LSE and its remainder. It is null, or its LSE is -inf, for a query that was not refined.
  /// An LSE that needs a remainder and lacks it makes P NaN.
  [[nodiscard]] BRAID_HOST_DEVICE static QueryTerms of(float lse, const float* refined, float delta) {
    constexpr float kHidden = -std::numeric_limits<float>::infinity();
    if (lse == kHidden) return {};
    if (refined != nullptr && refined[0] != kHidden) return {refined[0], refined[1], delta};
    return {QueryTerms{lse}.needs_remainder() ? std::numeric_limits<float>::quiet_NaN() : lse, 0, delta};
  }
};

/// Makes a query mask that keeps the queries whose LSE, in some head, is larger than ordinary logits give.
struct LargeLseScan {
  static constexpr float kOrdinary = 32;

  Extent extent{};
  Input lse{};
  Output mask{};

  BRAID_HOST_DEVICE void run(Site query) const {
    bool is_large = false;
    for (Site site = query; site.head < extent.heads; ++site.head) {
      const float size = std::abs(*lse.at<float>(site));
      is_large |= size > kOrdinary && size < std::numeric_limits<float>::infinity();
    }
    *mask.at<bool>(query) = is_large;
  }
};

}  // namespace braid
