// The operations that treat each row alone.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "cpu/element.h"
#include "ir/activation.h"
#include "ir/backward.h"
#include "ir/pack.h"

namespace braid::cpu {

/// A head, or a part of a longer row.
using Row = std::array<float, kMaxHeadDim>;

/// Calls `visit(Site)` for head 0 of every position, in parallel.
template <typename Visit>
void for_each_position(const Extent& extent, int threads, Visit visit) {
#pragma omp parallel for num_threads(threads)
  for (std::int64_t position = 0; position < extent.positions(); ++position) visit(extent.site_at(position));
}

/// row *= offset + table, and row += table. A table that is absent changes nothing.
void multiply(Row& row, const Input& table, Site site, int channels, float offset = 0);
void add_to(Row& row, const Input& table, Site site, int channels);

/// The joint moments of `heads` heads, from the site's on. They may have any number of channels.
Moments measure_heads(const Input& tensor, Site site, int heads, int channels, const RowTransform& norm);

/// The joint moments of all heads at the site's position, if the norm spans them. Otherwise nothing is read.
Moments moments_across_heads(const Input& tensor, const Extent& extent, const RowTransform& transform,
                             Site site);

/// Applies `transform` to one head of one row. `across_heads` comes from the function above.
void transform_row(const RowTransform& transform, Site site, Moments across_heads, int channels, Row& row);

/// Applies the inverse of the rotation in `transform`.
void rotate_back(const RowTransform& transform, Site site, float* row);

/// Calls `store(site, row)` with each transformed head of the job's source, in parallel.
template <typename Store>
void for_each_transformed(const Rewrite& job, int threads, Store store) {
  for_each_position(job.extent, threads, [&](Site site) {
    const Moments moments = moments_across_heads(job.source, job.extent, job.transform, site);
    Row row;
    for (; site.head < job.extent.heads; ++site.head) {
      load_row(job.source, site, job.extent.channels, row.data());
      transform_row(job.transform, site, moments, job.extent.channels, row);
      store(site, row);
    }
  });
}

void rewrite(const Rewrite& job, int threads);
void pack(const PackJob& job, int threads);
void unpack(const PackJob& job, int threads);
void merge(const Merge& job, int threads);
void modulate(std::span<const Modulation> chain, int threads);
void activate(const Activate& job, int threads);

// No sum of these depends on the number of threads.
void rewrite_backward(const RewriteBackward& job, int threads);
void merge_backward(const MergeBackward& job, int threads);
void modulate_backward(const ModulationBackward& job, int threads);

}  // namespace braid::cpu
