// What the forward and the backward pass share: how a tile lies in panels, and how it meets a step.
#pragma once

#include <algorithm>
#include <cstddef>
#include <limits>

#include "cpu/element.h"
#include "plan/team.h"
#include "plan/walk.h"

namespace braid::cpu {

/// A multiple of every kernel's panel width. Each step is widened to fp32 once for this many rows.
inline constexpr int kTileRows = 192;
inline constexpr int kStepKeys = 96;

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// A tile in panels of [channels][width].
struct PanelLayout {
  int width;
  int channels;

  /// Of a row's channel 0.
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

/// Walks tiles step by step, and spells out their masks.
class Stepper {
 public:
  using Walk = plan::Walk<plan::Solo, kTileRows, kStepKeys>;

  explicit Stepper(const plan::Plan& plan) : plan_(plan) {}

  template <typename IsLive>
  Walk begin(const plan::Tile& tile, const plan::Leg& leg, IsLive is_live) {
    tile_ = tile;
    return {plan_, cursors_, tile, leg, is_live};
  }

  /// Calls `visit(step, seen)`, where `seen` holds the step's keys that some row sees, its last among them.
  template <typename Visit>
  void for_each_step(Walk& walk, Visit visit) {
    while (!walk.done()) {
      const plan::Stride stride = walk.stride();
      const plan::Bits seen = stride.hides ? walk.describe(visible_) : plan::Bits::first(kStepKeys);
      for (int first = 0; first < stride.keys.size() && seen.any(); first += kStepKeys) {
        plan::Stride step = stride;
        step.first_key += first;
        step.keys.begin += first;
        step.keys.end = std::min(step.keys.begin + kStepKeys, stride.keys.end);
        while (!seen.has(step.keys.size() - 1)) --step.keys.end;
        visit(step, seen);
      }
      walk.move_past(stride);
    }
  }

  /// Turns all the masks into one bias of [keys][width] for a panel. Returns false if that hides everything.
  bool load_bias(const plan::Stride& step, int first_row, int width, float* bias) const {
    const int keys = step.keys.size();
    float entries[kStepKeys] = {};
    bool sees = false;
    for (int lane = 0; lane < width; ++lane) {
      const int row = std::min(first_row + lane, tile_.rows.size() - 1);
      if (step.dense) {
        load_row(plan_.dense_mask.from_channel(step.first_key),
                 {tile_.sample, tile_.first_query + row, tile_.head}, keys, entries);
      }
      float* target = bias + lane;
      for (int key = 0; key < keys; ++key, target += width) {
        *target = !step.hides || visible_[row].has(key) ? entries[key] : -kInfinity;
        sees |= *target != -kInfinity;
      }
    }
    return sees;
  }

 private:
  plan::Bits visible_[kTileRows]{};
  plan::RowCursor cursors_[kTileRows]{};
  const plan::Plan& plan_;
  plan::Tile tile_;
};

}  // namespace braid::cpu
