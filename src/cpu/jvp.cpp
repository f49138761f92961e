// With a prime for a tangent and * for the elementwise product:
//
//   S' = scale (Q' K^T + Q K'^T) * slope of the softcap + mask'
//   LSE' = rowsum(P * S')
//   O' = P V' + (P * S') V - LSE' O
//
// Every sum over keys is linear in P, so the online softmax rescales them all alike.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "cpu/attention.h"
#include "cpu/logit.h"
#include "cpu/parallel.h"
#include "cpu/tile.h"

namespace braid::cpu {
namespace {

using DualRow = std::array<float, std::size_t{2} * kMaxHeadDim>;

/// Splits a row of alternate groups into its `channels` primals and their tangents.
void load_dual_row(const Input& tensor, Site site, int channels, float* primal, float* tangent) {
  for (int first = 0; first < channels; first += kTangentGroup) {
    load_row(tensor.from_channel(2 * first), site, kTangentGroup, primal + first);
    load_row(tensor.from_channel(2 * first + kTangentGroup), site, kTangentGroup, tangent + first);
  }
}

void store_dual_row(const Output& tensor, Site site, int channels, const float* primal,
                    const float* tangent) {
  for (int first = 0; first < channels; first += kTangentGroup) {
    store_row(tensor.from_channel(2 * first), site, kTangentGroup, primal + first);
    store_row(tensor.from_channel(2 * first + kTangentGroup), site, kTangentGroup, tangent + first);
  }
}

/// A query's online softmax, with P = exp(logit - max).
struct DualRowStats {
  float max = std::numeric_limits<float>::lowest();
  double sum = 0;      ///< rowsum(P)
  double tangent = 0;  ///< rowsum(P * S')
};

/// One thread's buffers, and its mainloop over a query tile. Each step's products are in fp32, and their sums
/// over the steps in fp64.
class JvpWorker : TileWorker {
 public:
  JvpWorker(const Forward& problem, const plan::Plan& plan, const PanelKernel& kernel)
      : TileWorker(problem, plan, kernel),
        head_dim_(problem.signature.head_dim / 2),
        value_dim_(problem.signature.value_dim / 2),
        queries_(kTileRows * layout_.channels),
        keys_(kStepKeys, 2 * head_dim_),
        values_(2 * value_dim_, kStepKeys),
        scores_(kStepKeys * width_),
        score_tangents_(kStepKeys * width_),
        products_(3 * value_dim_ * width_),
        output_(std::size_t{kTileRows} * value_layout_.channels) {}

  void run(const plan::Tile& tile) {
    take_tile(tile, forward_.queries[tile.rows.piece].mask);
    stats_.fill({});
    std::fill_n(output_.begin(), padded_rows() * value_layout_.channels, 0.0);
    load_queries();
    for_each_step(tile.head, plan_.shift_groups[0],
                  [&](const plan::StepRun& step, const plan::Bits& seen) { take_step(step, seen); });
    for (int row = 0; row < tile_.rows.size(); ++row) store_result(row);
  }

 private:
  [[nodiscard]] const QueryOperand& piece() const { return forward_.queries[tile_.rows.piece]; }

  void load_queries() {
    for (int row = 0; row < padded_rows(); ++row) {
      DualRow query{};
      if (is_live_[row]) load_dual_row(piece().q, site_of(row), head_dim_, &query[head_dim_], query.data());
      for (int channel = 0; channel < 2 * head_dim_; ++channel) query[channel] *= forward_.scale;
      layout_.scatter(query.data(), queries_.data(), row);
    }
  }

  /// Values that no row sees are zeroed, since P = 0 would not cancel a NaN.
  void load_keys(const plan::StepRun& step, const plan::Bits& seen) {
    const KeyOperand& source = forward_.keys[step.keys.piece];
    for (int key = 0; key < step.keys.size(); ++key) {
      const Site site{tile_.sample, step.keys.begin + key, tile_.head / group_heads()};
      DualRow value;
      load_dual_row(source.k, site, head_dim_, keys_[key], keys_[key] + head_dim_);
      load_dual_row(source.v, site, value_dim_, value.data(), &value[value_dim_]);
      const bool is_seen = seen.has(key);
      for (int channel = 0; channel < 2 * value_dim_; ++channel)
        values_[channel][key] = is_seen ? value[channel] : 0;
    }
  }

  void take_step(const plan::StepRun& step, const plan::Bits& seen) {
    load_keys(step, seen);
    for_each_panel(step, [&](int first, const PanelMask& mask) {
      const float* const panel = queries_.data() + layout_.offset_of(first);
      const Rows keys{keys_[mask.begin], keys_.all().pitch, head_dim_};
      kernel_.score(keys, mask.end - mask.begin, panel + head_dim_ * width_, scores_.data());
      kernel_.score({keys.data, keys.pitch, 2 * head_dim_}, mask.end - mask.begin, panel,
                    score_tangents_.data());

      std::array<double, kMaxWidth> factors{};
      for (int lane = 0; lane < width_; ++lane) factors[lane] = update_softmax(step, mask, first + lane);
      accumulate(mask, factors, &output_[value_layout_.offset_of(first)]);
    });
  }

