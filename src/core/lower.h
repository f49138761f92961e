// Checks the public descriptions and turns them into what back ends run.
#pragma once

#include <string_view>
#include <vector>

#include "braid/problem.h"
#include "common/backend.h"
#include "core/check.h"

namespace braid {

/// `norm_name` is what errors call the norm, and `extent` is that of the tensor to transform.
RowTransform lower_transform(const Transform& transform, const Extent& extent, std::string_view norm_name,
                             const Owner& owner);

struct LoweredProblem {
  Forward forward{};                           ///< Its keys still lack their transforms.
  std::vector<RowTransform> key_transforms{};  ///< One for each of `forward.keys`.
};

LoweredProblem lower_problem(const Problem& problem);

}  // namespace braid
