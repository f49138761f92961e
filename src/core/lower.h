// Checks the public descriptions and turns them into what back ends run.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "braid/problem.h"
#include "common/backend.h"
#include "core/check.h"

namespace braid {

/// `norm_name` is what errors call the norm, and `extent` is that of the tensor to transform.
RowTransform lower_transform(const Transform& transform, const Extent& extent, std::string_view norm_name,
                             const Owner& owner);

/// `extent` is that of the keys.
RowTransform lower_shift(const Rope& shift, const Extent& extent, const Owner& owner);

/// A key mask or query mask for a piece of this extent.
Input lower_row_mask(const std::optional<TensorView>& mask, const Extent& extent, const Argument& argument);

/// Adds the masks that span all pieces to `forward`, which has its pieces.
void lower_masks(const Problem& problem, Forward& forward);

struct LoweredProblem {
  Forward forward{};                           ///< Its keys still lack their transforms.
  std::vector<RowTransform> key_transforms{};  ///< One for each of `forward.keys`.
};

LoweredProblem lower_problem(const Problem& problem);

Modulation lower_modulate(const TensorView& x, const TensorView& shift, const TensorView& scale,
                          const std::optional<TensorView>& index, const std::optional<Norm>& norm,
                          const MutableView& out);
Modulation lower_gated_residual(const TensorView& residual, const TensorView& update, const TensorView& gate,
                                const std::optional<TensorView>& index, const MutableView& out);

}  // namespace braid
