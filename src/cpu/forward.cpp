#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <limits>
#include <vector>

#include "cpu/attention.h"
#include "cpu/parallel.h"
#include "cpu/stage.h"
#include "cpu/tile.h"

namespace braid::cpu {
namespace {

/// Two-level accumulation: the fp32 accumulators are flushed after this many steps, to bound rounding error.
constexpr int kChunkSteps = 64;

/// P is scaled so that a row's largest weight is 2^exponent. The usual exponent keeps tiny values from
/// underflowing. With the safe one, a chunk's weights sum to at most 1/2, so P V cannot overflow.
constexpr int kUsualPeakExponent = 32;
constexpr int kSafePeakExponent = -static_cast<int>(std::bit_width(unsigned{kChunkSteps * kStepKeys}));

/// A row's result over its earlier chunks and rounds.
struct RowTotal {
  float& max;  ///< The largest logit.
  float& sum;  ///< sum(exp(logit - max))
  float* mean;

  /// Merges a chunk whose weights are scaled by 2^exponent. Returns whether its accumulators were finite.
  bool add(float chunk_max, float chunk_sum, const float* weighted, int channels, int exponent) const {
    constexpr double kLargest = std::numeric_limits<float>::max();
    if (chunk_sum == 0) return true;
    const double highest = std::max(max, chunk_max);
    const double unit = std::ldexp(std::exp(chunk_max - highest), -exponent);
    const double earlier = sum * std::exp(max - highest);
    const double total = earlier + chunk_sum * unit;
    const double kept = earlier / total;
    const double factor = unit / total;
    float zero_if_finite = 0;
#pragma omp simd reduction(+ : zero_if_finite)
    for (int channel = 0; channel < channels; ++channel) {
      // A mean of finite values can only leave their range by rounding.
      const double merged = mean[channel] * kept + weighted[channel] * factor;
      mean[channel] = static_cast<float>(std::min(std::max(merged, -kLargest), kLargest) + merged * 0);
      zero_if_finite += weighted[channel] * 0;
    }
    max = static_cast<float>(highest);
    sum = static_cast<float>(total);
    return zero_if_finite == 0;
  }
};

/// A tile's carry is its RowTotals.
int carried_floats(int rows, int value_dim) { return rows * (2 + value_dim); }

/// One thread's buffers, and its mainloop over a query tile.
class QueryWorker : TileWorker {
 public:
  QueryWorker(const Forward& problem, const plan::Plan& plan, const PanelKernel& kernel)
      : TileWorker(problem, plan, kernel),
        head_dim_(problem.signature.head_dim),
        value_dim_(problem.signature.value_dim),
        queries_(kTileRows * head_dim_),
        stage_(kernel, problem.signature, 1),
        scores_(kStepKeys * kernel.width),
        output_(kTileRows * value_dim_),
        max_(kTileRows),
        sum_(kTileRows),
        totals_(carried_floats(kTileRows, value_dim_)) {}

  /// `moments` has an entry for each position of the piece if its norm spans heads, and is empty otherwise.
  void run(const plan::Tile& tile, const std::vector<Moments>& moments) {
    take_tile(tile, forward_.queries[tile.rows.piece].mask);
    if (!attend(moments, kUsualPeakExponent)) attend(moments, kSafePeakExponent);
    if (forward_.round.is_last) {
      store_results();
    } else {
      std::copy_n(totals_.data(), total_floats(), carry());
    }
  }

 private:
  /// Returns whether all sums were finite.
  bool attend(const std::vector<Moments>& moments, int peak_exponent) {
    peak_exponent_ = peak_exponent;
    if (forward_.round.is_first) {
      std::fill_n(totals_.data(), total_floats(), 0.0F);
      for (int row = 0; row < tile_.rows.size(); ++row) total_of(row).max = -kInfinity;
    } else {
      std::copy_n(carry(), total_floats(), totals_.data());
    }
    if (std::ranges::none_of(is_live_, std::identity())) return true;

    bool is_finite = true;
    int steps = 0;
    begin_chunk();
    for (int number = 0; number < plan_.shift_groups.size(); ++number) {
      const plan::ShiftGroup& group = plan_.shift_groups[number];
      const int first_step = steps;
      for_each_step(tile_.head, group, [&](const plan::StepRun& step, const plan::Bits& seen) {
        if (steps == first_step) load_queries(moments, group.shift);
        take_step(step, seen);
        if (++steps % kChunkSteps != 0) return;
        is_finite &= end_chunk();
        begin_chunk();
      });
    }
    return end_chunk() && is_finite;
  }

  void begin_chunk() {
    std::fill_n(output_.data(), padded_rows() * value_dim_, 0.0F);
    std::fill_n(max_.data(), padded_rows(), -kInfinity);
    std::fill_n(sum_.data(), padded_rows(), 0.0F);
  }

  bool end_chunk() {
    bool is_finite = true;
    for (int row = 0; row < tile_.rows.size(); ++row) {
      if (!is_live_[row]) continue;
      value_layout_.gather(output_.data(), row, row_.data());
      is_finite &=
          total_of(row).add(max_.data()[row], sum_.data()[row], row_.data(), value_dim_, peak_exponent_);
    }
    return is_finite;
  }

