#include "cpu/forward.h"

#include <omp.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <limits>
#include <ranges>
#include <vector>

#include "common/weights.h"
#include "cpu/buffer.h"
#include "cpu/rowwise.h"
#include "cpu/tile.h"

namespace braid::cpu {
namespace {

/// A tile's carry is its output, its largest logits and its sums, just as a worker holds them.
std::size_t carried_floats(int value_dim) { return std::size_t{kTileRows} * (value_dim + 2); }

/// One thread's buffers, and the work that it does with them.
class Worker {
 public:
  Worker(const Forward& problem, const plan::Plan& plan, const PanelKernel& kernel)
      : stepper_(plan),
        problem_(problem),
        plan_(plan),
        kernel_(kernel),
        head_dim_(problem.signature.head_dim),
        value_dim_(problem.signature.value_dim),
        query_layout_{kernel.width, head_dim_},
        output_layout_{kernel.width, value_dim_},
        peak_exponent_(problem.round.is_only() ? safe_weight_exponent(problem) : kSafestWeightExponent),
        queries_(kTileRows * head_dim_),
        keys_(kStepKeys * head_dim_),
        values_(kStepKeys * value_dim_),
        bias_(kStepKeys * kernel.width),
        scores_(kStepKeys * kernel.width),
        output_(kTileRows * value_dim_),
        max_(kTileRows),
        sum_(kTileRows) {}

  /// `moments` has an entry for each position of the piece if its norm spans heads, and is empty otherwise.
  void run(const plan::Tile& tile, const std::vector<Moments>& moments) {
    tile_ = tile;
    if (problem_.round.is_first) {
      output_.fill(0);
      max_.fill(-kInfinity);
      sum_.fill(0);
    } else {
      for_each_carried([](float* own, float* carried, int count) { std::copy_n(carried, count, own); });
    }
    const bool any_live =
        std::ranges::any_of(std::views::iota(0, kTileRows), [&](int row) { return row_is_live(row); });
    for (int leg = 0; any_live && leg < plan_.legs.size(); ++leg) {
      auto walk = stepper_.begin(tile, plan_.legs[leg], [&](int row) { return row_is_live(row); });
      if (!walk.done()) load_queries(moments, plan_.legs[leg].shift);
      stepper_.for_each_step(
          walk, [&](const plan::Stride& step, const plan::Bits& seen) { take_step(step, seen); });
    }
    if (problem_.round.is_last) {
      store_results();
    } else {
      for_each_carried([](float* own, float* carried, int count) { std::copy_n(own, count, carried); });
    }
  }

 private:
  template <typename Visit>
  void for_each_carried(Visit visit) {
    auto* const carry =
        static_cast<float*>(problem_.round.carry) + plan_.index_of(tile_) * carried_floats(value_dim_);
    visit(max_.data(), carry, kTileRows);
    visit(sum_.data(), carry + kTileRows, kTileRows);
    visit(output_.data(), carry + std::ptrdiff_t{2} * kTileRows, kTileRows * value_dim_);
  }

  [[nodiscard]] const QueryOperand& piece() const { return problem_.queries[tile_.rows.piece]; }
  [[nodiscard]] Site site_of(int row) const { return {tile_.sample, tile_.rows.begin + row, tile_.head}; }
  [[nodiscard]] bool row_is_live(int row) const {
    return row < tile_.rows.size() && is_live(piece().mask, site_of(row));
  }
  [[nodiscard]] int key_head() const {
    return tile_.head / (problem_.signature.heads / problem_.signature.key_heads);
  }

  void load_queries(const std::vector<Moments>& moments, const RowTransform& shift) {
    queries_.fill(0);
    for (int row = 0; row < tile_.rows.size(); ++row) {
      const Site site = site_of(row);
      const int position = site.sample * piece().extent.rows + site.row;
      load_row(piece().q, site, head_dim_, row_.data());
      transform_row(piece().transform, site, moments.empty() ? Moments{} : moments[position], head_dim_,
                    row_.data());
      rotate_back(shift, {tile_.sample, 0, key_head()}, row_.data());
      for (int channel = 0; channel < head_dim_; ++channel) row_[channel] *= problem_.scale;
      query_layout_.scatter(row_.data(), queries_.data(), row);
    }
  }

