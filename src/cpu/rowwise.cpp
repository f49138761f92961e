#include "cpu/rowwise.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "cpu/element.h"

namespace braid::cpu {
namespace {

using Row = std::array<float, kMaxHeadDim>;

/// Sums in double, where the variance needs no second pass.
class MomentSums {
 public:
  void add(const float* row, int channels) {
    double sum = 0;
    double squares = 0;
#pragma omp simd reduction(+ : sum, squares)
    for (int channel = 0; channel < channels; ++channel) {
      const double value = row[channel];
      sum += value;
      squares += value * value;
    }
    sum_ += sum;
    squares_ += squares;
    count_ += channels;
  }

  [[nodiscard]] Moments finish(const RowTransform& transform) const {
    const double mean = transform.kind == NormKind::kLayer ? sum_ / count_ : 0;
    const double variance = std::max(squares_ / count_ - mean * mean, 0.0);
    return {static_cast<float>(mean), static_cast<float>(1 / std::sqrt(variance + transform.eps))};
  }

 private:
  double sum_ = 0;
  double squares_ = 0;
  double count_ = 0;
};

void normalize(const RowTransform& transform, Site site, Moments moments, int channels, float* row) {
  if (transform.scope == NormScope::kHead) {
    MomentSums sums;
    sums.add(row, channels);
    moments = sums.finish(transform);
  }
  for (int channel = 0; channel < channels; ++channel) {
    row[channel] = (row[channel] - moments.mean) * moments.inverse_deviation;
  }
  Row affine;
  if (transform.weight.present()) {
    load_row(transform.weight, site, channels, affine.data());
    for (int channel = 0; channel < channels; ++channel) row[channel] *= affine[channel];
  }
  if (transform.bias.present()) {
    load_row(transform.bias, site, channels, affine.data());
    for (int channel = 0; channel < channels; ++channel) row[channel] += affine[channel];
  }
}

/// `direction` is 1, or -1 for the inverse.
void rotate(const RowTransform& transform, Site site, float direction, float* row) {
  Row cos;
  Row sin;
  load_row(transform.cos, site, transform.pairs, cos.data());
  load_row(transform.sin, site, transform.pairs, sin.data());
  const bool interleaved = transform.layout == RopeLayout::kInterleaved;
  for (int pair = 0; pair < transform.pairs; ++pair) {
    const int first = interleaved ? 2 * pair : pair;
    const int second = first + (interleaved ? 1 : transform.pairs);
    const float x = row[first];
    const float y = row[second];
    row[first] = x * cos[pair] - y * (direction * sin[pair]);
    row[second] = x * (direction * sin[pair]) + y * cos[pair];
  }
}

/// Calls `visit(Site)` for head 0 of every position, in parallel.
template <typename Visit>
void for_each_position(const Extent& extent, int threads, Visit visit) {
#pragma omp parallel for num_threads(threads)
  for (std::int64_t position = 0; position < extent.positions(); ++position) {
    visit(Site{static_cast<int>(position / extent.rows), static_cast<int>(position % extent.rows), 0});
  }
}

void merge_site(const Merge& job, Site site) {
  constexpr float kEmpty = -std::numeric_limits<float>::infinity();
  const auto lse_of = [&](const MergePart& part) { return *part.lse.at<float>(site); };
  float max = std::numeric_limits<float>::lowest();
  for (const MergePart& part : job.parts) max = std::max(max, lse_of(part));
  double sum = 0;
  for (const MergePart& part : job.parts) sum += std::exp(lse_of(part) - max);

  const int channels = job.extent.channels;
  Row total;
  Row row;
  std::fill_n(total.begin(), channels, 0.0F);
  for (const MergePart& part : job.parts) {
    if (lse_of(part) == kEmpty) continue;
    const auto weight = static_cast<float>(std::exp(lse_of(part) - max) / sum);
    load_row(part.out, site, channels, row.data());
    for (int channel = 0; channel < channels; ++channel) total[channel] += weight * row[channel];
  }
  store_row(job.out, site, channels, total.data());
  *job.lse.at<float>(site) = static_cast<float>(max + std::log(sum));
}

/// A long row is taken in parts that fit a Row.
void modulate_position(const Modulation& job, Site site) {
  const auto for_each_part = [&](auto visit) {
    Row row;
    for (int first = 0; first < job.extent.channels; first += kMaxHeadDim) {
      const int channels = std::min(kMaxHeadDim, job.extent.channels - first);
      load_row(job.source.from_channel(first), site, channels, row.data());
      visit(first, channels, row.data());
    }
  };
  const int entry = job.entry_at(site);
  Moments moments;
  if (!job.norm.is_identity()) {
    MomentSums sums;
    for_each_part([&](int /*first*/, int channels, const float* row) { sums.add(row, channels); });
    moments = sums.finish(job.norm);
  }
  for_each_part([&](int first, int channels, float* row) {
    if (!job.norm.is_identity()) {
      const RowTransform part{.scope = NormScope::kAllHeads,
                              .weight = job.norm.weight.from_channel(first),
                              .bias = job.norm.bias.from_channel(first)};
      normalize(part, site, moments, channels, row);
    }
    Row factor;
    Row addend;
    load_row(job.factor.rows.from_channel(first), job.factor.site_for(site, entry), channels, factor.data());
    load_row(job.addend.rows.from_channel(first), job.addend.site_for(site, entry), channels, addend.data());
    for (int channel = 0; channel < channels; ++channel) {
      row[channel] = row[channel] * (job.factor_offset + factor[channel]) + addend[channel];
    }
    store_row(job.out.from_channel(first), site, channels, row);
  });
}

}  // namespace

Moments moments_across_heads(const Input& tensor, const Extent& extent, const RowTransform& transform,
                             Site site) {
  if (transform.scope != NormScope::kAllHeads) return {};
  MomentSums sums;
  Row row;
  for (site.head = 0; site.head < extent.heads; ++site.head) {
    load_row(tensor, site, extent.channels, row.data());
    sums.add(row.data(), extent.channels);
  }
  return sums.finish(transform);
}

void transform_row(const RowTransform& transform, Site site, Moments across_heads, int channels, float* row) {
  if (transform.scope != NormScope::kNone) normalize(transform, site, across_heads, channels, row);
  if (transform.pairs > 0) rotate(transform, site, 1, row);
}

void rotate_back(const RowTransform& transform, Site site, float* row) {
  if (transform.pairs > 0) rotate(transform, site, -1, row);
}

void rewrite(const Rewrite& job, int threads) {
  for_each_position(job.extent, threads, [&](Site site) {
    const Moments moments = moments_across_heads(job.source, job.extent, job.transform, site);
    Row row;
    for (; site.head < job.extent.heads; ++site.head) {
      load_row(job.source, site, job.extent.channels, row.data());
      transform_row(job.transform, site, moments, job.extent.channels, row.data());
      store_row(job.target, site, job.extent.channels, row.data());
    }
  });
}

void merge(const Merge& job, int threads) {
  for_each_position(job.extent, threads, [&](Site site) {
    for (; site.head < job.extent.heads; ++site.head) merge_site(job, site);
  });
}

void modulate(const Modulation& job, int threads) {
  for_each_position(job.extent, threads, [&](Site site) { modulate_position(job, site); });
}

}  // namespace braid::cpu
