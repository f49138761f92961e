// The mask's gradient is P * (dO V^T - delta), summed over the axes that the mask broadcasts. It has a pass
// of its own, in which one thread runs all the tiles that share an element, so the sums are in a fixed order.
#include "cpu/mask_gradient.h"

#include <omp.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <ranges>
#include <vector>

#include "cpu/buffer.h"
#include "cpu/logit.h"
#include "cpu/rowwise.h"
#include "cpu/tile.h"

namespace braid::cpu {
namespace {

/// One thread's buffers, and its mainloop over a key tile for one query head.
class MaskWorker {
 public:
  MaskWorker(const Backward& problem, const plan::Plan& plan, std::span<const QueryTerms> terms,
             const PanelKernel& kernel)
      : stepper_(plan, kernel.width),
        problem_(problem),
        signature_(problem.forward.signature),
        plan_(plan),
        terms_(terms),
        kernel_(kernel),
        query_count_(total_rows(problem.forward.queries)),
        key_layout_{kernel.width, signature_.head_dim},
        value_layout_{kernel.width, signature_.value_dim},
        keys_(kTileRows * signature_.head_dim),
        values_(kTileRows * signature_.value_dim),
        queries_(kStepKeys, signature_.head_dim),
        out_gradients_(kStepKeys, signature_.value_dim),
        scores_(kStepKeys * kernel.width),
        weight_gradients_(kStepKeys * kernel.width) {}

  void run(int sample, int head, int number) {
    key_head_ = head / (signature_.heads / signature_.key_heads);
    tile_ = plan_.tile(sample, key_head_, number);
    tile_.head = head;
    load_keys();
    const auto is_live = [&](int row) { return row_is_live(row); };
    stepper_.for_each_step(tile_, plan_.shift_groups[0], is_live,
                           [&](const plan::StepRun& step, const plan::Bits& seen) { take_step(step, seen); });
  }

 private:
  [[nodiscard]] const KeyOperand& piece() const { return problem_.forward.keys[tile_.rows.piece]; }
  [[nodiscard]] Site site_of(int row) const { return {tile_.sample, tile_.rows.begin + row, key_head_}; }
  [[nodiscard]] bool row_is_live(int row) const {
    return row < tile_.rows.size() && is_live(piece().mask, site_of(row));
  }

  void load_keys() {
    for (int row = 0; row < round_up(tile_.rows.size(), kernel_.width); ++row) {
      Row key{};
      Row value{};
      is_live_[row] = row_is_live(row);
      if (is_live_[row]) {
        load_row(piece().k, site_of(row), signature_.head_dim, key.data());
        load_row(piece().v, site_of(row), signature_.value_dim, value.data());
      }
      key_layout_.scatter(key.data(), keys_.data(), row);
      value_layout_.scatter(value.data(), values_.data(), row);
    }
  }

  void load_queries(const plan::Span& rows) {
    for (int query = 0; query < rows.size(); ++query) {
      const Site site{tile_.sample, rows.begin + query, tile_.head};
      load_row(problem_.forward.queries[rows.piece].q, site, signature_.head_dim, queries_[query]);
      load_row(problem_.results[rows.piece].out, site, signature_.value_dim, out_gradients_[query]);
      for (int channel = 0; channel < signature_.head_dim; ++channel)
        queries_[query][channel] *= problem_.forward.scale;
    }
  }

  void take_step(const plan::StepRun& step, const plan::Bits& seen) {
    load_queries(step.keys);
    for (int first = 0; first < tile_.rows.size(); first += kernel_.width) {
      const PanelMask mask = stepper_.mask_of(step, first);
      if (mask.begin == mask.end) continue;
      kernel_.score(queries_.all(), mask.end, keys_.data() + key_layout_.offset_of(first), scores_.data());
      kernel_.score(out_gradients_.all(), mask.end, values_.data() + value_layout_.offset_of(first),
                    weight_gradients_.data());
      for (int query = mask.begin; query < mask.end; ++query) {
        if (seen.has(query)) add_row({mask, kernel_.width, problem_.forward.softcap}, step, query, first);
      }
    }
  }

  /// Adds the gradients of one query's logits, for the panel of keys that starts at `first`.
  void add_row(const PanelLogits& logits, const plan::StepRun& step, int query, int first) {
    const Site site{tile_.sample, step.first_key + query, tile_.head};
    const QueryTerms& terms =
        terms_[(std::size_t{1} * site.sample * signature_.heads + site.head) * query_count_ + site.row];
    if (terms.lse == kInfinity) return;
    const Output target = problem_.mask_gradient.from_channel(tile_.first_query + first);
    for (int lane = 0, at = query * kernel_.width; lane < kernel_.width; ++lane, ++at) {
      const Logit logit = logits.of(scores_.data()[at], query, lane);
      if (!is_live_[first + lane] || logit.is_masked()) continue;
      // A rounded LSE can be below a huge logit, so P is clamped to 1.
      const float weight = flushed_exp(std::min((logit.value - terms.lse) - terms.remainder, 0.0F));
      target.at<float>(site)[lane * target.channel_stride] +=
          weight * (weight_gradients_.data()[at] - terms.delta);
    }
  }

  Stepper stepper_;
  const Backward& problem_;
  const Signature& signature_;
  const plan::Plan& plan_;
  std::span<const QueryTerms> terms_;
  const PanelKernel& kernel_;
  int query_count_;
  PanelLayout key_layout_;
  PanelLayout value_layout_;
  plan::Tile tile_;  ///< With the query head.
  int key_head_ = 0;
  std::array<bool, kTileRows> is_live_{};
  Buffer keys_;
  Buffer values_;
  RowBuffer queries_;
  RowBuffer out_gradients_;
  Buffer scores_;
  Buffer weight_gradients_;
};

/// Samples, heads or key tiles. If the mask broadcasts the axis, they are one work item, and run in turn.
struct MaskAxis {
  int items;
  int length;  ///< Of each item.

  MaskAxis(int size, std::int64_t stride) : items(stride != 0 ? size : 1), length(stride != 0 ? 1 : size) {}

  [[nodiscard]] auto indices(int item) const { return std::views::iota(item, item + length); }
};

}  // namespace

void add_mask_gradient(const Backward& problem, const plan::Plan& plan, std::span<const QueryTerms> terms,
                       const PanelKernel& kernel, int threads) {
  const Signature& signature = problem.forward.signature;
  const MaskAxis samples(signature.samples, problem.mask_gradient.sample_stride);
  const MaskAxis heads(signature.heads, problem.mask_gradient.head_stride);
  const MaskAxis tiles(plan.tile_count(), problem.mask_gradient.channel_stride);
  const std::int64_t work_count = std::int64_t{samples.items} * heads.items * tiles.items;
  if (work_count == 0) return;

  threads = static_cast<int>(std::min<std::int64_t>(threads, work_count));
  std::vector<MaskWorker> workers = make_workers<MaskWorker>(threads, problem, plan, terms, kernel);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (std::int64_t work = 0; work < work_count; ++work) {
    const int of_samples = static_cast<int>(work / tiles.items / heads.items);
    const int of_heads = static_cast<int>(work / tiles.items % heads.items);
    const int of_tiles = static_cast<int>(work % tiles.items);
    MaskWorker& worker = workers[omp_get_thread_num()];
    for (const int sample : samples.indices(of_samples)) {
      for (const int head : heads.indices(of_heads)) {
        for (const int tile : tiles.indices(of_tiles)) worker.run(sample, head, tile);
      }
    }
  }
}

}  // namespace braid::cpu
