// The module's backward passes.
#pragma once

#include "bindings/arguments.h"

namespace braid {
namespace gradients {

using PyQueryGradients = std::tuple<PyOperand, PyOperand, PyOperand, PyPair>;
using PyKeyGradients = std::tuple<PyOperand, PyOperand, PyPair>;
using PyModulateGradients = std::tuple<PyOperand, PyOperand, PyOperand, PyOperand, PyPair>;
using PyGatedGradients = std::tuple<PyOperand, PyOperand, PyOperand>;

inline NormGradients to_norm_gradients(const Call& call, const PyPair& norm) {
  return {call.optional_output("weight", std::get<0>(norm)), call.optional_output("bias", std::get<1>(norm))};
}

inline AttentionGradients to_gradients(Call& call, const Problem& problem,
                                       const std::vector<PyQueryGradients>& queries,
                                       const std::vector<std::optional<PyKeyGradients>>& keys,
                                       bool deterministic) {
  AttentionGradients gradients{.deterministic = deterministic};
  for (const auto& [out, lse, q, norm] : queries) {
    gradients.queries.push_back({call.input("gradient of out", out),
                                 call.optional_input("gradient of lse", lse), call.output("q", q),
                                 to_norm_gradients(call, norm)});
    auto& found = gradients.queries.back();
    if (problem.segments) add_sample_axes(found.out, found.lse, found.q);
  }
  for (const auto& piece : keys) {
    auto& found = gradients.keys.emplace_back();
    if (!piece) continue;
    const auto& [k, v, norm] = *piece;
    found = {call.output("k", k), call.output("v", v), to_norm_gradients(call, norm)};
    if (problem.segments) add_sample_axes(found->k, found->v);
  }
  return gradients;
}

inline void py_attention(const PyProblem& py_problem, const std::vector<PyQueryGradients>& queries,
                         const std::vector<std::optional<PyKeyGradients>>& keys, bool deterministic,
                         nb::handle first) {
  Call call(first);
  const Problem problem = to_problem(call, py_problem);
  call.run(attention_backward, problem, to_gradients(call, problem, queries, keys, deterministic));
}

inline void py_norm_rope(PyOperand py_x, const PyTransforms& transforms, PyOperand out_gradient,
                         PyOperand x_gradient, const PyPair& norm) {
  Call call(py_x);
  const TensorView x = call.input("x", py_x);
  const Transform transform = to_transform(call, "norm", transforms);
  call.run(norm_rope_backward, x, transform, call.input("gradient of out", out_gradient),
           call.output("x", x_gradient), to_norm_gradients(call, norm));
}

inline void py_merge(PyItems outs, PyItems lses, PyOperand out_gradient, PyOperand lse_gradient,
                     const std::vector<PyPair>& py_part_gradients) {
  Call call(out_gradient);
  const Partial result_gradients{call.input("outs", out_gradient), call.input("lses", lse_gradient)};
  std::vector<PartialGradients> part_gradients;
  part_gradients.reserve(py_part_gradients.size());
  for (const auto& [out, lse] : py_part_gradients)
    part_gradients.push_back({call.output("outs", out), call.output("lses", lse)});
  call.run(merge_backward, to_parts(call, outs, lses), result_gradients, part_gradients);
}

inline void py_modulate(PyOperand py_x, PyOperand py_shift, PyOperand py_scale, PyOperand index,
                        const PyTransforms& transforms, const PyModulateGradients& py_gradients) {
  Call call(py_x);
  const TensorView x = call.input("x", py_x);
  const TensorView shift = call.input("shift", py_shift);
  const TensorView scale = call.input("scale", py_scale);
  const std::optional<Norm> norm = to_transform(call, "norm", transforms).norm;
  const auto& [of_out, of_x, of_shift, of_scale, of_norm] = py_gradients;
  const ModulateGradients gradients{call.input("gradient of out", of_out), call.optional_output("x", of_x),
                                    call.optional_output("shift", of_shift),
                                    call.optional_output("scale", of_scale),
                                    to_norm_gradients(call, of_norm)};
  call.run(modulate_backward, x, shift, scale, call.optional_input("index", index), norm, gradients);
}

inline void py_gated_residual(PyOperand py_update, PyOperand py_gate, PyOperand py_index,
                              const PyGatedGradients& py_gradients) {
  Call call(py_update);
  const TensorView update = call.input("update", py_update);
  const TensorView gate = call.input("gate", py_gate);
  const std::optional<TensorView> index = call.optional_input("index", py_index);
  const auto& [of_out, of_update, of_gate] = py_gradients;
  const GatedResidualGradients gradients{call.input("gradient of out", of_out),
                                         call.optional_output("update", of_update),
                                         call.optional_output("gate", of_gate)};
  call.run(gated_residual_backward, update, gate, index, gradients);
}

}  // namespace gradients

inline void bind_gradients(nb::module_& module) {
  module.def("attention_backward", gradients::py_attention);
  module.def("norm_rope_backward", gradients::py_norm_rope);
  module.def("merge_backward", gradients::py_merge);
  module.def("modulate_backward", gradients::py_modulate, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg(), nb::arg());
  module.def("gated_residual_backward", gradients::py_gated_residual, nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg());
}

}  // namespace braid
