// The Python module. It knows nothing of torch: tensors arrive as addresses, shapes and strides, in plain
// tuples that _native.pyi describes.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <tuple>
#include <vector>

#include "bindings/address.h"
#include "bindings/range_mask.h"
#include "braid/braid.h"

namespace nb = nanobind;

namespace braid {
namespace {

using PyView = std::tuple<std::uintptr_t, int, nb::tuple, nb::tuple>;
using PyNorm = std::tuple<int, std::optional<PyView>, std::optional<PyView>, float>;
using PyRope = std::tuple<PyView, PyView, int>;
using PyTransform = std::tuple<std::optional<PyNorm>, std::optional<PyRope>>;
using PyPair = std::tuple<PyView, PyView>;
using PyQueries = std::tuple<PyView, PyTransform, PyView, std::optional<PyView>, std::optional<PyView>>;
using PyKeys = std::tuple<PyView, PyView, PyTransform, std::optional<PyView>, std::optional<PyRope>,
                          std::optional<PyPair>>;
using PyMasks = std::tuple<bool, std::vector<PyTable>, std::optional<PyView>, std::optional<PyPair>>;
using PyContext = std::tuple<int, std::uintptr_t, int, nb::callable>;

MutableView to_view(const PyView& view) {
  const auto& [address, dtype, shape, strides] = view;
  MutableView result{.data = to_pointer(address),
                     .dtype = static_cast<DType>(dtype),
                     .rank = static_cast<int>(shape.size())};
  // The core refuses a rank that is too high, and names the argument.
  for (int axis = 0; axis < std::min(result.rank, kMaxRank); ++axis) {
    result.shape[axis] = nb::cast<std::int64_t>(shape[axis]);
    result.strides[axis] = nb::cast<std::int64_t>(strides[axis]);
  }
  return result;
}

std::optional<MutableView> to_view(const std::optional<PyView>& view) {
  return view ? std::optional(to_view(*view)) : std::nullopt;
}

/// For a struct of two views.
template <typename Pair>
std::optional<Pair> to_pair(const std::optional<PyPair>& pair) {
  if (!pair) return std::nullopt;
  return Pair{to_view(std::get<0>(*pair)), to_view(std::get<1>(*pair))};
}

std::optional<Norm> to_norm(const std::optional<PyNorm>& norm) {
  if (!norm) return std::nullopt;
  const auto& [kind, weight, bias, eps] = *norm;
  return Norm{static_cast<NormKind>(kind), to_view(weight), to_view(bias), eps};
}

std::optional<Rope> to_rope(const std::optional<PyRope>& rope) {
  if (!rope) return std::nullopt;
  const auto& [cos, sin, layout] = *rope;
  return Rope{to_view(cos), to_view(sin), static_cast<RopeLayout>(layout)};
}

Transform to_transform(const PyTransform& transform) {
  return {to_norm(std::get<0>(transform)), to_rope(std::get<1>(transform))};
}

Device to_device(int gpu) { return gpu < 0 ? Device{} : Device{DeviceKind::kCuda, gpu}; }

/// Runs `operation(context)`. A CPU call is long and lets other Python threads run; a GPU call only launches.
template <typename Operation>
void run(const PyContext& py_context, Operation operation) {
  const auto allocate = [&](std::size_t bytes) {
    const nb::gil_scoped_acquire python;
    return to_pointer(nb::cast<std::uintptr_t>(std::get<nb::callable>(py_context)(bytes)));
  };
  const auto& [gpu, stream, threads, allocator] = py_context;
  const Context context{to_device(gpu), to_pointer(stream), threads, allocate};
  std::optional<nb::gil_scoped_release> others_run;
  if (gpu < 0) others_run.emplace();
  operation(context);
}

void py_attention(const std::vector<PyQueries>& queries, const std::vector<PyKeys>& keys,
                  std::optional<float> scale, const PyMasks& masks, const PyContext& py_context) {
  const auto& [causal, tables, dense_mask, segments] = masks;
  Problem problem{.scale = scale,
                  .causal = causal,
                  .dense_mask = to_view(dense_mask),
                  .segments = to_pair<Segments>(segments)};
  for (const auto& [q, transform, out, lse, mask] : queries) {
    problem.queries.push_back(
        {to_view(q), to_transform(transform), to_view(out), to_view(lse), to_view(mask)});
  }
  for (const auto& [k, v, transform, mask, shift, kept] : keys) {
    problem.keys.push_back({to_view(k), to_view(v), to_transform(transform), to_view(mask), to_rope(shift),
                            to_pair<KeptPiece>(kept)});
  }
  for (const PyTable& table : tables) problem.ranges.push_back(to_range_mask(table));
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
  std::vector<Partial> parts;
  parts.reserve(py_parts.size());
  for (const auto& [out, lse] : py_parts) parts.push_back({to_view(out), to_view(lse)});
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
  module.def("attention", braid::py_attention, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg());
  module.def("norm_rope", braid::py_norm_rope);
  module.def("merge", braid::py_merge);
  module.def("modulate", braid::py_modulate, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg().none(), nb::arg(), nb::arg());
  module.def("gated_residual", braid::py_gated_residual, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg(), nb::arg());
  braid::bind_range_mask(module);
  module.def("describe_kernel", braid::py_describe_kernel);
  module.def("build_info", braid::py_build_info);
}
