// The module knows nothing of torch: tensors arrive as addresses, shapes and strides, in plain tuples that
// _native.pyi describes.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <optional>
#include <tuple>
#include <vector>

#include "bindings/address.h"
#include "bindings/range_mask.h"
#include "braid/braid.h"

namespace nb = nanobind;

namespace braid {

using PyView = std::tuple<std::uintptr_t, int, nb::tuple, nb::tuple>;
using PyNorm = std::tuple<int, std::optional<PyView>, std::optional<PyView>, float>;
using PyRope = std::tuple<PyView, PyView, int>;
using PyTransform = std::tuple<std::optional<PyNorm>, std::optional<PyRope>>;
using PyPair = std::tuple<PyView, PyView>;
using PyQueries = std::tuple<PyView, PyTransform, PyView, std::optional<PyView>, std::optional<PyView>>;
using PyKeys = std::tuple<PyView, PyView, PyTransform, std::optional<PyView>, std::optional<PyRope>,
                          std::optional<PyPair>>;
using PyMasks = std::tuple<bool, std::vector<PyTable>, std::optional<PyView>, std::optional<PyPair>>;
using PyLimits = std::tuple<std::optional<std::int64_t>, std::optional<std::int64_t>, float>;
using PyProblem =
    std::tuple<std::vector<PyQueries>, std::vector<PyKeys>, std::optional<float>, PyMasks, PyLimits, int>;
using PyContext = std::tuple<int, std::uintptr_t, int, nb::callable>;

inline MutableView to_view(const PyView& view) {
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

inline std::optional<MutableView> to_view(const std::optional<PyView>& view) {
  return view ? std::optional(to_view(*view)) : std::nullopt;
}

/// For a struct of two views.
template <typename Pair>
std::optional<Pair> to_pair(const std::optional<PyPair>& pair) {
  if (!pair) return std::nullopt;
  return Pair{to_view(std::get<0>(*pair)), to_view(std::get<1>(*pair))};
}

inline std::optional<Norm> to_norm(const std::optional<PyNorm>& norm) {
  if (!norm) return std::nullopt;
  const auto& [kind, weight, bias, eps] = *norm;
  return Norm{static_cast<NormKind>(kind), to_view(weight), to_view(bias), eps};
}

inline std::optional<Rope> to_rope(const std::optional<PyRope>& rope) {
  if (!rope) return std::nullopt;
  const auto& [cos, sin, layout] = *rope;
  return Rope{to_view(cos), to_view(sin), static_cast<RopeLayout>(layout)};
}

inline Transform to_transform(const PyTransform& transform) {
  return {to_norm(std::get<0>(transform)), to_rope(std::get<1>(transform))};
}

inline Device to_device(int gpu) { return gpu < 0 ? Device{} : Device{DeviceKind::kCuda, gpu}; }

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

inline Problem to_problem(const PyProblem& py_problem) {
  const auto& [queries, keys, scale, masks, limits, precision] = py_problem;
  const auto& [before, after, softcap] = limits;
  const auto& [causal, tables, dense_mask, segments] = masks;
  Problem problem{.scale = scale,
                  .causal = causal,
                  .dense_mask = to_view(dense_mask),
                  .segments = to_pair<Segments>(segments),
                  .window = {before, after},
                  .softcap = softcap,
                  .precision = static_cast<Precision>(precision)};
  for (const auto& [q, transform, out, lse, mask] : queries) {
    problem.queries.push_back(
        {to_view(q), to_transform(transform), to_view(out), to_view(lse), to_view(mask)});
  }
  for (const auto& [k, v, transform, mask, shift, kept] : keys) {
    problem.keys.push_back({to_view(k), to_view(v), to_transform(transform), to_view(mask), to_rope(shift),
                            to_pair<KeptPiece>(kept)});
  }
  for (const PyTable& table : tables) problem.ranges.push_back(to_range_mask(table));
  return problem;
}

template <typename Pair>
std::vector<Pair> to_pairs(const std::vector<PyPair>& py_pairs) {
  std::vector<Pair> pairs;
  pairs.reserve(py_pairs.size());
  for (const auto& [first, second] : py_pairs) pairs.push_back({to_view(first), to_view(second)});
  return pairs;
}

}  // namespace braid
