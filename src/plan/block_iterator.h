// Iterates over the steps of one tile under a block mask. It has the interface of StepIterator.
//
// All the tile's queries share one list, so it needs no cursors and no collective operation, and a step costs
// a few dozen instructions. Only the key maps and the diagonals of `causal` or a window can mask a step.
#pragma once

#include <cstdint>

#include "plan/plan.h"
#include "plan/step_iterator.h"

namespace braid::plan {

struct BlockIteratorState {
  const int* next_entry = nullptr;
  std::int64_t map_offset = 0;
  int entries_left = 0;
  int first_query = 0;
  int key = 0;
  int block_end = 0;
  int end = 0;  ///< No query sees a key from here on.
  int piece = 0;
  int piece_start = 0;
  int piece_end = 0;
};

template <typename Group, int kTileRows, int kStepKeys>
class BlockIterator {
 public:
  static_assert(kStepKeys <= Bits::kSize && kTileRows % Group::kSize == 0);

  BRAID_HOST_DEVICE BlockIterator(const Plan& plan, const BlockIteratorState& state)
      : plan_(plan), at_(state) {}

  /// The tile lies within one block of queries, and may be empty.
  BRAID_HOST_DEVICE BlockIterator(const Plan& plan, const Tile& tile, const ShiftGroup& shift_group)
      : BlockIterator(plan, {.map_offset = plan.maps.offset_of(tile),
                             .first_query = tile.first_query,
                             .piece = shift_group.first_piece,
                             .piece_start = shift_group.begin,
                             .piece_end = plan.key_starts[shift_group.first_piece + 1]}) {
    if (Group::uniform(tile.rows.size() == 0)) return;
    const int begin = max_of(shift_group.begin, range().start_for(tile.first_query));
    const std::span<const int> list = plan.blocks.from({tile.sample, tile.first_query, tile.head}, begin);
    at_.next_entry = list.data();
    at_.entries_left = static_cast<int>(list.size());
    at_.end = min_of(shift_group.end, range().stop_for(tile.first_query + tile.rows.size() - 1));
    seek(shift_group.begin);
  }

  [[nodiscard]] BRAID_HOST_DEVICE const BlockIteratorState& state() const { return at_; }
  [[nodiscard]] BRAID_HOST_DEVICE bool done() const { return Group::uniform(at_.key >= at_.end); }

  /// It starts on the grid of steps, or at a piece's first key.
  [[nodiscard]] BRAID_HOST_DEVICE StepRun run() const {
    const int left = stop() - at_.key;
    bool hides = false;
    if (plan_.has_diagonals) {
      hides = at_.key < range().start_for(at_.first_query + kTileRows - 1) ||
              stop() > min_of(range().stop_for(at_.first_query), at_.end);
    }
    if (plan_.maps.seen != nullptr) hides = hides || (Bits::first(left) - mapped_keys()).any();
    const int keys = hides || left < 2 * kStepKeys ? min_of(left, kStepKeys) : left / kStepKeys * kStepKeys;
    const int begin = at_.key - at_.piece_start;
    return {.keys = {at_.piece, begin, begin + keys}, .first_key = at_.key, .hides = hides};
  }

  /// Writes kTileRows masks for a step of the current run, and returns the keys that some row sees.
  BRAID_HOST_DEVICE Bits build_masks(Bits* rows) const {
    Bits seen =
        between(range().start_for(at_.first_query), min_of(min_of(stop(), at_.end), at_.key + kStepKeys));
    if (plan_.maps.seen != nullptr && !done()) seen = seen & mapped_keys();
    BRAID_UNROLL(1)
    for (int row = Group::rank(); row < kTileRows; row += Group::kSize) {
      const int query = at_.first_query + row;
      rows[row] = seen & between(range().start_for(query), range().stop_for(query));
    }
    return seen;
  }

  BRAID_HOST_DEVICE void move_past(const StepRun& run) { seek(at_.key + run.keys.size()); }

 private:
  [[nodiscard]] BRAID_HOST_DEVICE const Range& range() const { return plan_.blocks.range; }

  [[nodiscard]] BRAID_HOST_DEVICE int stop() const { return min_of(at_.block_end, at_.piece_end); }

  // Bit 0 of these is the current key.
  [[nodiscard]] BRAID_HOST_DEVICE Bits between(int start, int stop) const {
    return Bits::first(stop - at_.key) - Bits::first(start - at_.key);
  }

  [[nodiscard]] BRAID_HOST_DEVICE Bits mapped_keys() const {
    return Bits::window(plan_.maps.seen + at_.map_offset, at_.key);
  }

  /// Moves to the first key from `key` on that is in a listed block, and skips what the maps hide whole.
  BRAID_HOST_DEVICE void seek(int key) {
    for (at_.key = key;; at_.key = stop()) {
      if (Group::uniform(at_.key >= at_.block_end)) next_block();
      if (done()) return;
      while (Group::uniform(at_.key >= at_.piece_end)) {
        at_.piece_start = at_.piece_end;
        at_.piece_end = plan_.key_starts[++at_.piece + 1];
      }
      if (plan_.maps.seen == nullptr || Group::uniform((between(0, stop()) & mapped_keys()).any())) return;
    }
  }

  BRAID_HOST_DEVICE void next_block() {
    const int begin = at_.entries_left-- > 0 ? *at_.next_entry++ * plan_.blocks.key_block : at_.end;
    at_.key = max_of(at_.key, begin);
    at_.block_end = begin + plan_.blocks.key_block;
  }

  const Plan& plan_;
  BlockIteratorState at_;
};

/// The state of either kind of iterator.
union SavedIterator {
  IteratorState ranges;
  BlockIteratorState blocks;

  BRAID_HOST_DEVICE void save(const IteratorState& state) { ranges = state; }
  BRAID_HOST_DEVICE void save(const BlockIteratorState& state) { blocks = state; }
};

/// Calls `visit` with whichever iterator the plan needs. The arguments are those of StepIterator.
template <typename Group, int kStepKeys, StepEnd kStepEnd = StepEnd::kWhenFull, int kTileRows,
          typename IsLive, typename Visit>
BRAID_HOST_DEVICE void visit_iterator(const Plan& plan, RowCursor (&cursors)[kTileRows], const Tile& tile,
                                      const ShiftGroup& shift_group, IsLive is_live, Visit visit) {
  if (plan.blocks.present()) {
    BlockIterator<Group, kTileRows, kStepKeys> iterator(plan, tile, shift_group);
    visit(iterator);
  } else {
    StepIterator<Group, kTileRows, kStepKeys, kStepEnd> iterator(plan, cursors, tile, shift_group, is_live);
    visit(iterator);
  }
}

}  // namespace braid::plan