  /// Turns a row's scores into P, and their tangents into P * S'. Returns exp(old max - new max).
  double update_softmax(const plan::StepRun& step, const PanelMask& mask, int row) {
    const int lane = row % width_;
    const int keys = mask.end - mask.begin;
    float* const scores = scores_.data() + lane;
    float* const tangents = score_tangents_.data() + lane;
    std::array<float, kStepKeys> mask_tangents{};
    if (forward_.dense_mask_tangent.present() && row < tile_.rows.size()) {
      load_row(forward_.dense_mask_tangent.from_channel(step.first_key + mask.begin),
               {tile_.sample, tile_.first_query + row, tile_.head}, keys, mask_tangents.data());
    }

    DualRowStats& stats = stats_[row];
    const PanelLogits logits{mask, width_, forward_.softcap};
    float max = stats.max;
    for (int key = 0, at = 0; key < keys; ++key, at += width_) {
      const Logit logit = logits.of(scores[at], mask.begin + key, lane);
      scores[at] = logit.value;
      tangents[at] = logit.is_masked() ? 0 : tangents[at] * logit.slope + mask_tangents[key];
      max = std::max(max, logit.value);
    }

    const double factor = std::exp(double{stats.max} - max);
    stats = {max, stats.sum * factor, stats.tangent * factor};
    for (int at = 0; at < keys * width_; at += width_) {
      scores[at] = flushed_exp(scores[at] - max);
      tangents[at] *= scores[at];
      stats.sum += scores[at];
      stats.tangent += tangents[at];
    }
    return factor;
  }

  /// Rescales a panel's output, and adds P V to its first half and P V' + (P * S') V to its second.
  void accumulate(const PanelMask& mask, const std::array<double, kMaxWidth>& factors, double* output) {
    const int half = value_dim_ * width_;
    float* const products = products_.data();
    float* const cross_terms = products + 2 * std::ptrdiff_t{half};
    const Rows values = values_.channels(mask.begin, mask.end);
    kernel_.score(values, 2 * value_dim_, scores_.data(), products);
    kernel_.score(values, value_dim_, score_tangents_.data(), cross_terms);
    for (int first = 0; first < half; first += width_) {
      for (int lane = 0, at = first; lane < width_; ++lane, ++at) {
        output[at] = output[at] * factors[lane] + products[at];
        output[half + at] = output[half + at] * factors[lane] + products[half + at] + cross_terms[at];
      }
    }
  }

  void store_result(int row) {
    const DualRowStats& stats = stats_[row];
    const bool has_keys = is_live_[row] && stats.sum != 0;
    const double lse_tangent = has_keys ? stats.tangent / stats.sum : 0;
    const double* sums = &output_[value_layout_.offset_of(row)];
    DualRow result{};
    for (int channel = 0; has_keys && channel < value_dim_; ++channel, sums += width_) {
      const double out = *sums / stats.sum;
      const double weighted = sums[std::ptrdiff_t{value_dim_} * width_] / stats.sum;
      result[channel] = static_cast<float>(out);
      result[value_dim_ + channel] = static_cast<float>(weighted - lse_tangent * out);
    }
    store_dual_row(piece().out, site_of(row), value_dim_, result.data(), &result[value_dim_]);
    if (piece().lse.present())
      *piece().lse.at<float>(site_of(row)) =
          has_keys ? static_cast<float>(stats.max + std::log(stats.sum)) : -kInfinity;
    if (piece().lse_tangent.present())
      *piece().lse_tangent.at<float>(site_of(row)) = static_cast<float>(lse_tangent);
  }

  int head_dim_;  ///< Without the tangents, like `value_dim_`.
  int value_dim_;
  Buffer queries_;    ///< Q' and then Q, both scaled, so that one product with `keys_` gives S'.
  RowBuffer keys_;    ///< K and then K'.
  RowBuffer values_;  ///< V and then V', transposed.
  Buffer scores_;
  Buffer score_tangents_;
  Buffer products_;
  std::vector<double> output_;
  std::array<DualRowStats, kTileRows> stats_{};
};

}  // namespace

void run_jvp(const Forward& problem, const plan::Plan& plan, const PanelKernel& kernel, int threads) {
  const auto run = [&](JvpWorker& worker, int index) { worker.run(plan.work(index)); };
  run_tasks<JvpWorker>(plan.work_count(), threads, run, problem, plan, kernel);
}

}  // namespace braid::cpu
