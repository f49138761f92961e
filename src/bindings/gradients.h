// The module's backward passes.
#pragma once

#include <functional>

#include "bindings/arguments.h"

namespace braid {
namespace gradients {

using PyNormGradients = std::tuple<std::optional<PyView>, std::optional<PyView>>;
using PyQueryGradients = std::tuple<PyView, std::optional<PyView>, PyView, PyNormGradients>;
using PyKeyGradients = std::tuple<PyView, PyView, PyNormGradients>;
using PyModulateGradients =
    std::tuple<PyView, std::optional<PyView>, std::optional<PyView>, std::optional<PyView>, PyNormGradients>;
using PyGatedGradients = std::tuple<PyView, std::optional<PyView>, std::optional<PyView>>;

inline NormGradients to_norm_gradients(const PyNormGradients& norm) {
  return {to_view(std::get<0>(norm)), to_view(std::get<1>(norm))};
}

inline AttentionGradients to_gradients(const std::vector<PyQueryGradients>& queries,
                                       const std::vector<std::optional<PyKeyGradients>>& keys,
                                       bool deterministic) {
  AttentionGradients gradients{.deterministic = deterministic};
  for (const auto& [out, lse, q, norm] : queries)
    gradients.queries.push_back({to_view(out), to_view(lse), to_view(q), to_norm_gradients(norm)});
  for (const auto& piece : keys) {
    gradients.keys.emplace_back();
    if (!piece) continue;
    const auto& [k, v, norm] = *piece;
    gradients.keys.back() = {to_view(k), to_view(v), to_norm_gradients(norm)};
  }
  return gradients;
}

inline void py_attention(const PyProblem& py_problem, const std::vector<PyQueryGradients>& queries,
                         const std::vector<std::optional<PyKeyGradients>>& keys, bool deterministic,
                         const PyContext& py_context) {
  run(py_context, std::bind_front(attention_backward, to_problem(py_problem),
                                  to_gradients(queries, keys, deterministic)));
}

inline void py_norm_rope(const PyView& x, const PyTransform& transform, const PyView& out_gradient,
                         const PyView& x_gradient, const PyNormGradients& norm, const PyContext& py_context) {
  run(py_context, std::bind_front(norm_rope_backward, to_view(x), to_transform(transform),
                                  to_view(out_gradient), to_view(x_gradient), to_norm_gradients(norm)));
}

inline void py_merge(const std::vector<PyPair>& parts, const PyPair& result,
                     const std::vector<PyPair>& gradients, const PyContext& py_context) {
  const Partial result_gradients{to_view(std::get<0>(result)), to_view(std::get<1>(result))};
  run(py_context, std::bind_front(merge_backward, to_pairs<Partial>(parts), result_gradients,
                                  to_pairs<PartialGradients>(gradients)));
}

inline void py_modulate(const PyView& x, const PyView& shift, const PyView& scale,
                        const std::optional<PyView>& index, const std::optional<PyNorm>& norm,
                        const PyModulateGradients& py_gradients, const PyContext& py_context) {
  const auto& [of_out, of_x, of_shift, of_scale, of_norm] = py_gradients;
  const ModulateGradients gradients{to_view(of_out), to_view(of_x), to_view(of_shift), to_view(of_scale),
                                    to_norm_gradients(of_norm)};
  run(py_context, std::bind_front(modulate_backward, to_view(x), to_view(shift), to_view(scale),
                                  to_view(index), to_norm(norm), gradients));
}

inline void py_gated_residual(const PyView& update, const PyView& gate, const std::optional<PyView>& index,
                              const PyGatedGradients& py_gradients, const PyContext& py_context) {
  const auto& [of_out, of_update, of_gate] = py_gradients;
  const GatedResidualGradients gradients{to_view(of_out), to_view(of_update), to_view(of_gate)};
  run(py_context,
      std::bind_front(gated_residual_backward, to_view(update), to_view(gate), to_view(index), gradients));
}

}  // namespace gradients

inline void bind_gradients(nb::module_& module) {
  module.def("attention_backward", gradients::py_attention);
  module.def("norm_rope_backward", gradients::py_norm_rope);
  module.def("merge_backward", gradients::py_merge);
  module.def("modulate_backward", gradients::py_modulate, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg().none(), nb::arg(), nb::arg());
  module.def("gated_residual_backward", gradients::py_gated_residual, nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg(), nb::arg());
}

}  // namespace braid
