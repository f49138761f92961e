// The gradients of Braid's operations. Each function takes the arguments of its forward call, and the
// gradient of each result. A gradient has the shape and dtype of what it belongs to, and any strides that do
// not make its elements overlap. One that is optional and left out is not computed; every element of the
// others is written.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "braid/context.h"
#include "braid/problem.h"
#include "braid/tensor.h"

namespace braid {

struct NormGradients {
  std::optional<MutableView> weight{};
  std::optional<MutableView> bias{};
};

struct QueryGradients {
  TensorView out{};
  std::optional<TensorView> lse{};  ///< Taken as 0 if left out.
  MutableView q{};
  NormGradients norm{};
};

struct KeyGradients {
  MutableView k{};
  MutableView v{};
  NormGradients norm{};
};

struct AttentionGradients {
  std::vector<QueryGradients> queries{};            ///< One for each query piece.
  std::vector<std::optional<KeyGradients>> keys{};  ///< One for each key piece.

  /// Makes the GPU's result bitwise reproducible, at some cost. The other backward functions always are.
  bool deterministic = false;

  /// Of an additive mask. It has the mask's shape, but is always contiguous fp32. With `deterministic`, that
  /// shape must have every sample, head and key: expand the mask by strides of 0, and sum its gradient.
  std::optional<MutableView> dense_mask{};
};

/// Each query piece's `out` and `lse` must hold what `attention` wrote, and are only read. `kept` is ignored.
/// Hidden rows get a gradient of 0.
void attention_backward(const Problem& problem, const AttentionGradients& gradients,
                        const Context& context = {});

void norm_rope_backward(const TensorView& x, const Transform& transform, const TensorView& out_gradient,
                        const MutableView& x_gradient, const NormGradients& norm_gradients,
                        const Context& context = {});

struct PartialGradients {
  MutableView out{};
  MutableView lse{};
};

void merge_backward(std::span<const Partial> parts, const Partial& result_gradients,
                    std::span<const PartialGradients> part_gradients, const Context& context = {});

struct ModulateGradients {
  TensorView out{};
  std::optional<MutableView> x{};
  std::optional<MutableView> shift{};
  std::optional<MutableView> scale{};
  NormGradients norm{};

  /// Only with a norm: what reached `x` by a residual connection. It is added to the gradient of `x`.
  std::optional<TensorView> bypass{};
};

void modulate_backward(const TensorView& x, const std::optional<TensorView>& shift,
                       const std::optional<TensorView>& scale, const std::optional<TensorView>& index,
                       const std::optional<Norm>& norm, const ModulateGradients& gradients,
                       const Context& context = {});

/// The gradient of the residual is that of `out`.
struct GatedResidualGradients {
  TensorView out{};
  std::optional<MutableView> update{};
  std::optional<MutableView> gate{};
  NormGradients norm{};  ///< Of an Update's norm.
};

void gated_residual_backward(const TensorView& update, const TensorView& gate,
                             const std::optional<TensorView>& index, const GatedResidualGradients& gradients,
                             const Context& context = {});

/// The backward pass of `residual_modulate` is `modulate_backward` of its sum, and then this.
void update_backward(const Update& update, const std::optional<TensorView>& index,
                     const GatedResidualGradients& gradients, const Context& context = {});

struct ActivateGradients {
  TensorView out{};
  std::optional<MutableView> x{};
  std::optional<MutableView> factor{};
};

void activate_backward(Activation function, const TensorView& x, const std::optional<TensorView>& factor,
                       const ActivateGradients& gradients, const Context& context = {});

}  // namespace braid
