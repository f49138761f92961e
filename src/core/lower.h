// Checks the public descriptions and turns them into what back ends run.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "braid/gradients.h"
#include "braid/problem.h"
#include "core/check.h"
#include "ir/backend.h"
#include "ir/backward.h"
#include "plan/plan.h"

namespace braid {

/// `norm_name` is what errors call the norm, and `extent` is that of the tensor to transform.
RowTransform lower_transform(const Transform& transform, const Extent& extent, std::string_view norm_name,
                             const Owner& owner);

/// `extent` is that of the keys.
RowTransform lower_shift(const Rope& shift, const Extent& extent, const Owner& owner);

/// The gradient of `affine`, which is a norm's weight or bias, for rows of `channels`.
Output lower_affine_gradient(const std::optional<MutableView>& gradient,
                             const std::optional<TensorView>& affine, int channels, const Argument& argument);

/// `lowered` is `transform`, and `argument` names `x_gradient`. The job still lacks its target's gradient.
RewriteBackward lower_rewrite_backward(const TensorView& x, const Transform& transform,
                                       const RowTransform& lowered, const MutableView& x_gradient,
                                       const NormGradients& norm_gradients, const Argument& argument);

/// Throws unless the mask has this many queries and keys.
Ranges decode_mask(const RangeMask& mask, int queries, int keys);

/// A key mask or query mask for a piece of this extent.
Input lower_row_mask(const std::optional<TensorView>& mask, const Extent& extent, const Argument& argument);

/// Adds the masks that span all pieces to `forward`, which has its pieces.
void lower_masks(const Problem& problem, Forward& forward);

Input lower_mask_tangent(const TensorView& tangent, const Problem& problem);

/// Absent if the mask is empty.
Output lower_mask_gradient(const MutableView& gradient, const Problem& problem, const Backward& backward);

/// The checks of cu_seqlens, or of the lists of a block mask.
std::vector<ValueCheck> value_checks(const Forward& forward);

/// What a failed check fills with NaN: each piece's output and LSE.
std::vector<CheckedResult> results_of(const Signature& signature, std::span<const QueryOperand> pieces);

/// The rows of all query pieces, or of all key pieces. No span is empty.
struct RowPartition {
  std::vector<plan::Span> sparse{};
  std::vector<plan::Span> dense{};
};

struct Sparsity {
  double share = 1;
  RowPartition queries{};
  RowPartition keys{};
};

/// Absent if the problem runs exactly.
std::optional<Sparsity> lower_sparsity(const Problem& problem, const Forward& forward);

struct LoweredProblem {
  Forward forward{};                           ///< Its keys still lack their transforms.
  std::vector<RowTransform> key_transforms{};  ///< One for each of `forward.keys`.
  std::optional<Sparsity> sparsity{};
};

LoweredProblem lower_problem(const Problem& problem);

/// Throws for the approximations, which have neither gradients nor tangents.
void check_differentiable(const Problem& problem);

Merge lower_merge(std::span<const Partial> parts, const MutableView& out, const MutableView& lse);
MergeBackward lower_merge_backward(std::span<const Partial> parts, const Partial& result_gradients,
                                   std::span<const PartialGradients> part_gradients);

Modulation lower_modulate(const TensorView& x, const std::optional<TensorView>& shift,
                          const std::optional<TensorView>& scale, const std::optional<TensorView>& index,
                          const std::optional<Norm>& norm, const MutableView& out);
Modulation lower_residual(const TensorView& residual, const Update& update,
                          const std::optional<TensorView>& index, const MutableView& out);
ModulationBackward lower_modulate_backward(const TensorView& x, const std::optional<TensorView>& shift,
                                           const std::optional<TensorView>& scale,
                                           const std::optional<TensorView>& index,
                                           const std::optional<Norm>& norm,
                                           const ModulateGradients& gradients);
ModulationBackward lower_update_backward(const Update& update, const std::optional<TensorView>& index,
                                         const GatedResidualGradients& gradients);

Activate lower_activate(Activation function, const TensorView& x, const std::optional<TensorView>& factor,
                        const MutableView& out);

/// A job for each gradient that is wanted.
std::vector<Activate> lower_activate_backward(Activation function, const TensorView& x,
                                              const std::optional<TensorView>& factor,
                                              const ActivateGradients& gradients);

}  // namespace braid
