// Describes the rows, orders them, and averages blocks of queries into probes.
#include "plan/regroup.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <span>

#include "cpu/parallel.h"
#include "cpu/sparse.h"
#include "cpu/sparse_rows.h"
#include "cpu/tile.h"

namespace braid::cpu {
namespace {

using sparse::kLandmarks;

/// The mean of `row(0)` to `row(count - 1)`. NaN and infinity count as 0, so they spoil no other row.
template <typename RowAt>
SparseRow average(int count, RowAt row) {
  SparseRow mean{};
  const float share = 1 / static_cast<float>(std::max(count, 1));
  for (int index = 0; index < count; ++index) {
    std::ranges::transform(mean, row(index), mean.begin(),
                           [&](float sum, float value) { return sum + share * plan::finite_or_zero(value); });
  }
  return mean;
}

/// The same for `map` of a sample of a head's live rows.
template <typename Map>
SparseRow estimate(const sparse::Pieces<const void>& pieces, const sparse::Grouping& side, int head,
                   int channels, Map map) {
  const int count = std::min(*side.live, sparse::kMomentSamples);
  return average(count, [&](int index) {
    return map(row_at(pieces, side, head, sampled<sparse::kMomentSamples>(index, *side.live), channels));
  });
}

void start_order(const sparse::Sample& sample, const sparse::Grouping& side, int threads) {
#pragma omp parallel num_threads(threads)
  {
#pragma omp for
    for (int head = 0; head < side.heads; ++head) plan::order_live_first<plan::SingleThread>(side, head);
#pragma omp for
    for (int head = 0; head < side.heads; ++head)
      std::ranges::copy(estimate(side.rows, side, head, sample.signature.head_dim, std::identity()),
                        side.mean(head));
  }
}

float value_variance(const sparse::Sample& sample, int head) {
  const int channels = sample.signature.value_dim;
  const SparseRow mean = estimate(sample.values, sample.keys, head, channels, std::identity());
  const SparseRow variances = estimate(sample.values, sample.keys, head, channels, [&](SparseRow row) {
    std::ranges::transform(row, mean, row.begin(),
                           [](float x, float centre) { return (x - centre) * (x - centre); });
    return row;
  });
  return std::reduce(variances.begin(), variances.end());
}

/// Scores a panel of rows, less their head's mean, against the landmarks.
class Describer {
 public:
  Describer(const sparse::Sample& sample, const PanelKernel& kernel)
      : kernel_(kernel),
        layout_{kernel.width, sample.signature.head_dim},
        landmarks_(kLandmarks, layout_.channels),
        panel_(layout_.channels * kernel.width),
        scores_(kLandmarks * kernel.width) {}

  void run(const sparse::Grouping& side, const sparse::Grouping& other, int head, int first, int end) {
    for (int landmark = 0; landmark < kLandmarks; ++landmark) {
      landmarks_.clear(landmark);
      if (*other.live == 0) continue;
      const Site site = plan::landmark_site(side, other, head, landmark);
      load_row(other.rows.from(site.row, site.head), {}, layout_.channels, landmarks_[landmark]);
    }
    for (; first < end; first += kernel_.width) {
      for (int lane = 0; lane < kernel_.width; ++lane) {
        SparseRow row = row_at(side.rows, side, head, first + lane, layout_.channels);
        std::ranges::transform(row, std::span(side.mean(head), row.size()), row.begin(), std::minus());
        layout_.scatter(row.data(), panel_.data(), lane);
      }
      kernel_.score(landmarks_.all(), kLandmarks, panel_.data(), scores_.data());
      for (int lane = 0; lane < std::min(kernel_.width, end - first); ++lane) {
        float scores[kLandmarks];
        PanelLayout{kernel_.width, kLandmarks}.gather(scores_.data(), lane, scores);
        const std::int64_t site = std::int64_t{head} * side.size + side.order(head)[first + lane];
        const float factor = plan::center_scores(scores, std::identity(), std::identity());
        std::ranges::transform(scores, side.descriptors[site].entries, [&](float score) {
          return static_cast<std::int8_t>(factor == 0 ? 0 : std::rint(score * factor));
        });
      }
    }
  }

