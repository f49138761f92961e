// Finds the steps of one tile, and what each of its queries sees in them.
//
// Every query keeps a cursor on its current run of visible keys. Three numbers sum the cursors up: the first
// start, the last start and the first stop. Between the last two all queries see all keys, so an ordinary
// step costs a few comparisons, and the cursors are only touched where a run ends. In most tiles all queries have the same runs, and one cursor for each member of the team stands for them all.
#pragma once

#include <climits>
#include <cstdint>

#include "plan/plan.h"

namespace braid::plan {

struct alignas(16) RowCursor {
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

/// Where a walk stands. With the cursors, it lets one team begin a walk and another go on with it.
struct Place {
  std::int64_t map_offset = 0;
  int first_query = 0;
  int cursor_count = 0;
  int key = 0;
  int end = 0;
  int piece = 0;
  int piece_start = 0;
  int piece_end = 0;
  int first_start = 0;
  int last_start = 0;
  int first_stop = 0;
};

template <typename Team, int kTileRows, int kStepKeys>
class Walk {
 public:
  static_assert(kStepKeys <= Bits::kSize && kTileRows % Team::kSize == 0);

  /// The team shares `cursors`.
  BRAID_HOST_DEVICE Walk(const Plan& plan, RowCursor (&cursors)[kTileRows], const Place& place)
      : plan_(plan), cursors_(cursors), at_(place) {}

  /// `is_live(row)` is false for the tile's hidden rows, and beyond its end.
  template <typename IsLive>
  BRAID_HOST_DEVICE Walk(const Plan& plan, RowCursor (&cursors)[kTileRows], const Tile& tile, const Leg& leg, IsLive is_live)
      : Walk(plan, cursors, {.map_offset = plan.maps.offset_of(tile),
                             .first_query = tile.first_query,
                             .end = leg.end,
                             .piece = leg.first_piece,
                             .piece_start = leg.begin,
                             .piece_end = plan.key_starts[leg.first_piece + 1]}) {
    const Band* bands = plan.bands.data();
    const int first = tile.sample * plan.band_sample_stride + tile.first_query;
    const int first_band = last_where(plan.bands.size() - 1, [&](int at) { return bands[at].first_query <= first; });
    const bool alike = Team::agree(!plan.has_diagonals && first + tile.rows.size() <= bands[first_band + 1].first_query);
    at_.cursor_count = alike ? Team::kSize : kTileRows;
    for_each_cursor([&](int row, RowCursor& cursor) {
      const Band* band = bands + first_band;
      while (!alike && row < tile.rows.size() && band[1].first_query - row <= first) ++band;
      cursor = {0, 0, alike || is_live(row) ? band[0].first_range : -1, band[1].first_range};
    });
    seek(leg.begin);
  }

  [[nodiscard]] BRAID_HOST_DEVICE const Place& place() const { return at_; }
  [[nodiscard]] BRAID_HOST_DEVICE bool done() const { return Team::agree(at_.key >= at_.end); }

  /// Moves past whole steps that hide nothing and need no dense mask, and returns their keys. There may be none,
  /// and the walk is not done afterwards.
  BRAID_HOST_DEVICE Span take_open_steps() {
    int limit = at_.key < at_.last_start ? at_.key : min_of(at_.piece_end, at_.first_stop);
    if (plan_.maps.seen != nullptr) {
      const int from = at_.key / kWordBits * kWordBits;
      const int closed = find_bit(from, [&](std::int64_t word) {
        return ~(plan_.maps.seen[word] & (plan_.maps.plain != nullptr ? plan_.maps.plain[word] : ~0U));
      });
      limit = min_of(limit, min_of(closed, from + kKeysAtOnce));
    }
    const int begin = at_.key;
    at_.key += max_of(limit - 1 - begin, 0) / kStepKeys * kStepKeys;
    return {at_.piece, begin - at_.piece_start, at_.key - at_.piece_start};
  }

  /// A step starts at a key that some query may see, and stays in that key's piece.
  [[nodiscard]] BRAID_HOST_DEVICE Step step() const {
    Step step{.keys = {at_.piece, at_.key - at_.piece_start, step_end() - at_.piece_start},
              .first_key = at_.key,
              .hides = !runs_cover_step()};
    if (plan_.maps.seen != nullptr) {
      const Bits live = live_keys();
      step.hides = step.hides || (Bits::first(step.keys.size()) - live).any();
      step.dense = plan_.maps.plain != nullptr && (live - Bits::window(plan_.maps.plain + at_.map_offset, at_.key)).any();
    }
    return step;
  }

