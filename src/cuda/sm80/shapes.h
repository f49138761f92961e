// Chooses among the shapes that a kernel is compiled for.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <iterator>

#include "cuda/tiling.h"

namespace braid::sm80 {

/// Calls `visit.operator()<Element, shape>()` for the first of kShapes that is wide enough, or else the last,
/// which takes a head in slices.
template <typename Element, const auto& kShapes, std::size_t kIndex = 0, typename Visit>
void visit_shape_of(int channels, Visit visit) {
  if constexpr (kIndex + 1 < std::size(kShapes)) {
    if (channels > kShapes[kIndex].channels)
      return visit_shape_of<Element, kShapes, kIndex + 1>(channels, visit);
  }
  visit.template operator()<Element, kShapes[kIndex]>();
}

template <const auto& kHalfShapes, const auto& kFloatShapes, typename Visit>
void visit_shape(DType dtype, int channels, Visit visit) {
  if (dtype == DType::kFloat32) return visit_shape_of<float, kFloatShapes>(channels, visit);
  if (dtype == DType::kFloat16) return visit_shape_of<__half, kHalfShapes>(channels, visit);
  visit_shape_of<__nv_bfloat16, kHalfShapes>(channels, visit);
}

}  // namespace braid::sm80
