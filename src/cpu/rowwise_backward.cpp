#include <algorithm>
#include <vector>

#include "cpu/rowwise.h"
#include "ir/merge_weights.h"

namespace braid::cpu {
namespace {

/// Accumulates a NormSlope over a row, some channels at a time.
class SlopeSums {
 public:
  explicit SlopeSums(Moments moments) : moments_(moments) {}

  /// `gradient` is that of the normalised `row`.
  void add(const Row& row, const Row& gradient, int channels) {
    for (int channel = 0; channel < channels; ++channel) {
      sum_ += gradient[channel];
      products_ += double{gradient[channel]} * moments_.normalize(row[channel]);
    }
  }

  [[nodiscard]] NormSlope finish(NormKind kind, double count) const {
    return {moments_, kind == NormKind::kLayer ? static_cast<float>(sum_ / count) : 0,
            static_cast<float>(products_ / count)};
  }

 private:
  Moments moments_;
  double sum_ = 0;
  double products_ = 0;
};

void store_sums(const Output& target, Site site, int channels, const double* sums) {
  Row row;
  std::transform(sums, sums + channels, row.begin(), [](double sum) { return static_cast<float>(sum); });
  store_row(target, site, channels, row.data());
}

/// The intermediate gradients of a Rewrite, for one head of one row.
struct HeadGradient {
  Row source;
  Row affine;      ///< The gradient of the norm's result.
  Row normalized;  ///< That of the normalised source.
  bool is_zero;

  HeadGradient(const RewriteBackward& job, Site site) {
    const int channels = job.extent.channels;
    load_row(job.source, site, channels, source.data());
    load_row(job.target_gradient, site, channels, affine.data());
    is_zero = std::all_of(affine.begin(), affine.begin() + channels, [](float value) { return value == 0; });
    for (int channel = 0; channel < channels; ++channel) affine[channel] *= job.factor;
    if (!is_zero) rotate_back(job.transform, site, affine.data());
    std::copy_n(affine.begin(), channels, normalized.begin());
    multiply(normalized, job.transform.weight, site, channels);
  }
};

/// Backpropagates the heads that share a norm. `sums` are [2][heads][channels], for the gradients of the
/// weight and the bias.
void norm_backward(const RewriteBackward& job, Site first, int heads, double* sums) {
  const int channels = job.extent.channels;
  const auto for_each_head = [&](auto visit) {
    for (Site site = first; site.head < first.head + heads; ++site.head) visit(site, HeadGradient(job, site));
  };
  NormSlope slope;
  if (job.transform.scope != NormScope::kNone) {
    SlopeSums slope_sums(measure_heads(job.source, first, heads, channels, job.transform));
    for_each_head([&](Site /*site*/, const HeadGradient& head) {
      if (!head.is_zero) slope_sums.add(head.source, head.normalized, channels);
    });
    slope = slope_sums.finish(job.transform.kind, double{1} * heads * channels);
  }
  for_each_head([&](Site site, const HeadGradient& head) {
    Row gradient = head.normalized;
    if (job.transform.scope != NormScope::kNone && !(head.is_zero && slope.is_flat())) {
      double* const weight_sums = sums + (site.head - first.head) * channels;
      for (int channel = 0; channel < channels; ++channel) {
        const float normalized = slope.moments.normalize(head.source[channel]);
        gradient[channel] = slope.backward(gradient[channel], normalized);
        weight_sums[channel] += head.affine[channel] * normalized;
        weight_sums[heads * channels + channel] += head.affine[channel];
      }
    }
    store_row(job.source_gradient, site, channels, gradient.data());
  });
}

void merge_site_backward(const MergeBackward& job, Site site) {
  const int channels = job.extent.channels;
  const MergeWeights<double, std::vector<MergePart>> weights(job.parts, site);
  Row gradient;
  load_row(job.result.out, site, channels, gradient.data());
  const auto alignment_of = [&](int part) {
    Row out;
    load_row(job.parts[part].out, site, channels, out.data());
    double sum = 0;
    for (int channel = 0; channel < channels; ++channel) sum += double{out[channel]} * gradient[channel];
    return sum;
  };

  double baseline = -*job.result.lse.at<float>(site);
  for (int part = 0; part < std::ssize(job.parts); ++part) {
    if (!weights.ignores(part)) baseline += weights.of(part) * alignment_of(part);
  }
  for (int part = 0; part < std::ssize(job.parts); ++part) {
    Row share{};
    double lse_gradient = 0;
    if (!weights.ignores(part)) {
      const auto weight = static_cast<float>(weights.of(part));
      for (int channel = 0; channel < channels; ++channel) share[channel] = weight * gradient[channel];
      lse_gradient = weight * (alignment_of(part) - baseline);
    }
    store_row(job.gradients[part].out, site, channels, share.data());
    *job.gradients[part].lse.at<float>(site) = static_cast<float>(lse_gradient);
  }
}

/// The intermediate gradients of a Modulation, for some channels of one position.
struct ChannelGradients {
  Row source;
  Row out;         ///< The gradient of the result.
  Row affine;      ///< That of the norm's result.
  Row normalized;  ///< That of the normalised source.

