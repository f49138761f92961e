// Braid's operations. Each checks its arguments, throws a braid::Error if they are bad, and is safe to call
// from several threads. Outputs must not overlap inputs.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "braid/context.h"
#include "braid/error.h"
#include "braid/gradients.h"
#include "braid/problem.h"
#include "braid/range_mask.h"
#include "braid/tangents.h"
#include "braid/tensor.h"

namespace braid {

/// Writes every query piece's `out` and `lse`. A row with no key gets 0 and -inf.
void attention(const Problem& problem, const Context& context = {});

/// Writes the transformed `x` to `out`. Both are [B,S,H,D].
void norm_rope(const TensorView& x, const Transform& transform, const MutableView& out,
               const Context& context = {});

/// Merges partial results over disjoint sets of keys into the result over all of them. Where a partial's LSE
/// is -inf, its output is not read.
void merge(std::span<const Partial> parts, const MutableView& out, const MutableView& lse,
           const Context& context = {});

/// out = norm(x) * (1 + scale) + shift, in fp32, for `x` and `out` of [B,S,C] and a norm over C. With an
/// integer `index` of [S] or [B,S], each row takes its own entry of [T,C] tables, counted from the end if it
/// is negative. Without one, tables are [B,C] or [B,S,C], where B and S may be 1. A table that is left out
/// is 0. Each tensor may have its own dtype.
void modulate(const TensorView& x, const std::optional<TensorView>& shift,
              const std::optional<TensorView>& scale, const std::optional<TensorView>& index,
              const std::optional<Norm>& norm, const MutableView& out, const Context& context = {});

/// out = residual + update * gate, in the dtype of `residual`, with shapes as for `modulate`.
void gated_residual(const TensorView& residual, const TensorView& update, const TensorView& gate,
                    const std::optional<TensorView>& index, const MutableView& out,
                    const Context& context = {});

/// sum = residual + norm(update) * gate, in the dtype of `residual`, and then `modulate` of that sum as it
/// was rounded, in one pass. `index` applies to all tables.
void residual_modulate(const TensorView& residual, const Update& update,
                       const std::optional<TensorView>& index, const MutableView& sum,
                       const std::optional<NextNorm>& next, const Context& context = {});

/// out = function(x) * factor, in fp32. All are [B,S,C] of one dtype. `out` may be `x` itself.
void activate(Activation function, const TensorView& x, const std::optional<TensorView>& factor,
              const MutableView& out, const Context& context = {});

/// Returns a readable name of the attention kernel that would run. Throws Unsupported if none would.
std::string describe_kernel(Device device, DType dtype, int head_dim, Pass pass = Pass::kForward);

struct BuildInfo {
  std::string version;
  std::string compiler;
  std::string cuda_version;  ///< Empty in a build without CUDA.
  std::vector<std::string> cpu_instruction_sets;
  std::vector<std::string> gpu_architectures;
  std::string highway_version;  ///< Empty in a build without Highway.
};

BuildInfo build_info();

}  // namespace braid
