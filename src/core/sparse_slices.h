// Cuts a sparse problem that would take too much memory into slices, each of which is routed by itself.
#pragma once

#include <cstddef>
#include <functional>

#include "core/sparse_batches.h"
#include "core/sparse_problem.h"
#include "ir/backend.h"

namespace braid {

/// Every `step`-th row of each piece, from row `first` on. Such slices are alike in their content, so that
/// one share suits them all.
struct RowSlice {
  int first = 0;
  int step = 1;
};

/// The most that a slice has of the first three, and into how many slices the rows are cut.
struct Slicing {
  int samples = 1;
  int key_heads = 1;
  int group_heads = 1;  ///< Fewer than all of a key head's query heads only if there is one key head.
  int query_slices = 1;
  int key_slices = 1;
};

/// The largest slices that need at most `room` bytes. Heads are cut before rows.
Slicing choose_slicing(const Backend& backend, const SparseProblem& problem, std::size_t room);

/// The batches of every slice, if a slice has `room` bytes in all.
BatchShape choose_batches(const Backend& backend, const SparseProblem& problem, const Slicing& slicing,
                          std::size_t room);

/// Visits slices that have all their heads' keys. None is larger than the first, so they fit in its memory.
void for_each_query_slice(const SparseProblem& problem, const Slicing& slicing,
                          const std::function<void(SparseProblem)>& visit);

SparseProblem slice_keys(SparseProblem problem, RowSlice rows);

/// A shift leaves keys in the working dtype.
inline DType repacked_key_dtype(const Backend& backend, const KeyOperand& piece) {
  return piece.shift.is_identity() ? piece.k.dtype : backend.working_dtype(piece.k.dtype);
}

}  // namespace braid
