// The Python module.
#include <nanobind/stl/string.h>

#include <functional>

#include "bindings/arguments.h"
#include "bindings/gradients.h"
#include "bindings/shard.h"

namespace braid {
namespace {

void py_attention(const PyProblem& py_problem, const PyContext& py_context) {
  const Problem problem = to_problem(py_problem);
  run(py_context, [&](const Context& context) { attention(problem, context); });
}

void py_norm_rope(const PyView& py_x, const PyTransform& py_transform, const PyView& py_out,
                  const PyContext& py_context) {
  const TensorView x = to_view(py_x);
  const Transform transform = to_transform(py_transform);
  const MutableView out = to_view(py_out);
  run(py_context, [&](const Context& context) { norm_rope(x, transform, out, context); });
}

void py_merge(const std::vector<PyPair>& py_parts, const PyView& py_out, const PyView& py_lse,
              const PyContext& py_context) {
  const auto parts = to_pairs<Partial>(py_parts);
  const MutableView out = to_view(py_out);
  const MutableView lse = to_view(py_lse);
  run(py_context, [&](const Context& context) { merge(parts, out, lse, context); });
}

void py_modulate(const PyView& py_x, const PyView& py_shift, const PyView& py_scale,
                 const std::optional<PyView>& py_index, const std::optional<PyNorm>& py_norm,
                 const PyView& py_out, const PyContext& py_context) {
  run(py_context, std::bind_front(modulate, to_view(py_x), to_view(py_shift), to_view(py_scale),
                                  to_view(py_index), to_norm(py_norm), to_view(py_out)));
}

void py_gated_residual(const PyView& py_residual, const PyView& py_update, const PyView& py_gate,
                       const std::optional<PyView>& py_index, const PyView& py_out,
                       const PyContext& py_context) {
  run(py_context, std::bind_front(gated_residual, to_view(py_residual), to_view(py_update), to_view(py_gate),
                                  to_view(py_index), to_view(py_out)));
}

std::string py_describe_kernel(int gpu, int dtype, int head_dim) {
  return describe_kernel(to_device(gpu), static_cast<DType>(dtype), head_dim);
}

auto py_build_info() {
  const BuildInfo info = build_info();
  return std::tuple(info.version, info.compiler, info.cuda_version, info.cpu_instruction_sets,
                    info.gpu_architectures);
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
  module.def("attention", braid::py_attention);
  module.def("norm_rope", braid::py_norm_rope);
  module.def("merge", braid::py_merge);
  module.def("modulate", braid::py_modulate, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg().none(), nb::arg(), nb::arg());
  module.def("gated_residual", braid::py_gated_residual, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg(), nb::arg());
  braid::bind_gradients(module);
  braid::bind_range_mask(module);
  braid::bind_shard(module);
  module.def("describe_kernel", braid::py_describe_kernel);
  module.def("build_info", braid::py_build_info);
}
