// All that the backward pass needs of a query's softmax.
#pragma once

#include <limits>

namespace braid {

/// A key's weight is exp(logit - lse - remainder), and the gradient of its logit is weight * (v . gradient of
/// out - delta). The default is that of a query that sees nothing.
struct alignas(16) QueryTerms {
  float lse = std::numeric_limits<float>::infinity();
  float remainder = 0;  ///< What was lost in rounding `lse`, if that is known.
  float delta = 0;      ///< out . gradient of out, less the gradient of the LSE.
};

}  // namespace braid
