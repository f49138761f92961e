#include "plan/planner.h"

namespace braid::plan {
namespace {

std::vector<Span> whole_pieces(std::span<const int> rows) {
  std::vector<Span> spans;
  for (int piece = 0; piece < std::ssize(rows); ++piece) {
    if (rows[piece] > 0) spans.push_back({piece, 0, rows[piece]});
  }
  return spans;
}

}  // namespace

Plan plan_dense(std::span<const int> query_rows, std::span<const int> key_rows, int tile_rows) {
  Plan plan{.spans = whole_pieces(key_rows), .tile_rows = tile_rows};
  const int span_count = static_cast<int>(plan.spans.size());
  for (const Span& rows : whole_pieces(query_rows)) {
    plan.bands.push_back({.rows = rows, .first_tile = plan.tile_count, .span_count = span_count});
    plan.tile_count += ceil_div(rows.size(), tile_rows);
  }
  return plan;
}

}  // namespace braid::plan