  [[nodiscard]] float* carry() const {
    return static_cast<float*>(forward_.round.carry) +
           std::ptrdiff_t{plan_.index_of(tile_)} * carried_floats(kTileRows, value_dim_);
  }

  RowTotal total_of(int row) {
    float* const floats = totals_.data() + carried_floats(row, value_dim_);
    return {floats[0], floats[1], floats + 2};
  }

  [[nodiscard]] int total_floats() const { return carried_floats(tile_.rows.size(), value_dim_); }
  [[nodiscard]] const QueryOperand& piece() const { return forward_.queries[tile_.rows.piece]; }
  [[nodiscard]] Site site_after(int row) const {
    return site_of(std::min(row + kPrefetchRows, tile_.rows.size() - 1));
  }
  [[nodiscard]] int key_head() const { return tile_.head / group_heads(); }

  void load_queries(const std::vector<Moments>& moments, const RowTransform& shift) {
    row_.fill(0);
    for (int row = tile_.rows.size(); row < padded_rows(); ++row)
      layout_.scatter(row_.data(), queries_.data(), row);
    for (int row = 0; row < tile_.rows.size(); ++row) {
      const Site site = site_of(row);
      const int position = site.sample * piece().extent.rows + site.row;
      prefetch_row(piece().q, site_after(row), head_dim_);
      load_row(piece().q, site, head_dim_, row_.data());
      transform_row(piece().transform, site, moments.empty() ? Moments{} : moments[position], head_dim_,
                    row_);
      rotate_back(shift, {tile_.sample, 0, key_head()}, row_.data());
      for (int channel = 0; channel < head_dim_; ++channel) row_[channel] *= forward_.scale;
      layout_.scatter(row_.data(), queries_.data(), row);
    }
  }

  void take_step(const plan::StepRun& step, const plan::Bits& seen) {
    const KeyOperand& source = forward_.keys[step.keys.piece];
    stage_.load({{source.k, source.v}, source.extent.rows}, tile_.sample, key_head(), step.keys);
    for (int key = 0; step.hides && key < step.keys.size(); ++key) {
      if (!seen.has(key)) stage_.clear(key);
    }
    for_each_panel(step, [&](int first, const PanelMask& mask) {
      kernel_.step({.queries = queries_.data() + first * head_dim_,
                    .keys = stage_.rows(0),
                    .values = stage_.rows(1),
                    .mask = mask,
                    .scores = scores_.data(),
                    .output = output_.data() + first * value_dim_,
                    .max = max_.data() + first,
                    .sum = sum_.data() + first,
                    .peak_exponent = peak_exponent_,
                    .softcap = forward_.softcap,
                    .transfer = stage_.transfer()});
    });
  }

  void store_results() {
    for (int row = 0; row < tile_.rows.size(); ++row) {
      const RowTotal total = total_of(row);
      prefetch_row(piece().out.as_input(), site_after(row), value_dim_);
      store_row(piece().out, site_of(row), value_dim_, total.mean);
      if (!piece().lse.present()) continue;
      float* const lse = piece().lse.at<float>(site_of(row));
      const float log_sum = std::log(total.sum);
      *lse = total.max + log_sum;
      if (forward_.keeps_remainders) lse[1] = (total.max - *lse) + log_sum;
    }
  }

  int head_dim_;
  int value_dim_;
  int peak_exponent_ = 0;
  Buffer queries_;
  Stage stage_;
  Buffer scores_;
  Buffer output_;
  Buffer max_;
  Buffer sum_;
  Buffer totals_;
  Row row_{};
};

/// A tile holds one head, so the moments of a norm across heads are computed beforehand.
std::vector<Moments> measure_queries(const QueryOperand& piece, int threads) {
  if (piece.transform.scope != NormScope::kAllHeads) return {};
  std::vector<Moments> moments(piece.extent.positions());
  for_each_position(piece.extent, threads, [&](Site site) {
    moments[site.sample * piece.extent.rows + site.row] =
        moments_across_heads(piece.q, piece.extent, piece.transform, site);
  });
  return moments;
}

}  // namespace

std::size_t carry_bytes(const Extent& queries) {
  return sizeof(float) * carried_floats(kTileRows, queries.channels) * ceil_div(queries.rows, kTileRows) *
         queries.heads * queries.samples;
}

void run_forward(const Forward& problem, const plan::Plan& plan, const PanelKernel& kernel, int threads) {
  std::vector<std::vector<Moments>> moments;
  moments.reserve(problem.queries.size());
  for (const QueryOperand& piece : problem.queries) moments.push_back(measure_queries(piece, threads));
  const auto run = [&](QueryWorker& worker, int index) {
    const plan::Tile tile = plan.work(index);
    worker.run(tile, moments[tile.rows.piece]);
  };
  run_tasks<QueryWorker>(plan.work_count(), threads, run, problem, plan, kernel);
}

}  // namespace braid::cpu
