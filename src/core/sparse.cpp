#include "core/sparse.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/postpass.h"
#include "core/prepass.h"
#include "core/select_rows.h"
#include "core/sparse_batches.h"
#include "core/sparse_slices.h"
#include "core/sparse_stages.h"
#include "core/workspace.h"

namespace braid {
namespace {

std::size_t less(std::size_t bytes, std::size_t taken) { return bytes - std::min(bytes, taken); }

/// Of one sample's q, k and v.
std::size_t operand_bytes(const Forward& forward) {
  const Signature& signature = forward.signature;
  const std::size_t elements =
      std::size_t{1} * total_rows(forward.queries) * signature.heads * signature.head_dim +
      std::size_t{1} * total_rows(forward.keys) * signature.key_heads *
          (signature.head_dim + signature.value_dim);
  return elements * size_of(signature.dtype);
}

/// Applies norms and RoPE to whole tensors, since a norm may span the heads. Its copies have no padding, so
/// that none is larger than its source.
class Transforms {
 public:
  explicit Transforms(Backend& backend) : backend_(backend) {}

  /// Points `tensor` at `target`, or at a new copy if that is absent. `run` fills it.
  void add(Input& tensor, const Extent& extent, const RowTransform& transform, Output target = {}) {
    if (extent.elements() == 0) return;
    const std::size_t rows = extent.rows;
    if (transform.scope == NormScope::kAllHeads) sample_bytes_ += rows * sizeof(Moments);
    if (!target.present()) {
      const std::size_t bytes = rows * extent.heads * extent.channels * size_of(tensor.dtype);
      target =
          strided(MutableView::contiguous(backend_.memory().allocate(bytes * extent.samples), tensor.dtype,
                                          {extent.samples, extent.rows, extent.heads, extent.channels}));
      sample_bytes_ += bytes;
    }
    jobs_.push_back({extent, std::exchange(tensor, target.as_input()), transform, target});
  }

  /// Returns the memory that one sample has taken.
  std::size_t run() {
    if (!jobs_.empty()) backend_.rewrite(jobs_);
    return sample_bytes_;
  }

 private:
  Backend& backend_;
  std::vector<Rewrite> jobs_;
  std::size_t sample_bytes_ = 0;
};

void transform_keys(const Problem& problem, LoweredProblem& lowered, Transforms& transforms) {
  Forward& forward = lowered.forward;
  for (std::size_t index = 0; index < forward.keys.size(); ++index) {
    KeyOperand& piece = forward.keys[index];
    const RowTransform& transform = lowered.key_transforms[index];
    if (const auto& kept = problem.keys[index].kept) {
      transforms.add(piece.k, piece.extent, transform, strided(kept->k));
      transforms.add(piece.v, forward.signature.of_values(piece.extent), {}, strided(kept->v));
    } else if (!transform.is_identity()) {
      transforms.add(piece.k, piece.extent, transform);
    }
  }
}

/// The output holds the queries that are not dense: a batch reads its rows before it writes them.
void transform_queries(SparseProblem& problem, Transforms& transforms) {
  const auto transform = [&](QueryOperand& piece, const Output& target) {
    if (!piece.transform.is_identity())
      transforms.add(piece.q, piece.extent, std::exchange(piece.transform, {}), target);
  };
  const bool fits = problem.signature.head_dim <= problem.signature.value_dim;
  for (QueryOperand& piece : problem.queries) transform(piece, fits ? piece.out : Output{});
  for (QueryOperand& piece : problem.dense_queries) transform(piece, {});
}

/// Repacks what the kernels cannot address, and applies the shifts.
void attend_slice(Backend& backend, SparseProblem slice, BatchShape batches) {
  const Memory::Scope scope(backend.memory());
  const Signature& signature = slice.signature;
  Prepass prepass(backend);
  Postpass postpass(backend);
  for_each_query_piece(slice, [&](QueryOperand& piece) {
    prepass.consider(piece.q, piece.extent);
    postpass.consider(piece.out, signature.of_values(piece.extent));
  });
  for_each_key_piece(slice, [&](KeyOperand& piece) {
    const Output workspace{.dtype = repacked_key_dtype(backend, piece)};
    prepass.consider(piece.k, piece.extent, std::exchange(piece.shift, {}), workspace);
    prepass.consider(piece.v, signature.of_values(piece.extent));
  });
  prepass.run();
  postpass.divert();
  run_sparse_stages(backend, slice, batches);
  postpass.run();
}

/// Attends to each slice of the keys, and merges the results.
void attend_and_merge(Backend& backend, const SparseProblem& problem, int key_slices, BatchShape batches) {
  Memory& memory = backend.memory();
  const Memory::Scope scope(memory);
  std::vector<Merge> merges;
  for_each_query_piece(problem, [&](const QueryOperand& piece) {
    merges.push_back({.extent = problem.signature.of_values(piece.extent),
                      .out = piece.out,
                      .lse = piece.lse.present() ? piece.lse : allocate_lse(memory, piece.extent)});
  });

  // All results come first, or they would take the blocks of memory that the next slice is to reuse.
  std::vector<SparseProblem> slices;
  for (int first = 0; first < key_slices; ++first) {
    SparseProblem slice = slice_keys(problem, {first, key_slices});
    if (slice.keys.empty() && slice.dense_keys.empty()) break;  // Every piece is shorter than `first`.
    auto merge = merges.begin();
    for_each_query_piece(slice, [&](QueryOperand& piece) {
      piece.out = allocate_tensors(backend, slice.signature.dtype, merge->extent)[0];
      piece.lse = allocate_lse(memory, piece.extent);
      merge++->parts.push_back({piece.out.as_input(), piece.lse.as_input()});
    });
    slices.push_back(std::move(slice));
  }
  for (SparseProblem& slice : slices) attend_slice(backend, std::move(slice), batches);
  for (const Merge& merge : merges) backend.merge(merge);
}

}  // namespace

void attend_sparsely(Backend& backend, const Problem& problem, LoweredProblem lowered,
                     std::size_t spare_bytes) {
  if (!lowered.sparsity) throw InvalidArgument("sparse: is absent from a problem that is to run sparsely");
  const Sparsity sparsity = std::move(*lowered.sparsity);
  const Forward& forward = lowered.forward;
  Transforms transforms(backend);
  transform_keys(problem, lowered, transforms);
  SparseProblem whole{.signature = forward.signature,
                      .scale = forward.scale,
                      .share = sparsity.share,
                      .spare_sms = forward.round.spare_sms,
                      .queries = select_rows(forward.queries, sparsity.queries.sparse),
                      .dense_queries = select_rows(forward.queries, sparsity.queries.dense),
                      .keys = select_rows(forward.keys, sparsity.keys.sparse),
                      .dense_keys = select_rows(forward.keys, sparsity.keys.dense)};
  transform_queries(whole, transforms);
  const std::size_t transformed = transforms.run();

  // Slices change the result, so they are chosen as for one sample alone. Batches do not.
  const std::size_t operands = operand_bytes(forward);
  const Slicing slicing = choose_slicing(backend, whole, less(operands + spare_bytes, transformed));
  const std::size_t room =
      less(operands * whole.signature.samples + spare_bytes, backend.memory().obtained_bytes());
  const BatchShape batches = choose_batches(backend, whole, slicing, room);

  for_each_query_slice(whole, slicing, [&](SparseProblem slice) {
    if (slicing.key_slices > 1) return attend_and_merge(backend, slice, slicing.key_slices, batches);
    attend_slice(backend, std::move(slice), batches);
  });
}

}  // namespace braid