  /// Gives each row the step's keys that it sees, and returns those that some row sees. A row that is not live
  /// gets all of those: its result is dropped, and a row with keys costs less than one without. It may be called
  /// once for each step, after `step`.
  BRAID_HOST_DEVICE Bits describe(Bits (&rows)[kTileRows]) {
    const Bits live = live_keys();
    if (runs_cover_step()) {
      for (int first = 0; first < kTileRows; first += Team::kSize) rows[first + Team::rank()] = live;
      return live;
    }
    Bits seen{};
    for_each_cursor([&](int row, RowCursor& cursor) {
      if (cursor.next_range < 0) return;
      Bits bits{};
      for (;; next_run(row, cursor)) {
        bits = bits | (Bits::first(cursor.stop - at_.key) - Bits::first(cursor.start - at_.key));
        if (cursor.stop >= step_end()) break;
      }
      bits = bits & live;
      rows[row] = bits;
      seen = seen | bits;
    });
    seen = Bits::generate([&](int index) { return Team::unite(seen.words[index]); });
    for (int first = 0; first < kTileRows; first += Team::kSize) {
      const int row = first + Team::rank();
      if (first >= at_.cursor_count || cursors_[row].next_range < 0) rows[row] = seen;
    }
    return seen;
  }

  BRAID_HOST_DEVICE void advance() { seek(step_end()); }

 private:
  static constexpr int kNever = INT_MAX;
  static constexpr int kKeysAtOnce = Team::kSize * kWordBits;

  template <typename Visit>
  BRAID_HOST_DEVICE void for_each_cursor(Visit visit) {
    BRAID_UNROLL(1)
    for (int first = 0; Team::agree(first < at_.cursor_count); first += Team::kSize) visit(first + Team::rank(), cursors_[first + Team::rank()]);
  }

  [[nodiscard]] BRAID_HOST_DEVICE int step_end() const { return min_of(at_.key + kStepKeys, at_.piece_end); }

  [[nodiscard]] BRAID_HOST_DEVICE bool runs_cover_step() const {
    return Team::agree(at_.last_start <= at_.key && step_end() <= at_.first_stop);
  }

  [[nodiscard]] BRAID_HOST_DEVICE Bits live_keys() const {
    const Bits keys = Bits::first(step_end() - at_.key);
    return plan_.maps.seen == nullptr ? keys : keys & Bits::window(plan_.maps.seen + at_.map_offset, at_.key);
  }

  /// Moves to the first key from `key` on that both the ranges and the map allow.
  BRAID_HOST_DEVICE void seek(int key) {
    for (at_.key = key; !done();) {
      if (Team::agree(at_.key >= at_.first_stop)) catch_up();
      key = at_.key = max_of(at_.key, at_.first_start);
      if (plan_.maps.seen != nullptr) at_.key = next_seen();
      if (Team::agree(at_.key == key)) break;
    }
    while (!done() && Team::agree(at_.key >= at_.piece_end)) {
      at_.piece_start = at_.piece_end;
      at_.piece_end = plan_.key_starts[++at_.piece + 1];
    }
  }

  /// Moves every cursor to a run that ends after the current key.
  BRAID_HOST_DEVICE void catch_up() {
    int first_start = kNever;
    int last_start = 0;
    int first_stop = kNever;
    for_each_cursor([&](int row, RowCursor& cursor) {
      if (cursor.next_range < 0) return;
      while (cursor.stop <= at_.key) next_run(row, cursor);
      first_start = min_of(first_start, cursor.start);
      last_start = max_of(last_start, cursor.start);
      first_stop = min_of(first_stop, cursor.stop);
    });
    at_.first_start = Team::min(first_start);
    at_.last_start = Team::max(last_start);
    at_.first_stop = Team::min(first_stop);
  }

  BRAID_HOST_DEVICE void next_run(int row, RowCursor& cursor) const {
    while (cursor.next_range < cursor.end_range) {
      const Range range = plan_.ranges[cursor.next_range++];
      cursor.start = range.start_for(at_.first_query + row);
      cursor.stop = range.stop_for(at_.first_query + row);
      if (cursor.start < cursor.stop) return;
    }
    cursor.start = cursor.stop = kNever;
  }

  [[nodiscard]] BRAID_HOST_DEVICE int next_seen() const {
    for (int from = at_.key / kWordBits * kWordBits; Team::agree(from < at_.end); from += kKeysAtOnce) {
      const int found = find_bit(from, [&](std::int64_t word) { return plan_.maps.seen[word]; });
      if (found != kNever) return found;
    }
    return kNever;
  }

  /// Each member reads a word of the maps, from key `from` on. Returns the first key, not before the current
  /// one, whose bit is set.
  template <typename ReadWord>
  [[nodiscard]] BRAID_HOST_DEVICE int find_bit(int from, ReadWord read_word) const {
    const int first = from + Team::rank() * kWordBits;
    const std::uint32_t word =
        first < at_.end ? read_word(at_.map_offset + first / kWordBits) & ~0U << max_of(at_.key - first, 0) : 0;
    return Team::min(word != 0 ? first + lowest_bit(word) : kNever);
  }

  const Plan& plan_;
  RowCursor (&cursors_)[kTileRows];
  Place at_;
};

}  // namespace braid::plan
