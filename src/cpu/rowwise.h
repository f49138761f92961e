// The operations that treat each row alone.
#pragma once

#include "common/backend.h"

namespace braid::cpu {

/// Of all heads at the site's position, if the norm spans them. Otherwise nothing is read.
Moments moments_across_heads(const Input& tensor, const Extent& extent, const RowTransform& transform,
                             Site site);

/// Applies `transform` to one head of one row. `across_heads` comes from the function above.
void transform_row(const RowTransform& transform, Site site, Moments across_heads, int channels, float* row);

/// Applies the inverse of the rotation in `transform`.
void rotate_back(const RowTransform& transform, Site site, float* row);

void rewrite(const Rewrite& job, int threads);
void merge(const Merge& job, int threads);
void modulate(const Modulation& job, int threads);

}  // namespace braid::cpu
