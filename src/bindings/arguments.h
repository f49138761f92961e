// Turns Python's arguments into the core's. They come in lists and tuples that _native.pyi describes, and
// transforms in the encoding of _encoding.py.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <optional>
#include <tuple>
#include <vector>

#include "bindings/call.h"
#include "bindings/range_mask.h"
#include "braid/braid.h"

namespace braid {

using PyOperand = nb::handle;  // Or None, where it is optional.
using PyItems = nb::handle;
using PyPair = std::tuple<PyOperand, PyOperand>;
using PyTransforms = std::tuple<PyItems, PyItems, PyItems>;
using PyPieces = std::tuple<PyItems, PyItems, PyItems>;
using PyResults = std::tuple<PyItems, PyItems, PyItems, PyItems>;
using PyShifts = std::tuple<PyItems, PyItems>;
using PyMasks = std::tuple<PyItems, bool, std::vector<PyTable>, PyOperand, std::optional<PyPair>>;
using PyLimits = std::tuple<std::optional<std::int64_t>, std::optional<std::int64_t>, float>;
using PyProblem =
    std::tuple<PyPieces, PyResults, PyTransforms, PyShifts, PyMasks, PyLimits, std::optional<float>, int>;

/// The encoding has 0 for a norm or a rotation that is absent, and counts the two kinds of each from 1.
template <typename Kind>
Kind to_kind(const char* name, nb::handle code) {
  const int number = nb::cast<int>(code);
  if (number != 1 && number != 2)
    throw InvalidArgument(message(name, ": is of kind ", number, "; expected 1 or 2"));
  return static_cast<Kind>(number - 1);
}

inline std::optional<Rope> to_rope(Call& call, const char* name, PyOperand cos, PyOperand sin,
                                   nb::handle layout) {
  if (cos.is_none() || sin.is_none()) return std::nullopt;
  Rope rope{call.input(name, cos), call.input(name, sin), to_kind<RopeLayout>(name, layout)};
  if (rope.cos.strides != rope.sin.strides) {
    rope.cos = call.contiguous_input(name, cos);
    rope.sin = call.contiguous_input(name, sin);
  }
  return rope;
}

/// Transform number `index`. Empty lists mean that no piece has one.
inline Transform to_transform(Call& call, const char* norm_name, const PyTransforms& transforms,
                              std::size_t index = 0) {
  const auto [tables, kinds, eps] = std::tuple<Items, Items, Items>(transforms);
  if (kinds.empty()) return {};
  Transform transform;
  if (nb::cast<int>(kinds[2 * index]) != 0) {
    transform.norm = {to_kind<NormKind>(norm_name, kinds[2 * index]),
                      call.optional_input(norm_name, tables[4 * index]),
                      call.optional_input(norm_name, tables[4 * index + 1]), nb::cast<float>(eps[index])};
  }
  transform.rope = to_rope(call, "rope", tables[4 * index + 2], tables[4 * index + 3], kinds[2 * index + 1]);
  return transform;
}

/// The tensors of a packed batch come without an axis of samples.
template <typename Void>
void add_sample_axis(BasicView<Void>& view) {
  view.shape = {1, view.shape[0], view.shape[1], view.shape[2]};
  view.strides = {0, view.strides[0], view.strides[1], view.strides[2]};
  ++view.rank;
}

template <typename Void>
void add_sample_axis(std::optional<BasicView<Void>>& view) {
  if (view) add_sample_axis(*view);
}

template <typename... Views>
void add_sample_axes(Views&... views) {
  (add_sample_axis(views), ...);
}

inline Problem to_problem(Call& call, const PyProblem& py_problem) {
  const auto& [pieces, results, transforms, py_shifts, masks, limits, scale, precision] = py_problem;
  const auto& [py_row_masks, causal, tables, dense_mask, segments] = masks;
  const auto& [before, after, softcap] = limits;
  const auto [q, k, v] = std::tuple<Items, Items, Items>(pieces);
  const auto [outs, lses, keep, kept] = std::tuple<Items, Items, Items, Items>(results);
  const auto [shifts, shift_layouts] = std::tuple<Items, Items>(py_shifts);
  const Items row_masks(py_row_masks);
  if (k.size() != v.size()) throw InvalidArgument(message("v: got ", v.size(), " for ", k.size(), " of k"));

  Problem problem{.scale = scale,
                  .causal = causal,
                  .window = {before, after},
                  .softcap = softcap,
                  .precision = static_cast<Precision>(precision)};
  problem.queries.reserve(q.size());
  for (std::size_t index = 0; index < q.size(); ++index) {
    problem.queries.push_back({.q = call.input("q", q[index]),
                               .transform = to_transform(call, "q_norm", transforms, index),
                               .out = call.output("out", outs[index]),
                               .lse = call.optional_output("lse", lses.optional(index)),
                               .mask = call.optional_input("query_mask", row_masks.optional(index))});
  }

  problem.keys.reserve(k.size());
  for (std::size_t index = 0, next_kept = 0; index < k.size(); ++index) {
    problem.keys.push_back({.k = call.input("k", k[index]),
                            .v = call.input("v", v[index]),
                            .transform = to_transform(call, "k_norm", transforms, q.size() + index),
                            .mask = call.optional_input("key_mask", row_masks.optional(q.size() + index)),
                            .shift = to_rope(call, "shift", shifts.optional(2 * index),
                                             shifts.optional(2 * index + 1), shift_layouts.optional(index))});
    if (!kept.empty() && nb::cast<int>(keep[index]) != 0) {
      problem.keys.back().kept = {call.output("k", kept[next_kept]), call.output("v", kept[next_kept + 1])};
      next_kept += 2;
    }
  }

  for (const PyTable& table : tables) problem.ranges.push_back(to_range_mask(table));
  problem.dense_mask = call.optional_input("mask", dense_mask);
  if (segments) {
    const auto& [query_starts, key_starts] = *segments;
    problem.segments = {call.input("cu_seqlens_q", query_starts), call.input("cu_seqlens_k", key_starts)};
    for (QueryPiece& piece : problem.queries) add_sample_axes(piece.q, piece.out, piece.lse);
    for (KeyPiece& piece : problem.keys) add_sample_axes(piece.k, piece.v);
  }
  return problem;
}

inline std::vector<Partial> to_parts(Call& call, Items outs, Items lses) {
  if (outs.size() != lses.size())
    throw InvalidArgument(
        message("lses: got ", lses.size(), " for ", outs.size(), " outs; expected one for each"));
  std::vector<Partial> parts;
  parts.reserve(outs.size());
  for (std::size_t index = 0; index < outs.size(); ++index)
    parts.push_back({call.input("outs", outs[index]), call.input("lses", lses[index])});
  return parts;
}

}  // namespace braid
