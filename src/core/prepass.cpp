#include "core/prepass.h"

#include <cstddef>
#include <utility>

#include "core/workspace.h"

namespace braid {
namespace {

/// Few keys do not hide a tile's norm across heads, as in Wan's cross-attention. On an H200, at 512 keys, a
/// pass of its own saves a third of the time, and at 2048 nothing.
bool would_stall_kernel(const Forward& forward, const QueryOperand& piece) {
  constexpr int kMostKeys = 1024;
  constexpr int kLeastQueries = 4096;
  return piece.transform.scope == NormScope::kAllHeads && piece.extent.rows >= kLeastQueries &&
         total_rows(forward.keys) <= kMostKeys;
}

}  // namespace

void Prepass::consider(Input& tensor, const Extent& extent, const RowTransform& transform,
                       const Output& room) {
  if (transform.is_identity() && is_usable(backend_, tensor, extent)) return;
  const bool has_room = room.present() && is_usable(backend_, room.as_input(), extent);
  add({extent, tensor, transform, has_room ? room : Output{.dtype = room.dtype}}, &tensor);
}

void Prepass::consider_queries(Forward& forward) {
  const bool kernel_prepares = backend_.prepares_queries(forward.signature);
  for (QueryOperand& piece : forward.queries) {
    const bool stays = kernel_prepares && !would_stall_kernel(forward, piece);
    const RowTransform transform = stays ? RowTransform{} : std::exchange(piece.transform, {});
    consider(piece.q, piece.extent, transform, {.dtype = backend_.working_dtype(forward.signature.dtype)});
  }
}

void Prepass::consider(Output& tensor, const Extent& extent) {
  if (!is_usable(backend_, tensor.as_input(), extent))
    add({.extent = extent, .source = tensor.as_input(), .target = {.dtype = tensor.dtype}}, &tensor);
}

void Prepass::keep(Input& tensor, const Extent& extent, const RowTransform& transform, const Output& copy) {
  const bool serves_kernel = is_usable(backend_, copy.as_input(), extent);
  add({extent, tensor, transform, copy}, serves_kernel ? &tensor : Reader{});
  if (!serves_kernel) consider(tensor, extent, transform);
}

void Prepass::add(const Rewrite& job, Reader reader) {
  if (job.extent.elements() == 0) return;
  jobs_.push_back(job);
  readers_.push_back(reader);
}

void Prepass::run() {
  if (jobs_.empty()) return;
  Workspace workspace(backend_);
  for (const Rewrite& job : jobs_) {
    if (!job.target.present()) workspace.reserve(job.target.dtype, job.extent);
  }
  workspace.allocate();
  workspace.clear_padding();
  for (std::size_t index = 0; index < jobs_.size(); ++index) {
    Rewrite& job = jobs_[index];
    if (!job.target.present()) job.target = workspace.take(job.target.dtype, job.extent);
    if (const auto* input = std::get_if<Input*>(&readers_[index])) **input = job.target.as_input();
    if (const auto* output = std::get_if<Output*>(&readers_[index])) **output = job.target;
  }
  backend_.rewrite(jobs_);
}

void apply_shifts(Backend& backend, Forward& forward) {
  const Output workspace{.dtype = backend.working_dtype(forward.signature.dtype)};
  Prepass prepass(backend);
  for (KeyOperand& piece : forward.keys) {
    if (!piece.shift.is_identity())
      prepass.consider(piece.k, piece.extent, std::exchange(piece.shift, {}), workspace);
  }
  prepass.run();
}

}  // namespace braid
