// The Python module.
#include <nanobind/stl/string.h>

#include "bindings/arguments.h"
#include "bindings/gradients.h"
#include "bindings/shard.h"
#include "bindings/tangents.h"
#include "bindings/verify.h"

namespace braid {
namespace {

void py_attention(PyProblem problem, PyItems outs, PyItems lses, PyItems kept) {
  Call call(items<"q">(problem)[0]);
  call.run(attention, to_problem(call, problem, outs, lses, kept));
}

void py_norm_rope(PyOperand py_x, const PyTransforms& transforms, PyOperand out) {
  Call call(py_x);
  const Transform transform = to_transform(call, "norm", transforms);
  const TensorView x = call.input("x", py_x);
  call.run(norm_rope, x, transform, call.output("out", out));
}

void py_merge(PyItems outs, PyItems lses, PyOperand out, PyOperand lse) {
  Call call(out);
  const std::vector<Partial> parts = to_parts(call, outs, lses);
  call.run(merge, parts, call.output("out", out), call.output("lse", lse));
}

void py_modulate(PyOperand py_x, PyOperand py_shift, PyOperand py_scale, PyOperand py_index,
                 const PyTransforms& transforms, PyOperand out) {
  Call call(py_x);
  const TensorView x = call.input("x", py_x);
  const std::optional<TensorView> shift = call.optional_input("shift", py_shift);
  const std::optional<TensorView> scale = call.optional_input("scale", py_scale);
  const std::optional<Norm> norm = to_transform(call, "norm", transforms).norm;
  call.run(modulate, x, shift, scale, call.optional_input("index", py_index), norm, call.output("out", out));
}

/// `transforms` has the update's norm, and then the next norm, which is present if `out` is.
void py_residual_modulate(PyOperand py_residual, PyOperand py_update, PyOperand gate, PyOperand shift,
                          PyOperand scale, PyOperand index, const PyTransforms& py_transforms, PyOperand sum,
                          PyOperand out) {
  Call call(py_residual);
  const auto transforms = std::make_from_tuple<Transforms>(py_transforms);
  const TensorView residual = call.input("residual", py_residual);
  const Update update{call.input("update", py_update), to_transform(call, "norm", transforms, 0).norm,
                      call.optional_input("gate", gate)};
  std::optional<NextNorm> next;
  if (const std::optional<Norm> norm = to_transform(call, "norm", transforms, 1).norm) {
    next = {*norm, call.optional_input("shift", shift), call.optional_input("scale", scale),
            call.output("out", out)};
  }
  call.run(residual_modulate, residual, update, call.optional_input("index", index), call.output("out", sum),
           next);
}

void py_activate(std::uint8_t function, PyOperand py_x, PyOperand factor, PyOperand out) {
  Call call(py_x);
  const TensorView x = call.input("x", py_x);
  call.run(activate, static_cast<Activation>(function), x, call.optional_input("factor", factor),
           call.output("out", out));
}

std::string py_describe_kernel(int gpu, int dtype, int head_dim, int pass) {
  return describe_kernel(to_device(gpu), static_cast<DType>(dtype), head_dim, static_cast<Pass>(pass));
}

auto py_build_info() {
  const BuildInfo info = build_info();
  return std::tuple(info.version, info.compiler, info.cuda_version, info.cpu_instruction_sets,
                    info.gpu_architectures, info.highway_version);
}

/// What is not caught here goes on to nanobind, which makes a RuntimeError of it.
void translate_error(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const InvalidArgument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const InvalidType& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  } catch (const Unsupported& error) {
    PyErr_SetString(PyExc_NotImplementedError, error.what());
  }
}

}  // namespace
}  // namespace braid

NB_MODULE(_native, module) {
  nb::register_exception_translator(braid::translate_error);
  module.def("connect", braid::connect, nb::arg("tensor_type"), nb::arg("parameter_type"), nb::arg("dtypes"),
             nb::arg("new_scratch"), nb::arg("current_stream").none(), nb::arg("count_threads"),
             nb::arg("exchange").none());
  module.def("is_plain", braid::is_plain);
  module.def("attention", braid::py_attention);
  module.def("attention_jvp", braid::py_attention_jvp);
  module.def("norm_rope", braid::py_norm_rope);
  module.def("merge", braid::py_merge);
  const auto required = nb::arg();
  const auto optional = nb::arg().none();
  module.def("modulate", braid::py_modulate, required, optional, optional, optional, required, required);
  module.def("residual_modulate", braid::py_residual_modulate, required, required, optional, optional,
             optional, optional, required, required, optional);
  module.def("activate", braid::py_activate, required, required, optional, required);
  braid::bind_gradients(module);
  braid::bind_range_mask(module);
  braid::bind_shard(module);
  braid::bind_verify(module);
  module.def("describe_kernel", braid::py_describe_kernel);
  module.def("build_info", braid::py_build_info);
}
