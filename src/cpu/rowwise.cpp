#include "cpu/rowwise.h"

#include <algorithm>
#include <cmath>

#include "ir/merge_weights.h"

namespace braid::cpu {
namespace {

/// Sums in double, so that E[x^2] - E[x]^2 is accurate and one pass is enough.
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

void normalize(const RowTransform& transform, Site site, Moments moments, int channels, Row& row) {
  if (transform.scope == NormScope::kHead) {
    MomentSums sums;
    sums.add(row.data(), channels);
    moments = sums.finish(transform);
  }
  for (int channel = 0; channel < channels; ++channel) {
    row[channel] = moments.normalize(row[channel]);
  }
  multiply(row, transform.weight, site, channels);
  add_to(row, transform.bias, site, channels);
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

void merge_site(const Merge& job, Site site) {
  const MergeWeights<double, std::vector<MergePart>> weights(job.parts, site);
  const int channels = job.extent.channels;
  Row total;
  Row row;
  std::fill_n(total.begin(), channels, 0.0F);
  for (int part = 0; part < std::ssize(job.parts); ++part) {
    if (weights.ignores(part)) continue;
    const auto weight = static_cast<float>(weights.of(part));
    load_row(job.parts[part].out, site, channels, row.data());
    for (int channel = 0; channel < channels; ++channel) total[channel] += weight * row[channel];
  }
  store_row(job.out, site, channels, total.data());
  *job.lse.at<float>(site) = weights.lse();
}

/// A long row is processed kMaxHeadDim channels at a time.
void modulate_position(const Modulation& job, Site site) {
  const TableIndex index = job.index_at(site);
  const Moments moments =
      job.norm.is_identity() ? Moments{} : measure_heads(job.source, site, 1, job.extent.channels, job.norm);
  for (int first = 0; first < job.extent.channels; first += kMaxHeadDim) {
    const int channels = std::min(kMaxHeadDim, job.extent.channels - first);
    Row row;
    load_row(job.source.from_channel(first), site, channels, row.data());
    if (!job.norm.is_identity()) {
      const RowTransform part{.scope = NormScope::kAllHeads,
                              .weight = job.norm.weight.from_channel(first),
                              .bias = job.norm.bias.from_channel(first)};
      normalize(part, site, moments, channels, row);
    }
    multiply(row, job.factor.rows.from_channel(first), job.factor.site_for(site, index), channels,
             job.factor_offset);
    add_to(row, job.addend.rows.from_channel(first), job.addend.site_for(site, index), channels);
    store_row(job.out.from_channel(first), site, channels, row.data());
  }
}

void activate_position(const Activate& job, Site site) {
  for (int first = 0; first < job.extent.channels; first += kMaxHeadDim) {
    const int channels = std::min(kMaxHeadDim, job.extent.channels - first);
    Row row;
    load_row(job.source.from_channel(first), site, channels, row.data());
    visit_function(job, [&](auto function) {
      std::transform(row.begin(), row.begin() + channels, row.begin(), function);
    });
    for (const Input& factor : job.factors) multiply(row, factor.from_channel(first), site, channels);
    store_row(job.out.from_channel(first), site, channels, row.data());
  }
}

}  // namespace

void multiply(Row& row, const Input& table, Site site, int channels, float offset) {
  if (!table.present()) return;
  Row factors;
  load_row(table, site, channels, factors.data());
  for (int channel = 0; channel < channels; ++channel) row[channel] *= offset + factors[channel];
}

void add_to(Row& row, const Input& table, Site site, int channels) {
  if (!table.present()) return;
  Row addends;
  load_row(table, site, channels, addends.data());
  for (int channel = 0; channel < channels; ++channel) row[channel] += addends[channel];
}

Moments measure_heads(const Input& tensor, Site site, int heads, int channels, const RowTransform& norm) {
  MomentSums sums;
  Row row;
  for (const int end = site.head + heads; site.head < end; ++site.head) {
    for (int first = 0; first < channels; first += kMaxHeadDim) {
      const int count = std::min(kMaxHeadDim, channels - first);
      load_row(tensor.from_channel(first), site, count, row.data());
      sums.add(row.data(), count);
    }
  }
  return sums.finish(norm);
}

Moments moments_across_heads(const Input& tensor, const Extent& extent, const RowTransform& transform,
                             Site site) {
  if (transform.scope != NormScope::kAllHeads) return {};
  return measure_heads(tensor, {site.sample, site.row, 0}, extent.heads, extent.channels, transform);
}

void transform_row(const RowTransform& transform, Site site, Moments across_heads, int channels, Row& row) {
  if (transform.scope != NormScope::kNone) normalize(transform, site, across_heads, channels, row);
  if (transform.pairs > 0) rotate(transform, site, 1, row.data());
}

void rotate_back(const RowTransform& transform, Site site, float* row) {
  if (transform.pairs > 0) rotate(transform, site, -1, row);
}

void rewrite(const Rewrite& job, int threads) {
  for_each_transformed(job, threads, [&](Site site, const Row& row) {
    store_row(job.target, site, job.extent.channels, row.data());
  });
}

void merge(const Merge& job, int threads) {
  for_each_position(job.extent, threads, [&](Site site) {
    for (; site.head < job.extent.heads; ++site.head) merge_site(job, site);
  });
}

void modulate(std::span<const Modulation> chain, int threads) {
  for_each_position(chain.front().extent, threads, [&](Site site) {
    for (const Modulation& job : chain) modulate_position(job, site);
  });
}

void activate(const Activate& job, int threads) {
  for_each_position(job.extent, threads, [&](Site site) { activate_position(job, site); });
}

}  // namespace braid::cpu
