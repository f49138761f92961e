// Builds plans on the host.
#pragma once

#include <span>
#include <vector>

#include "plan/plan.h"

namespace braid::plan {

struct Plan {
  std::vector<Band> bands{};
  std::vector<Span> spans{};
  int tile_rows = 0;
  int tile_count = 0;

  [[nodiscard]] PlanView view() const {
    return {bands.data(), spans.data(), static_cast<int>(bands.size()), tile_rows, tile_count};
  }
};

/// Every query sees every key. The arguments give the rows of each piece.
Plan plan_dense(std::span<const int> query_rows, std::span<const int> key_rows, int tile_rows);

/// The rows of each of `pieces`.
template <typename Piece>
std::vector<int> rows_of(const std::vector<Piece>& pieces) {
  std::vector<int> rows;
  rows.reserve(pieces.size());
  for (const Piece& piece : pieces) rows.push_back(piece.extent.rows);
  return rows;
}

}  // namespace braid::plan