  ChannelGradients(const ModulationBackward& job, Site site, int first, int channels) {
    const Modulation& forward = job.forward;
    load_row(forward.source.from_channel(first), site, channels, source.data());
    load_row(job.out_gradient.from_channel(first), site, channels, out.data());
    std::copy_n(out.begin(), channels, affine.begin());
    multiply(affine, forward.factor.rows.from_channel(first),
             forward.factor.site_for(site, forward.index_at(site)), channels, forward.factor_offset);
    std::copy_n(affine.begin(), channels, normalized.begin());
    multiply(normalized, forward.norm.weight.from_channel(first), {}, channels);
  }
};

NormSlope measure_slope(const ModulationBackward& job, Site site) {
  const int channels = job.forward.extent.channels;
  SlopeSums sums(measure_heads(job.forward.source, site, 1, channels, job.forward.norm));
  for (int first = 0; first < channels; first += kMaxHeadDim) {
    const int count = std::min(kMaxHeadDim, channels - first);
    const ChannelGradients part(job, site, first, count);
    sums.add(part.source, part.normalized, count);
  }
  return sums.finish(job.forward.norm.kind, channels);
}

/// Threads divide a modulation by channels, so that each sum belongs to one thread.
class ModulationColumn {
 public:
  static constexpr int kChannels = 128;

  ModulationColumn(const ModulationBackward& job, int first)
      : job_(job), first_(first), channels_(std::min(kChannels, job.forward.extent.channels - first)) {
    for (int table = 0; table < kTables; ++table) {
      if (job.tables[table].is_summed())
        sums_[table].resize(std::size_t{1} * job.tables[table].entries * channels_);
    }
    if (job.forward.norm.bias.present())
      load_row(job.forward.norm.bias.from_channel(first), {}, channels_, bias_.data());
  }

  /// `slope` is null without a norm.
  void add(Site site, const NormSlope* slope) {
    ChannelGradients part(job_, site, first_, channels_);
    Row terms;
    for (int channel = 0; slope != nullptr && channel < channels_; ++channel) {
      part.source[channel] = slope->moments.normalize(part.source[channel]);
      part.normalized[channel] = slope->backward(part.normalized[channel], part.source[channel]);
      terms[channel] = part.affine[channel] * part.source[channel];
    }
    add_to(part.normalized, job_.bypass_gradient.from_channel(first_), site, channels_);
    if (job_.source_gradient.present())
      store_row(job_.source_gradient.from_channel(first_), site, channels_, part.normalized.data());
    add_terms(kWeight, site, terms);
    add_terms(kBias, site, part.affine);
    add_terms(kAddend, site, part.out);

    multiply(part.source, job_.forward.norm.weight.from_channel(first_), {}, channels_);
    for (int channel = 0; channel < channels_; ++channel)
      terms[channel] = part.out[channel] * (part.source[channel] + bias_[channel]);
    add_terms(kFactor, site, terms);
  }