  void take_step(const plan::Stride& step, const plan::Bits& seen) {
    load_keys(step.keys, seen);
    for (int first = 0; first < tile_.rows.size(); first += kernel_.width) {
      const bool biased = step.hides || step.dense;
      if (biased && !stepper_.load_bias(step, first, kernel_.width, bias_.data())) continue;
      kernel_.step({.queries = queries_.data() + query_layout_.offset_of(first),
                    .keys = keys_.data(),
                    .values = values_.data(),
                    .bias = biased ? bias_.data() : nullptr,
                    .scores = scores_.data(),
                    .output = output_.data() + output_layout_.offset_of(first),
                    .max = max_.data() + first,
                    .sum = sum_.data() + first,
                    .key_count = step.keys.size(),
                    .head_dim = head_dim_,
                    .value_dim = value_dim_,
                    .peak_exponent = peak_exponent_});
    }
  }

  /// A key that no query sees gets a value of 0, since its weight of 0 would not cancel a NaN.
  void load_keys(plan::Span keys, const plan::Bits& seen) {
    const KeyOperand& source = problem_.keys[keys.piece];
    const int head = key_head();
    for (int key = 0; key < keys.size(); ++key) {
      const Site site{tile_.sample, keys.begin + key, head};
      float* const value = values_.data() + key * value_dim_;
      if (seen.has(key)) {
        load_row(source.k, site, head_dim_, keys_.data() + key * head_dim_);
        load_row(source.v, site, value_dim_, value);
      } else {
        std::fill_n(value, value_dim_, 0.0F);
      }
    }
  }

  void store_results() {
    constexpr float kLargest = std::numeric_limits<float>::max();
    for (int row = 0; row < tile_.rows.size(); ++row) {
      const float sum = row_is_live(row) ? sum_.data()[row] : 0;
      const float* total = output_.data() + output_layout_.offset_of(row);
      for (int channel = 0; channel < value_dim_; ++channel, total += kernel_.width) {
        const float mean = sum == 0 ? 0 : *total / sum;
        // A mean of finite values can only leave their range by rounding.
        row_[channel] = std::isfinite(*total) ? std::clamp(mean, -kLargest, kLargest) : mean;
      }
      store_row(piece().out, site_of(row), value_dim_, row_.data());
      if (!piece().lse.present()) continue;
      float* const lse = piece().lse.at<float>(site_of(row));
      const float log_sum = std::log(std::ldexp(sum, -peak_exponent_));
      *lse = sum == 0 ? -kInfinity : max_.data()[row] + log_sum;
      if (problem_.keeps_remainders) lse[1] = (max_.data()[row] - *lse) + log_sum;
    }
  }

  Stepper stepper_;
  const Forward& problem_;
  const plan::Plan& plan_;
  const PanelKernel& kernel_;
  int head_dim_;
  int value_dim_;
  PanelLayout query_layout_;
  PanelLayout output_layout_;
  int peak_exponent_;
  plan::Tile tile_;
  Buffer queries_;
  Buffer keys_;
  Buffer values_;
  Buffer bias_;
  Buffer scores_;
  Buffer output_;
  Buffer max_;
  Buffer sum_;
  std::array<float, kMaxHeadDim> row_{};
};

/// A tile holds one head, so a norm across heads is measured beforehand.
std::vector<Moments> measure_queries(const QueryOperand& piece, int threads) {
  if (piece.transform.scope != NormScope::kAllHeads) return {};
  std::vector<Moments> moments(piece.extent.positions());
#pragma omp parallel for num_threads(threads)
  for (int position = 0; position < std::ssize(moments); ++position) {
    moments[position] =
        moments_across_heads(piece.q, piece.extent, piece.transform, piece.extent.site_at(position));
  }
  return moments;
}

}  // namespace

std::size_t carry_bytes(const Extent& queries) {
  return sizeof(float) * carried_floats(queries.channels) * ceil_div(queries.rows, kTileRows) *
         queries.heads * queries.samples;
}

void run_forward(const Forward& problem, const plan::Plan& plan, const PanelKernel& kernel, int threads) {
  const int work_count = plan.work_count();
  threads = std::min(threads, work_count);

  // Everything is allocated out here, because an exception cannot leave a parallel region.
  std::vector<std::vector<Moments>> moments;
  moments.reserve(problem.queries.size());
  for (const QueryOperand& piece : problem.queries) moments.push_back(measure_queries(piece, threads));
  std::vector<Worker> workers(threads, Worker(problem, plan, kernel));

#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int index = 0; index < work_count; ++index) {
    const plan::Tile tile = plan.work(index);
    workers[omp_get_thread_num()].run(tile, moments[tile.rows.piece]);
  }
}

}  // namespace braid::cpu
