// A plan says which keys each query sees, in the form that kernels walk.
//
// A *band* is a run of rows in one query piece that share a list of *spans*; a span is a run of rows in one
// key piece. Bands are cut into *tiles*, the unit of scheduling, and spans into *steps*, the unit of a
// kernel's inner loop. Both cuts are computed on the fly, so a plan grows with its ranges and not with its
// rows. Nothing below depends on which side is the queries: with the roles swapped, it is a plan for a pass
// that holds keys and walks queries.
#pragma once

#include "common/host_device.h"

namespace braid::plan {

/// Rows [begin, end) of one piece.
struct Span {
  int piece = 0;
  int begin = 0;
  int end = 0;

  [[nodiscard]] BRAID_HOST_DEVICE int size() const { return end - begin; }

  bool operator==(const Span&) const = default;
};

struct Band {
  Span rows{};
  int first_tile = 0;  ///< How many tiles the bands before this one have.
  int first_span = 0;
  int span_count = 0;
};

/// One tile of one head of one sample.
struct Work {
  int sample = 0;
  int head = 0;
  Span rows{};
  int first_span = 0;
  int span_count = 0;
};

/// A plan in memory that someone else owns, on the host or on a device.
struct PlanView {
  const Band* bands = nullptr;
  const Span* spans = nullptr;
  int band_count = 0;
  int tile_rows = 0;
  int tile_count = 0;  ///< Per head and sample.

  /// Work is numbered tile first, so that what runs at the same time shares its keys and values in cache.
  [[nodiscard]] BRAID_HOST_DEVICE Work work(int index, int heads) const {
    const int tile = index % tile_count;
    const int slice = index / tile_count;
    const Band& band = band_of(tile);
    const int begin = band.rows.begin + (tile - band.first_tile) * tile_rows;
    return {.sample = slice / heads,
            .head = slice % heads,
            .rows = cut(band.rows, begin, tile_rows),
            .first_span = band.first_span,
            .span_count = band.span_count};
  }

  /// Calls `visit(Span)` for each step of at most `step_rows` keys that `work` sees, in order.
  template <typename Visit>
  BRAID_HOST_DEVICE void for_each_step(const Work& work, int step_rows, Visit visit) const {
    for (int index = 0; index < work.span_count; ++index) {
      const Span span = spans[work.first_span + index];
      for (int begin = span.begin; begin < span.end; begin += step_rows) visit(cut(span, begin, step_rows));
    }
  }

 private:
  BRAID_HOST_DEVICE static Span cut(const Span& span, int begin, int most) {
    return {span.piece, begin, span.end - begin < most ? span.end : begin + most};
  }

  [[nodiscard]] BRAID_HOST_DEVICE const Band& band_of(int tile) const {
    int low = 0;
    for (int high = band_count; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (bands[middle].first_tile <= tile) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return bands[low];
  }
};

}  // namespace braid::plan
