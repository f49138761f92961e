// Shared by all attention kernels: a tile's layout in panels, and the iteration over its steps.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <limits>

#include "cpu/buffer.h"
#include "cpu/element.h"
#include "cpu/rowwise.h"
#include "plan/block_iterator.h"
#include "plan/thread_group.h"

namespace braid::cpu {

/// A multiple of every kernel's panel width. Each step is widened to fp32 once for this many rows.
inline constexpr int kTileRows = 256;
inline constexpr int kStepKeys = 128;

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// A tile in panels of [channels][width].
struct PanelLayout {
  int width;
  int channels;

  /// The offset of a row's channel 0.
  [[nodiscard]] std::ptrdiff_t offset_of(int row) const {
    const int lane = row % width;
    return std::ptrdiff_t{row - lane} * channels + lane;
  }

  void scatter(const float* from, float* panels, int row) const {
    float* target = panels + offset_of(row);
    for (int channel = 0; channel < channels; ++channel, target += width) *target = from[channel];
  }

  void gather(const float* panels, int row, float* to) const {
    const float* source = panels + offset_of(row);
    for (int channel = 0; channel < channels; ++channel, source += width) to[channel] = *source;
  }
};

/// The base of one thread's mainloop. It iterates over a tile one step at a time, and masks each panel.
class TileWorker {
 protected:
  TileWorker(const Forward& forward, const plan::Plan& plan, const PanelKernel& kernel)
      : forward_(forward),
        plan_(plan),
        kernel_(kernel),
        width_(kernel.width),
        layout_{width_, forward.signature.head_dim},
        value_layout_{width_, forward.signature.value_dim},
        bias_(plan.dense_mask.present() ? kStepKeys * width_ : 0) {}

  /// `mask` is that of the tile's piece, and `seen` the result of a dead-key scan. Returns whether any row is
  /// live.
  bool take_tile(const plan::Tile& tile, const Input& mask, const Input& seen = {}) {
    tile_ = tile;
    for (int row = 0; row < kTileRows; ++row) {
      is_live_[row] = row < tile.rows.size() && is_live(mask, site_of(row)) &&
                      is_live(seen, {tile.sample, tile.first_query + row, tile.head});
    }
    return std::ranges::any_of(is_live_, std::identity());
  }

  [[nodiscard]] Site site_of(int row) const { return {tile_.sample, tile_.rows.begin + row, tile_.head}; }
  [[nodiscard]] int padded_rows() const { return round_up(tile_.rows.size(), width_); }
  [[nodiscard]] int group_heads() const { return forward_.signature.heads / forward_.signature.key_heads; }

  /// Dead rows are zeroed, since P = 0 would not cancel a NaN.
  void load_panels(const Input& tensor, const PanelLayout& layout, Buffer& panels) const {
    for (int row = 0; row < padded_rows(); ++row) {
      Row values{};
      if (is_live_[row]) load_row(tensor, site_of(row), layout.channels, values.data());
      layout.scatter(values.data(), panels.data(), row);
    }
  }

  /// Calls `visit(step, seen)` for a query head, where `seen` holds the keys that some row sees. Steps end on
  /// such a key.
  template <typename Visit>
  void for_each_step(int head, const plan::ShiftGroup& shift_group, Visit visit) {
    plan::Tile tile = tile_;
    tile.head = head_ = head;
    plan::visit_iterator<plan::SingleThread, kStepKeys>(
        plan_, cursors_, tile, shift_group, [&](int row) { return is_live_[row]; },
        [&](auto& iterator) {
          while (!iterator.done()) {
            const plan::StepRun run = iterator.run();
            visit_run(run, run.hides ? iterator.build_masks(visible_) : plan::Bits::first(kStepKeys), visit);
            iterator.move_past(run);
          }
        });
  }

  /// Calls `visit(first row, mask)` for each panel that sees some of the step.
  template <typename Visit>
  void for_each_panel(const plan::StepRun& step, Visit visit) {
    for (int first = 0; first < tile_.rows.size(); first += width_) {
      if (const PanelMask mask = mask_of(step, first); mask.begin < mask.end) visit(first, mask);
    }
  }

  const Forward& forward_;
  const plan::Plan& plan_;
  const PanelKernel& kernel_;
  int width_;
  PanelLayout layout_;        ///< Of queries or keys.
  PanelLayout value_layout_;  ///< Of values or outputs.
  plan::Tile tile_;
  int head_ = 0;  ///< The query head of the current step.
  std::array<bool, kTileRows> is_live_{};

 private:
  /// The mask of the panel that starts at `first_row`. It is valid until the next call, and may be empty.
  PanelMask mask_of(const plan::StepRun& step, int first_row) {
    PanelMask mask{.end = step.keys.size()};
    if (step.hides) {
      plan::Bits seen{};
      for (int lane = 0; lane < width_; ++lane) {
        const plan::Bits& bits = visible_[row_within_tile(first_row + lane)];
        for (int word = 0; word < plan::Bits::kWords; ++word) words_[word * width_ + lane] = bits.words[word];
        seen = seen | bits;
      }
      while (mask.end > 0 && !seen.has(mask.end - 1)) --mask.end;
      while (mask.begin < mask.end && !seen.has(mask.begin)) ++mask.begin;
      mask.visible = words_;
    }
    if (step.dense && mask.begin < mask.end) {
      if (!load_bias(step, first_row)) return {};
      mask.bias = bias_.data();
    }
    return mask;
  }

  template <typename Visit>
  static void visit_run(const plan::StepRun& run, const plan::Bits& seen, Visit& visit) {
    for (int first = 0; first < run.keys.size() && seen.any(); first += kStepKeys) {
      plan::StepRun step = run;
      step.first_key += first;
      step.keys.begin += first;
      step.keys.end = std::min(step.keys.begin + kStepKeys, run.keys.end);
      while (!seen.has(step.keys.size() - 1)) --step.keys.end;
      visit(step, seen);
    }
  }

  /// Lanes beyond the tile repeat its last row.
  [[nodiscard]] int row_within_tile(int row) const {
    return std::max(std::min(row, tile_.rows.size() - 1), 0);
  }

  /// Returns false if the dense mask hides everything from the panel.
  bool load_bias(const plan::StepRun& step, int first_row) {
    const PanelLayout layout{width_, step.keys.size()};
    float entries[kStepKeys];
    bool sees = false;
    for (int lane = 0; lane < width_; ++lane) {
      load_row(plan_.dense_mask.from_channel(step.first_key),
               {tile_.sample, tile_.first_query + row_within_tile(first_row + lane), head_}, layout.channels,
               entries);
      sees = sees ||
             std::any_of(entries, entries + layout.channels, [](float entry) { return entry != -kInfinity; });
      layout.scatter(entries, bias_.data(), lane);
    }
    return sees;
  }

  Buffer bias_;
  plan::Bits visible_[kTileRows]{};
  plan::RowCursor cursors_[kTileRows]{};
  alignas(64) std::uint32_t words_[plan::Bits::kWords * kMaxWidth]{};
};

}  // namespace braid::cpu
