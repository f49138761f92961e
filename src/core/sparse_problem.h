// A sparse call, or a slice of one, with its dense rows apart from the others.
#pragma once

#include <vector>

#include "ir/operands.h"

namespace braid {

/// Its rows have had their norms and RoPE, but not their shifts. No piece is empty.
struct SparseProblem {
  Signature signature{};
  float scale = 1;
  double share = 1;
  int spare_sms = 0;
  std::vector<QueryOperand> queries{};
  std::vector<QueryOperand> dense_queries{};
  std::vector<KeyOperand> keys{};
  std::vector<KeyOperand> dense_keys{};
};

/// Visits both lists of queries. `Self` may be const.
template <typename Self, typename Visit>
void for_each_query_piece(Self& problem, Visit visit) {
  for (auto& piece : problem.queries) visit(piece);
  for (auto& piece : problem.dense_queries) visit(piece);
}

template <typename Self, typename Visit>
void for_each_key_piece(Self& problem, Visit visit) {
  for (auto& piece : problem.keys) visit(piece);
  for (auto& piece : problem.dense_keys) visit(piece);
}

}  // namespace braid
