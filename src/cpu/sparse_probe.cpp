// The probes' pass over the keys, to choose blocks, and over the summaries, to fit their biases.
#include <algorithm>
#include <array>
#include <cmath>

#include "cpu/parallel.h"
#include "cpu/sparse.h"
#include "cpu/sparse_rows.h"
#include "cpu/tile.h"
#include "plan/choose.h"

namespace braid::cpu {
namespace {

using sparse::BlockWeights;
using sparse::kBlockParts;
using sparse::kBlockRows;
using sparse::kPartRows;

/// A panel of one head's probes.
class ProbePanel {
 public:
  ProbePanel(const sparse::Sample& sample, const PanelKernel& kernel)
      : sample_(sample),
        kernel_(kernel),
        width_(kernel.width),
        head_dim_(sample.signature.head_dim),
        probes_(head_dim_ * width_),
        keys_(kPartRows, head_dim_),
        weights_(kBlockRows * width_) {}

  /// Lanes from `end_block` on hold zeros.
  void load(int head, int first_block, int end_block) {
    head_ = head;
    first_block_ = first_block;
    lanes_ = std::min(width_, end_block - first_block);
    for (int lane = 0; lane < width_; ++lane) {
      SparseRow probe{};
      if (lane < lanes_)
        load_row(sample_.probes.as_input(), {.row = first_block + lane, .head = head}, head_dim_,
                 probe.data());
      for (float& value : probe) value *= sample_.scale;
      PanelLayout{width_, head_dim_}.scatter(probe.data(), probes_.data(), lane);
    }
  }

  void weigh(int key_block) {
    std::array<Softmax, kBlockParts> parts;
    Lanes highest;
    highest.fill(-kInfinity);
    for (int part = 0; part < kBlockParts; ++part) {
      weigh_part(key_block * kBlockParts + part, weights_.data() + part * kPartRows * width_, parts[part]);
      std::ranges::transform(highest, parts[part].max, highest.begin(),
                             [](float a, float b) { return std::max(a, b); });
    }

    std::array<Lanes, kBlockParts> factors{};
    Lanes totals{};
    for (int part = 0; part < kBlockParts; ++part) {
      for (int lane = 0; lane < lanes_; ++lane) {
        factors[part][lane] = std::exp(parts[part].max[lane] - highest[lane]);
        totals[lane] += parts[part].sum[lane] * factors[part][lane];
      }
    }
    Lanes deviations{};
    const float* weights = weights_.data();
    for (int key = 0; key < kBlockRows; ++key, weights += width_) {
      for (int lane = 0; lane < width_; ++lane)
        deviations[lane] +=
            std::abs(weights[lane] * factors[key / kPartRows][lane] - totals[lane] / kBlockRows);
    }

    for (int lane = 0; lane < lanes_; ++lane) {
      const float deviation =
          std::log(std::max(deviations[lane], totals[lane] * BlockWeights::kLeastDeviation));
      BlockWeights& target = sample_.weights_of(head_, first_block_ + lane)[key_block];
      target.deviation = highest[lane] + deviation;
      for (int part = 0; part < kBlockParts; ++part) {
        const float lse = (parts[part].max[lane] - highest[lane]) + std::log(parts[part].sum[lane]);
        target.offsets[part] = BlockWeights::encode(lse - deviation);
      }
    }
  }

  void fit(const sparse::QueryBatch& batch, int key_block) {
    const int first_part = key_block * kBlockParts;
    const int key_head = head_ / sample_.group_heads() - batch.keys.first_head;
    for (int part = 0; part < kBlockParts; ++part)
      load_row(batch.keys.summary_k.as_input(), {.row = first_part + part, .head = key_head}, head_dim_,
               keys_[part]);
    kernel_.score(keys_.all(), kBlockParts, probes_.data(), weights_.data());
    for (int lane = 0; lane < lanes_; ++lane) {
      float biases[kBlockParts];
      PanelLayout{width_, kBlockParts}.gather(weights_.data(), lane, biases);
      const plan::Choices choices(sample_, head_, first_block_ + lane);
      choices.fit(key_block, choices.weights(key_block), biases);
      const std::int64_t list =
          batch.list_index(head_ - batch.first_head, first_block_ + lane - batch.first_block);
      std::ranges::copy(biases, batch.biases + list * sample_.parts() + first_part);
    }
  }

