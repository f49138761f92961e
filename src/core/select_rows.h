// Narrows pieces to some of their rows, without a copy.
#pragma once

#include <vector>

#include "ir/backward.h"
#include "plan/plan.h"

namespace braid {

template <typename... Tensors>
void skip_rows(int rows, Tensors&... tensors) {
  ((tensors = tensors.from_row(rows)), ...);
}

inline void narrow(QueryOperand& piece, plan::Span rows) {
  piece.extent.rows = rows.size();
  skip_rows(rows.begin, piece.q, piece.out, piece.lse, piece.lse_tangent, piece.mask, piece.transform.cos,
            piece.transform.sin);
}

inline void narrow(KeyOperand& piece, plan::Span rows) {
  piece.extent.rows = rows.size();
  skip_rows(rows.begin, piece.k, piece.v, piece.mask, piece.transform.cos, piece.transform.sin);
}

inline void narrow(ResultGradients& piece, plan::Span rows) { skip_rows(rows.begin, piece.out, piece.lse); }
inline void narrow(KeyValueGradients& piece, plan::Span rows) { skip_rows(rows.begin, piece.k, piece.v); }

/// A piece for each span.
template <typename Piece>
std::vector<Piece> select_rows(const std::vector<Piece>& pieces, const std::vector<plan::Span>& spans) {
  std::vector<Piece> narrowed;
  narrowed.reserve(spans.size());
  for (const plan::Span& rows : spans) narrow(narrowed.emplace_back(pieces[rows.piece]), rows);
  return narrowed;
}

}  // namespace braid
