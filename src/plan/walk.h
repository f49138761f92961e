// Finds the steps of one tile, and what each of its queries sees in them.
//
// Every query keeps a cursor on its current run of visible keys. Three numbers sum the cursors up: the first
// start, the last start and the first stop. Between the last two all queries see all keys, so an ordinary
// step costs a few comparisons, and the cursors are only touched where a run ends.
#pragma once

#include <climits>
#include <cstdint>

#include "plan/plan.h"

namespace braid::plan {

struct RowCursor {
  int start;
  int stop;
  int next_range;  ///< Negative for a row that is hidden, or beyond the tile.
  int end_range;
};

struct Step {
  Span keys{};
  int first_key = 0;   ///< `keys.begin`, numbered through all the pieces.
  bool hides = false;  ///< Whether `describe` may find one of these keys hidden from a query.
  bool dense = false;  ///< Whether the dense mask has to be applied as well.
};

template <typename Team, int kTileRows, int kStepKeys>
class Walk {
 public:
  static_assert(kStepKeys <= Bits::kSize && kTileRows % Team::kSize == 0);

  /// `is_live(row)` is false for the tile's hidden rows, and beyond its end. The team shares `cursors`.
  template <typename IsLive>
  BRAID_HOST_DEVICE Walk(const Plan& plan, const Tile& tile, const Leg& leg, RowCursor (&cursors)[kTileRows],
                         IsLive is_live)
      : plan_(plan),
        cursors_(cursors),
        map_offset_(plan.maps.offset_of(tile)),
        first_query_(tile.first_query),
        end_(leg.end),
        piece_(leg.first_piece),
        piece_start_(leg.begin),
        piece_end_(plan.key_starts[leg.first_piece + 1]) {
    const Band* bands = plan.bands.data();
    const int first = tile.sample * plan.band_sample_stride + tile.first_query;
    for_each_row([&](int row, RowCursor& cursor) {
      const int band =
          last_where(plan.bands.size() - 1, [&](int at) { return bands[at].first_query - row <= first; });
      cursor = {0, 0, is_live(row) ? bands[band].first_range : -1, bands[band + 1].first_range};
    });
    seek(leg.begin);
  }

  [[nodiscard]] BRAID_HOST_DEVICE bool done() const { return key_ >= end_; }

  /// A step starts at a key that some query may see, and stays in that key's piece.
  [[nodiscard]] BRAID_HOST_DEVICE Step step() const {
    Step step{.keys = {piece_, key_ - piece_start_, step_end() - piece_start_},
              .first_key = key_,
              .hides = key_ < last_start_ || step_end() > first_stop_};
    if (plan_.maps.seen != nullptr) {
      const Bits live = live_keys();
      step.hides = step.hides || (Bits::first(step.keys.size()) - live).any();
      step.dense =
          plan_.maps.plain != nullptr && (live - Bits::window(plan_.maps.plain + map_offset_, key_)).any();
    }
    return step;
  }

  /// Gives each row the step's keys that it sees, and returns those that some row sees. A row that is not
  /// live gets all of those: its result is dropped, and a row with keys costs less than one without. It may
  /// be called once for each step, after `step`.
  BRAID_HOST_DEVICE Bits describe(Bits (&rows)[kTileRows]) {
    const Bits live = live_keys();
    Bits seen{};
    for_each_row([&](int row, RowCursor& cursor) {
      if (cursor.next_range < 0) return;
      Bits bits{};
      for (;; next_run(row, cursor)) {
        bits = bits | (Bits::first(cursor.stop - key_) - Bits::first(cursor.start - key_));
        if (cursor.stop >= step_end()) break;
      }
      bits = bits & live;
      rows[row] = bits;
      seen = seen | bits;
    });
    seen = Bits::generate([&](int index) { return Team::unite(seen.words[index]); });
    for_each_row([&](int row, const RowCursor& cursor) {
      if (cursor.next_range < 0) rows[row] = seen;
    });
    return seen;
  }

  BRAID_HOST_DEVICE void advance() { seek(step_end()); }

 private:
  static constexpr int kNever = INT_MAX;

  template <typename Visit>
  BRAID_HOST_DEVICE void for_each_row(Visit visit) {
    BRAID_UNROLL(1)
    for (int row = Team::rank(); row < kTileRows; row += Team::kSize) visit(row, cursors_[row]);
  }

  [[nodiscard]] BRAID_HOST_DEVICE int step_end() const { return min_of(key_ + kStepKeys, piece_end_); }

  [[nodiscard]] BRAID_HOST_DEVICE Bits live_keys() const {
    const Bits keys = Bits::first(step_end() - key_);
    return plan_.maps.seen == nullptr ? keys : keys & Bits::window(plan_.maps.seen + map_offset_, key_);
  }

  /// Moves to the first key from `key` on that both the ranges and the map allow.
  BRAID_HOST_DEVICE void seek(int key) {
    for (key_ = key; !done();) {
      if (key_ >= first_stop_) catch_up();
      key = key_ = max_of(key_, first_start_);
      if (plan_.maps.seen != nullptr) key_ = next_seen();
      if (key_ == key) break;
    }
    while (!done() && key_ >= piece_end_) {
      piece_start_ = piece_end_;
      piece_end_ = plan_.key_starts[++piece_ + 1];
    }
  }

  /// Moves every cursor to a run that ends after the current key.
  BRAID_HOST_DEVICE void catch_up() {
    first_start_ = first_stop_ = kNever;
    last_start_ = 0;
    for_each_row([&](int row, RowCursor& cursor) {
      if (cursor.next_range < 0) return;
      while (cursor.stop <= key_) next_run(row, cursor);
      first_start_ = min_of(first_start_, cursor.start);
      last_start_ = max_of(last_start_, cursor.start);
      first_stop_ = min_of(first_stop_, cursor.stop);
    });
    first_start_ = Team::min(first_start_);
    last_start_ = Team::max(last_start_);
    first_stop_ = Team::min(first_stop_);
  }

  BRAID_HOST_DEVICE void next_run(int row, RowCursor& cursor) const {
    while (cursor.next_range < cursor.end_range) {
      const Range range = plan_.ranges[cursor.next_range++];
      cursor.start = range.start_for(first_query_ + row);
      cursor.stop = range.stop_for(first_query_ + row);
      if (cursor.start < cursor.stop) return;
    }
    cursor.start = cursor.stop = kNever;
  }

  [[nodiscard]] BRAID_HOST_DEVICE int next_seen() const {
    const std::uint32_t* map = plan_.maps.seen + map_offset_;
    for (int from = key_ / kWordBits * kWordBits; from < end_; from += Team::kSize * kWordBits) {
      const int first = from + Team::rank() * kWordBits;
      const std::uint32_t word = first < end_ ? map[first / kWordBits] & ~0U << max_of(key_ - first, 0) : 0;
      const int found = Team::min(word != 0 ? first + lowest_bit(word) : kNever);
      if (found != kNever) return found;
    }
    return kNever;
  }

  const Plan& plan_;
  RowCursor (&cursors_)[kTileRows];
  std::int64_t map_offset_;
  int first_query_;
  int end_;
  int piece_;
  int piece_start_;
  int piece_end_;
  int key_ = 0;
  int first_start_ = 0;
  int last_start_ = 0;
  int first_stop_ = 0;
};

}  // namespace braid::plan