  void store() const {
    for (int number = 0; number < kTables; ++number) {
      const TableGradient& table = job_.tables[number];
      for (int entry = 0; table.is_summed() && entry < table.entries; ++entry) {
        store_sums(table.rows.from_channel(first_), table.site_of(entry), channels_,
                   &sums_[number][std::size_t{1} * entry * channels_]);
      }
    }
  }

 private:
  using enum ModulationBackward::Operand;

  void add_terms(ModulationBackward::Operand operand, Site site, const Row& terms) {
    const TableGradient& table = job_.tables[operand];
    if (table.is_summed()) {
      double* sums =
          &sums_[operand][std::size_t{1} * table.entry_of(site, job_.forward.index_at(site)) * channels_];
      for (int channel = 0; channel < channels_; ++channel) sums[channel] += terms[channel];
    } else if (table.rows.present()) {
      store_row(table.rows.from_channel(first_), site, channels_, terms.data());
    }
  }

  const ModulationBackward& job_;
  int first_;
  int channels_;
  std::array<float, kChannels> bias_{};
  std::vector<double> sums_[kTables];
};

}  // namespace

void rewrite_backward(const RewriteBackward& job, int threads) {
  constexpr int kRuns = 64;  // Each run of positions has its own sums, whatever the number of threads.
  const Extent& extent = job.extent;
  const int heads = job.transform.scope == NormScope::kAllHeads ? extent.heads : 1;
  const std::ptrdiff_t width = std::ptrdiff_t{heads} * extent.channels;
  std::vector<double> sums(2 * width * kRuns);
#pragma omp parallel for num_threads(threads)
  for (int run = 0; run < kRuns; ++run) {
    for (auto at = extent.positions() * run / kRuns; at < extent.positions() * (run + 1) / kRuns; ++at) {
      for (Site site = extent.site_at(at); site.head < extent.heads; site.head += heads)
        norm_backward(job, site, heads, sums.data() + 2 * width * run);
    }
  }

  for (std::ptrdiff_t at = 2 * width; at < std::ssize(sums); ++at) sums[at % (2 * width)] += sums[at];
  for (int head = 0; head < heads; ++head) {
    const double* totals = sums.data() + head * extent.channels;
    if (job.weight_gradient.present())
      store_sums(job.weight_gradient, {.head = head}, extent.channels, totals);
    if (job.bias_gradient.present())
      store_sums(job.bias_gradient, {.head = head}, extent.channels, totals + width);
  }
}

void merge_backward(const MergeBackward& job, int threads) {
  for_each_position(job.extent, threads, [&](Site site) {
    for (; site.head < job.extent.heads; ++site.head) merge_site_backward(job, site);
  });
}

void modulate_backward(const ModulationBackward& job, int threads) {
  const Extent& extent = job.forward.extent;
  std::vector<NormSlope> slopes(job.forward.norm.is_identity() ? 0 : extent.positions());
#pragma omp parallel for num_threads(threads)
  for (std::size_t at = 0; at < slopes.size(); ++at) slopes[at] = measure_slope(job, extent.site_at(at));

  std::vector<ModulationColumn> columns;
  for (int first = 0; first < extent.channels; first += ModulationColumn::kChannels)
    columns.emplace_back(job, first);
#pragma omp parallel for num_threads(threads)
  for (ModulationColumn& column : columns) {
    for (std::int64_t at = 0; at < extent.positions(); ++at)
      column.add(extent.site_at(at), slopes.empty() ? nullptr : &slopes[at]);
    column.store();
  }
}

}  // namespace braid::cpu
