// Rewrites the tensors that an attention kernel cannot use as they are: those that need a norm or a rotation,
// and anything in a layout that the back end cannot address.
#pragma once

#include <vector>

#include "common/backend.h"
#include "core/check.h"

namespace braid {

/// Tensors that are given no target share one workspace.
class Prepass {
 public:
  explicit Prepass(Backend& backend) : backend_(backend) {}

  /// If `tensor` has to be rewritten, `run` points it at the result. `target` is as for `add`.
  void consider(Input& tensor, const Extent& extent, const RowTransform& transform = {}) {
    consider(tensor, extent, transform, {.dtype = tensor.dtype});
  }
  void consider(Input& tensor, const Extent& extent, const RowTransform& transform, const Output& target);

  /// Rewrites `tensor` in any case: to `target`, or if that is absent, to the workspace in its dtype.
  void add(Input& tensor, const Extent& extent, const RowTransform& transform, const Output& target);

  void run();

 private:
  Backend& backend_;
  std::vector<Rewrite> jobs_;
  std::vector<Input*> tensors_;
};

/// What a kernel writes cannot be repacked.
void require_addressable(const Backend& backend, const TensorView& out, const Argument& argument);

}  // namespace braid
