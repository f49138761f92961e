// The module's backward passes.
#pragma once

#include "bindings/arguments.h"

namespace braid {
namespace gradients {

using PyGradients = nb::handle;  // A ProblemGradients of _ops/problem.py.
using PyModulateGradients = std::tuple<PyOperand, PyOperand, PyOperand, PyOperand, PyPair, PyOperand>;
using PyUpdateGradients = std::tuple<PyOperand, PyOperand, PyOperand, PyPair>;

inline NormGradients to_norm_gradients(const Call& call, const PyPair& norm) {
  return {call.optional_output("weight", std::get<0>(norm)), call.optional_output("bias", std::get<1>(norm))};
}

inline AttentionGradients to_gradients(Call& call, const Problem& problem, PyGradients given) {
  const Items tables = items<"tables">(given);
  const auto of_norm = [&](std::size_t index) {
    return to_norm_gradients(call, {tables.optional(4 * index), tables.optional(4 * index + 1)});
  };
  AttentionGradients gradients{.deterministic = field<"deterministic", bool>(given),
                               .dense_mask = call.optional_output("mask", attribute<"mask">(given))};

  const Items outs = items<"outs">(given);
  const Items lses = items<"lses">(given);
  const Items q = items<"q">(given);
  for (std::size_t index = 0; index < q.size(); ++index) {
    gradients.queries.push_back({call.input("gradient of out", outs[index]),
                                 call.optional_input("gradient of lse", lses.optional(index)),
                                 call.output("q", q[index]), of_norm(index)});
    auto& found = gradients.queries.back();
    if (problem.segments) add_sample_axes(found.out, found.lse, found.q);
  }

  const Items k = items<"k">(given);
  const Items v = items<"v">(given);
  for (std::size_t index = 0; index < k.size(); ++index) {
    auto& found = gradients.keys.emplace_back();
    if (k[index].is_none()) continue;
    found = {call.output("k", k[index]), call.output("v", v[index]), of_norm(q.size() + index)};
    if (problem.segments) add_sample_axes(found->k, found->v);
  }
  return gradients;
}

inline void py_attention(PyProblem py_problem, PyItems outs, PyItems lses, PyGradients gradients) {
  Call call(items<"q">(py_problem)[0]);
  const Problem problem = to_problem(call, py_problem, outs, lses);
  call.run(attention_backward, problem, to_gradients(call, problem, gradients));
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
  const std::optional<TensorView> shift = call.optional_input("shift", py_shift);
  const std::optional<TensorView> scale = call.optional_input("scale", py_scale);
  const std::optional<Norm> norm = to_transform(call, "norm", transforms).norm;
  const auto& [of_out, of_x, of_shift, of_scale, of_norm, bypass] = py_gradients;
  const ModulateGradients gradients{
      call.input("gradient of out", of_out),   call.optional_output("x", of_x),
      call.optional_output("shift", of_shift), call.optional_output("scale", of_scale),
      to_norm_gradients(call, of_norm),        call.optional_input("bypass", bypass)};
  call.run(modulate_backward, x, shift, scale, call.optional_input("index", index), norm, gradients);
}

inline void py_update(PyOperand rows, PyOperand gate, PyOperand index, const PyTransforms& transforms,
                      const PyUpdateGradients& py_gradients) {
  Call call(rows);
  const Update update{call.input("update", rows), to_transform(call, "norm", transforms).norm,
                      call.optional_input("gate", gate)};
  const auto& [of_out, of_update, of_gate, of_norm] = py_gradients;
  const GatedResidualGradients gradients{
      call.input("gradient of out", of_out), call.optional_output("update", of_update),
      call.optional_output("gate", of_gate), to_norm_gradients(call, of_norm)};
  call.run(update_backward, update, call.optional_input("index", index), gradients);
}

inline void py_activate(std::uint8_t function, PyOperand py_x, PyOperand factor, PyOperand of_out,
                        const PyPair& of_inputs) {
  Call call(py_x);
  const TensorView x = call.input("x", py_x);
  const auto& [of_x, of_factor] = of_inputs;
  const ActivateGradients gradients{call.input("gradient of out", of_out), call.optional_output("x", of_x),
                                    call.optional_output("factor", of_factor)};
  call.run(activate_backward, static_cast<Activation>(function), x, call.optional_input("factor", factor),
           gradients);
}

}  // namespace gradients

inline void bind_gradients(nb::module_& module) {
  module.def("attention_backward", gradients::py_attention);
  module.def("norm_rope_backward", gradients::py_norm_rope);
  module.def("merge_backward", gradients::py_merge);
  const auto required = nb::arg();
  const auto optional = nb::arg().none();
  module.def("modulate_backward", gradients::py_modulate, required, optional, optional, optional, required,
             required);
  module.def("update_backward", gradients::py_update, required, optional, optional, required, required);
  module.def("activate_backward", gradients::py_activate, required, required, optional, required, required);
}

}  // namespace braid