 private:
  const PanelKernel& kernel_;
  PanelLayout layout_;
  RowBuffer landmarks_;
  Buffer panel_;
  Buffer scores_;
};

void describe(const sparse::Sample& sample, const sparse::Grouping& side, const sparse::Grouping& other,
              const PanelKernel& kernel, int threads) {
  constexpr int kTaskRows = 2048;
  const int tasks = ceil_div(*side.live, kTaskRows);
  const auto run = [&](Describer& describer, int task) {
    const int first = task % tasks * kTaskRows;
    describer.run(side, other, task / tasks, first, std::min(first + kTaskRows, *side.live));
  };
  run_tasks<Describer>(side.heads * tasks, threads, run, sample, kernel);
}

int dot(const sparse::Descriptor& left, const sparse::Descriptor& right) {
  return std::inner_product(std::begin(left.entries), std::end(left.entries), right.entries, 0);
}

int shift_for(std::span<const int> numbers, int bits) {
  std::uint32_t magnitudes = 0;
  for (const int number : numbers) magnitudes |= std::abs(number);
  return plan::PowerMethod::shift_for(magnitudes, bits);
}

sparse::Descriptor find_direction(const plan::Bisection& node) {
  using plan::PowerMethod;
  const int count = std::min(node.size(), int{PowerMethod::kSamples});
  std::array<sparse::Descriptor, PowerMethod::kSamples> samples;
  for (int index = 0; index < count; ++index)
    samples[index] = node.descriptor(node.row_at(sampled<PowerMethod::kSamples>(index, node.size())));

  sparse::Descriptor direction = samples[0];
  std::array<int, PowerMethod::kSamples> storage{};
  const std::span weights = std::span(storage).first(count);
  for (int iteration = 0; iteration < PowerMethod::kIterations; ++iteration) {
    for (int index = 0; index < count; ++index) weights[index] = dot(samples[index], direction);
    const int total = std::reduce(weights.begin(), weights.end());
    for (int& weight : weights) weight = count * weight - total;
    const int weight_shift = shift_for(weights, PowerMethod::kWeightBits);
    for (int& weight : weights) weight = PowerMethod::shift_to_nearest(weight, weight_shift);
    weights[0] -= std::reduce(weights.begin(), weights.end());

    std::array<int, kLandmarks> sums{};
    for (int index = 0; index < count; ++index) {
      for (int entry = 0; entry < kLandmarks; ++entry)
        sums[entry] += weights[index] * samples[index].entries[entry];
    }
    const int shift = shift_for(sums, PowerMethod::kDirectionBits);
    std::ranges::transform(sums, direction.entries,
                           [&](int sum) { return static_cast<std::int8_t>(sum >> shift); });
  }
  return direction;
}

void bisect(const sparse::Grouping& side, int threads) {
  for (int level = 0; plan::Node::largest(*side.live, level) > side.leaf_rows; ++level) {
    for_each_in_heads(side.heads, 1 << level, threads, [&](int head, int index) {
      const plan::Bisection node(side, head, level, index);
      if (!node.is_needed()) return;
      const sparse::Descriptor direction = find_direction(node);
      for (int position = 0; position < node.size(); ++position) {
        const int row = node.row_at(position);
        node.set_projection(position, row, dot(node.descriptor(row), direction));
      }
      plan::RadixSelect select{};
      node.partition<plan::SingleThread>(select);
    });
  }
}

void make_probes(const sparse::Sample& sample, int threads) {
  const sparse::Grouping& queries = sample.queries;
  const int channels = sample.signature.head_dim;
  for_each_in_heads(queries.heads, queries.blocks(), threads, [&](int head, int block) {
    const int first = block * sparse::kBlockRows;
    const SparseRow probe = average(std::min(*queries.live - first, sparse::kBlockRows), [&](int index) {
      return row_at(queries.rows, queries, head, first + index, channels);
    });
    store_row(sample.probes, {.row = block, .head = head}, channels, probe.data());
  });
}

}  // namespace

void regroup(const sparse::Sample& sample, const PanelKernel& kernel, int threads) {
  start_order(sample, sample.queries, threads);
  start_order(sample, sample.keys, threads);
#pragma omp parallel for num_threads(threads)
  for (int head = 0; head < sample.keys.heads; ++head) sample.variances[head] = value_variance(sample, head);

  describe(sample, sample.queries, sample.keys, kernel, threads);
  describe(sample, sample.keys, sample.queries, kernel, threads);
  bisect(sample.queries, threads);
  bisect(sample.keys, threads);
  make_probes(sample, threads);
}

}  // namespace braid::cpu
