// Forward-mode differentiation of attention. A tangent has the shape and dtype of what it belongs to, and any
// strides. The tangent of an input is 0 if it is left out.
#pragma once

#include <optional>
#include <vector>

#include "braid/context.h"
#include "braid/problem.h"
#include "braid/tensor.h"

namespace braid {

struct QueryTangents {
  std::optional<TensorView> q{};  ///< Of q after its transform.
  MutableView out{};
  std::optional<MutableView> lse{};
};

struct KeyTangents {
  std::optional<TensorView> k{};  ///< Of k after its transform and shift.
  std::optional<TensorView> v{};
};

struct AttentionTangents {
  std::vector<QueryTangents> queries{};    ///< One for each query piece.
  std::vector<KeyTangents> keys{};         ///< One for each key piece.
  std::optional<TensorView> dense_mask{};  ///< Only for an additive mask.
};

/// The Jacobian-vector product: writes all that `attention` does, and the tangents of `out` and `lse`, in one
/// pass. A row with no key gets tangents of 0. The problem must be exact, and not sparse.
void attention_jvp(const Problem& problem, const AttentionTangents& tangents, const Context& context = {});

}  // namespace braid
