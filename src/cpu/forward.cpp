#include "cpu/forward.h"

#include <omp.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <limits>
#include <vector>

#include "common/weights.h"
#include "cpu/element.h"
#include "cpu/rowwise.h"

namespace braid::cpu {
namespace {

constexpr int kStepKeys = 96;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// Floats that start on a cache line.
class Buffer {
 public:
  explicit Buffer(int count) : lines_(ceil_div(count, kLineFloats)) {}

  float* data() { return reinterpret_cast<float*>(lines_.data()); }
  void fill(float value) { std::fill_n(data(), lines_.size() * kLineFloats, value); }

 private:
  static constexpr int kLineFloats = 16;
  struct alignas(64) Line {
    float floats[kLineFloats];
  };
  std::vector<Line> lines_;
};

/// One thread's buffers, and the work that it does with them.
class Worker {
 public:
  Worker(const Forward& problem, const PanelKernel& kernel)
      : problem_(problem),
        kernel_(kernel),
        head_dim_(problem.signature.head_dim),
        peak_exponent_(safe_weight_exponent(problem)),
        queries_(kTileRows * head_dim_),
        keys_(kStepKeys * head_dim_),
        values_(kStepKeys * head_dim_),
        scores_(kStepKeys * kernel.width),
        output_(kTileRows * head_dim_),
        max_(kTileRows),
        sum_(kTileRows) {}

  /// `moments` has an entry for each position of the piece if its norm spans heads, and is empty otherwise.
  void run(const plan::PlanView& plan, const plan::Work& work, const std::vector<Moments>& moments) {
    load_queries(work, moments);
    output_.fill(0);
    max_.fill(-kInfinity);
    sum_.fill(0);
    plan.for_each_step(work, kStepKeys, [&](plan::Span keys) {
      load_keys(work, keys);
      for (int first = 0; first < work.rows.size(); first += kernel_.width) step_panel(first, keys.size());
    });
    store_results(work);
  }

 private:
  /// Where channel 0 of a tile's row lies in a buffer of panels. Its channels are `kernel_.width` apart.
  [[nodiscard]] std::ptrdiff_t panel_offset(int row, int channels) const {
    const int lane = row % kernel_.width;
    return std::ptrdiff_t{row - lane} * channels + lane;
  }

  void load_queries(const plan::Work& work, const std::vector<Moments>& moments) {
    const QueryOperand& piece = problem_.queries[work.rows.piece];
    queries_.fill(0);
    for (int row = 0; row < work.rows.size(); ++row) {
      const Site site{work.sample, work.rows.begin + row, work.head};
      const int position = site.sample * piece.extent.rows + site.row;
      load_row(piece.q, site, head_dim_, row_.data());
      transform_row(piece.transform, site, moments.empty() ? Moments{} : moments[position], head_dim_,
                    row_.data());
      float* target = queries_.data() + panel_offset(row, head_dim_);
      for (int channel = 0; channel < head_dim_; ++channel, target += kernel_.width) {
        *target = row_[channel] * problem_.scale;
      }
    }
  }

  void load_keys(const plan::Work& work, plan::Span keys) {
    const KeyOperand& piece = problem_.keys[keys.piece];
    const int head = work.head / (problem_.signature.heads / problem_.signature.key_heads);
    for (int key = 0; key < keys.size(); ++key) {
      const Site site{work.sample, keys.begin + key, head};
      load_row(piece.k, site, head_dim_, keys_.data() + std::ptrdiff_t{key} * head_dim_);
      load_row(piece.v, site, head_dim_, values_.data() + std::ptrdiff_t{key} * head_dim_);
    }
  }

  void step_panel(int first_row, int key_count) {
    kernel_.step({.queries = queries_.data() + panel_offset(first_row, head_dim_),
                  .keys = keys_.data(),
                  .values = values_.data(),
                  .scores = scores_.data(),
                  .output = output_.data() + panel_offset(first_row, head_dim_),
                  .max = max_.data() + first_row,
                  .sum = sum_.data() + first_row,
                  .key_count = key_count,
                  .head_dim = head_dim_,
                  .peak_exponent = peak_exponent_});
  }

  void store_results(const plan::Work& work) {
    constexpr float kLargest = std::numeric_limits<float>::max();
    const QueryOperand& piece = problem_.queries[work.rows.piece];
    for (int row = 0; row < work.rows.size(); ++row) {
      const Site site{work.sample, work.rows.begin + row, work.head};
      const float sum = sum_.data()[row];
      const float* total = output_.data() + panel_offset(row, head_dim_);
      for (int channel = 0; channel < head_dim_; ++channel, total += kernel_.width) {
        const float mean = sum == 0 ? 0 : *total / sum;
        // A mean of finite values can only leave their range by rounding.
        row_[channel] = std::isfinite(*total) ? std::clamp(mean, -kLargest, kLargest) : mean;
      }
      store_row(piece.out, site, head_dim_, row_.data());
      if (piece.lse.present()) {
        *piece.lse.at<float>(site) = max_.data()[row] + std::log(std::ldexp(sum, -peak_exponent_));
      }
    }
  }

  const Forward& problem_;
  const PanelKernel& kernel_;
  int head_dim_;
  int peak_exponent_;
  Buffer queries_;
  Buffer keys_;
  Buffer values_;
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
    const Site site{position / piece.extent.rows, position % piece.extent.rows, 0};
    moments[position] = moments_across_heads(piece.q, piece.extent, piece.transform, site);
  }
  return moments;
}

}  // namespace

void run_forward(const Forward& problem, const plan::PlanView& plan, const PanelKernel& kernel, int threads) {
  const int work_count = plan.tile_count * problem.signature.heads * problem.signature.samples;
  threads = std::min(threads, work_count);

  // Everything is allocated out here, because an exception cannot leave a parallel region.
  std::vector<std::vector<Moments>> moments;
  moments.reserve(problem.queries.size());
  for (const QueryOperand& piece : problem.queries) moments.push_back(measure_queries(piece, threads));
  std::vector<Worker> workers(threads, Worker(problem, kernel));

#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int index = 0; index < work_count; ++index) {
    const plan::Work work = plan.work(index, problem.signature.heads);
    workers[omp_get_thread_num()].run(plan, work, moments[work.rows.piece]);
  }
}

}  // namespace braid::cpu
