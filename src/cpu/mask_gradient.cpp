// The mask's gradient is P * (dO V^T - delta), summed over the axes that the mask broadcasts. It has a pass
// of its own, in which one thread runs all the tiles that share an element, so the sums are in a fixed order.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <ranges>

#include "cpu/attention.h"
#include "cpu/logit.h"
#include "cpu/parallel.h"
#include "cpu/tile.h"

namespace braid::cpu {
namespace {

/// One thread's buffers, and its mainloop over a key tile for one query head.
class MaskWorker : TileWorker {
 public:
  MaskWorker(const Backward& problem, const plan::Plan& plan, std::span<const QueryTerms> terms,
             const PanelKernel& kernel)
      : TileWorker(problem.forward, plan, kernel),
        problem_(problem),
        terms_(terms),
        query_count_(total_rows(problem.forward.queries)),
        keys_(kTileRows * layout_.channels),
        values_(kTileRows * value_layout_.channels),
        queries_(kStepKeys, layout_.channels),
        out_gradients_(kStepKeys, value_layout_.channels),
        scores_(kStepKeys * width_),
        weight_gradients_(kStepKeys * width_) {}

  void run(int sample, int head, int number) {
    const plan::Tile tile = plan_.tile(sample, head / group_heads(), number);
    const KeyOperand& piece = forward_.keys[tile.rows.piece];
    take_tile(tile, piece.mask);
    load_panels(piece.k, layout_, keys_);
    load_panels(piece.v, value_layout_, values_);
    for_each_step(head, plan_.shift_groups[0],
                  [&](const plan::StepRun& step, const plan::Bits& seen) { take_step(step, seen); });
  }

 private:
  void load_queries(const plan::Span& rows) {
    for (int query = 0; query < rows.size(); ++query) {
      const Site site{tile_.sample, rows.begin + query, head_};
      load_row(forward_.queries[rows.piece].q, site, layout_.channels, queries_[query]);
      load_row(problem_.results[rows.piece].out, site, value_layout_.channels, out_gradients_[query]);
      for (int channel = 0; channel < layout_.channels; ++channel) queries_[query][channel] *= forward_.scale;
    }
  }

  void take_step(const plan::StepRun& step, const plan::Bits& seen) {
    load_queries(step.keys);
    for_each_panel(step, [&](int first, const PanelMask& mask) {
      kernel_.score(queries_.all(), mask.end, keys_.data() + layout_.offset_of(first), scores_.data());
      kernel_.score(out_gradients_.all(), mask.end, values_.data() + value_layout_.offset_of(first),
                    weight_gradients_.data());
      for (int query = mask.begin; query < mask.end; ++query) {
        if (seen.has(query)) add_row({mask, width_, forward_.softcap}, step, query, first);
      }
    });
  }

  /// Adds the gradients of one query's logits, for the panel of keys that starts at `first`.
  void add_row(const PanelLogits& logits, const plan::StepRun& step, int query, int first) {
    const Site site{tile_.sample, step.first_key + query, head_};
    const QueryTerms& terms =
        terms_[(std::size_t{1} * site.sample * forward_.signature.heads + site.head) * query_count_ +
               site.row];
    if (terms.lse == kInfinity) return;
    const Output target = problem_.mask_gradient.from_channel(tile_.first_query + first);
    for (int lane = 0, at = query * width_; lane < width_; ++lane, ++at) {
      const Logit logit = logits.of(scores_.data()[at], query, lane);
      if (!is_live_[first + lane] || logit.is_masked()) continue;
      // A rounded LSE can be below a huge logit, so P is clamped to 1.
      const float weight = flushed_exp(std::min((logit.value - terms.lse) - terms.remainder, 0.0F));
      target.at<float>(site)[lane * target.channel_stride] +=
          weight * (weight_gradients_.data()[at] - terms.delta);
    }
  }

  const Backward& problem_;
  std::span<const QueryTerms> terms_;
  int query_count_;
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
  const auto run = [&](MaskWorker& worker, std::int64_t work) {
    const int of_samples = static_cast<int>(work / tiles.items / heads.items);
    const int of_heads = static_cast<int>(work / tiles.items % heads.items);
    const int of_tiles = static_cast<int>(work % tiles.items);
    for (const int sample : samples.indices(of_samples)) {
      for (const int head : heads.indices(of_heads)) {
        for (const int tile : tiles.indices(of_tiles)) worker.run(sample, head, tile);
      }
    }
  };
  run_tasks<MaskWorker>(work_count, threads, run, problem, plan, terms, kernel);
}

}  // namespace braid::cpu