 private:
  using Lanes = std::array<float, kMaxWidth>;

  struct Softmax {
    alignas(kLineBytes) Lanes max;
    alignas(kLineBytes) Lanes sum;
  };

  /// A softmax over one part alone. It leaves `weights` that are 1 for the largest logit.
  void weigh_part(int part, float* weights, Softmax& softmax) {
    const sparse::Grouping& keys = sample_.keys;
    const int key_head = head_ / sample_.group_heads();
    const int count = std::clamp(*keys.live - part * kPartRows, 0, kPartRows);
    for (int key = 0; key < count; ++key)
      load_row(keys.rows.from(keys.order(key_head)[part * kPartRows + key], key_head), {}, head_dim_,
               keys_[key]);
    softmax.max.fill(-kInfinity);
    softmax.sum.fill(0);
    if (count > 0) {
      kernel_.step({.queries = probes_.data(),
                    .keys = keys_.all(),
                    .values = {},
                    .mask = {.end = count},
                    .scores = weights,
                    .output = nullptr,
                    .max = softmax.max.data(),
                    .sum = softmax.sum.data(),
                    .peak_exponent = 0,
                    .softcap = 0,
                    .transfer = nullptr});
    }
    std::fill(weights + count * width_, weights + kPartRows * width_, 0.0F);
  }

  const sparse::Sample& sample_;
  const PanelKernel& kernel_;
  int width_;
  int head_dim_;
  int head_ = 0;
  int first_block_ = 0;
  int lanes_ = 0;
  Buffer probes_;
  RowBuffer keys_;
  Buffer weights_;
};

/// Calls `visit(panel, key block)` for each panel of these probes, and each of the first `key_blocks`.
template <typename Visit>
void for_each_panel(const sparse::Sample& sample, sparse::ProbeRange range, int key_blocks,
                    const PanelKernel& kernel, int threads, Visit visit) {
  constexpr int kTaskBlocks = 16;
  const int panel_count = ceil_div(range.blocks, kernel.width);
  const std::int64_t tasks_per_head = std::int64_t{ceil_div(key_blocks, kTaskBlocks)} * panel_count;
  const auto run = [&](ProbePanel& panel, std::int64_t task) {
    const int head = range.first_head + static_cast<int>(task / tasks_per_head);
    const int first = static_cast<int>(task % tasks_per_head / panel_count) * kTaskBlocks;
    const int block = range.first_block + static_cast<int>(task % panel_count) * kernel.width;
    panel.load(head, block, range.end_block());
    for (int key_block = first; key_block < std::min(first + kTaskBlocks, key_blocks); ++key_block)
      visit(panel, key_block);
  };
  run_tasks<ProbePanel>(range.heads * tasks_per_head, threads, run, sample, kernel);
}

}  // namespace

void weigh_blocks(const sparse::Sample& sample, const PanelKernel& kernel, int threads) {
  const sparse::ProbeRange range = sample.weighed;
  for_each_panel(sample, range, sample.keys.live_blocks(), kernel, threads,
                 [](ProbePanel& panel, int key_block) { panel.weigh(key_block); });
#pragma omp parallel for num_threads(threads)
  for (int probe = 0; probe < range.heads * range.blocks; ++probe)
    plan::rank_probe<plan::SingleThread>(sample, probe);
}

void find_threshold(const sparse::Sample& sample) {
  plan::RadixSelect select;
  plan::find_threshold<plan::SingleThread>(sample, select);
}

void fit_summaries(const sparse::Sample& sample, const sparse::QueryBatch& batch, const PanelKernel& kernel,
                   int threads) {
#pragma omp parallel for num_threads(threads)
  for (int list = 0; list < batch.lists(); ++list) plan::write_list<plan::SingleThread>(sample, batch, list);
  for_each_panel(sample, {batch.first_head, batch.heads, batch.first_block, batch.blocks},
                 sample.keys.blocks(), kernel, threads,
                 [&](ProbePanel& panel, int key_block) { panel.fit(batch, key_block); });
}

}  // namespace braid::cpu
