// The operations that treat each row alone.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "ir/activation.h"
#include "ir/operands.h"

namespace braid::cpu {

/// A head, or a part of a longer row.
using Row = std::array<float, kMaxHeadDim>;

/// Calls `visit(Site)` for head 0 of every position, in parallel.
template <typename Visit>
void for_each_position(const Extent& extent, int threads, Visit visit) {
#pragma omp parallel for num_threads(threads)
  for (std::int64_t position = 0; position < extent.positions(); ++position) visit(extent.site_at(position));
}

/// The weight of each partial at one site of a merge: exp(lse_i) / sum_j exp(lse_j).
class MergeWeights {
 public:
  MergeWeights(std::span<const MergePart> parts, Site site);

  [[nodiscard]] bool ignores(const MergePart& part) const;
  [[nodiscard]] double of(const MergePart& part) const;
  [[nodiscard]] float lse() const;

 private:
  [[nodiscard]] float lse_of(const MergePart& part) const { return *part.lse.at<float>(site_); }

  Site site_;
  float max_;
  double sum_ = 0;
};

/// row *= offset + table, and row += table. A table that is absent changes nothing.
void multiply(Row& row, const Input& table, Site site, int channels, float offset = 0);
void add_to(Row& row, const Input& table, Site site, int channels);

/// The joint moments of `heads` heads, from the site's on. They may have any number of channels.
Moments measure_heads(const Input& tensor, Site site, int heads, int channels, const RowTransform& norm);

/// The joint moments of all heads at the site's position, if the norm spans them. Otherwise nothing is read.
Moments moments_across_heads(const Input& tensor, const Extent& extent, const RowTransform& transform,
                             Site site);

/// Applies `transform` to one head of one row. `across_heads` comes from the function above.
void transform_row(const RowTransform& transform, Site site, Moments across_heads, int channels, float* row);

/// Applies the inverse of the rotation in `transform`.
void rotate_back(const RowTransform& transform, Site site, float* row);

void rewrite(const Rewrite& job, int threads);
void merge(const Merge& job, int threads);
void modulate(std::span<const Modulation> chain, int threads);
void activate(const Activate& job, int threads);

}  // namespace braid::cpu
