// The module's calls for context parallelism.
#pragma once

#include <functional>

#include "bindings/gradients.h"
#include "core/shard.h"

namespace braid {
namespace shard {

using PyRuns = std::vector<std::tuple<int, int>>;
using PyPlacement = std::tuple<int, int, PyRuns, PyRuns>;
using PyRound = std::tuple<std::uintptr_t, bool, bool, int>;
using PyRoute = std::tuple<std::int64_t, std::int64_t, int, int>;
using PyCargo = std::tuple<PyView, PyTransform, int, std::uintptr_t, std::vector<PyRoute>>;

inline std::vector<plan::Run> to_runs(const PyRuns& py_runs) {
  std::vector<plan::Run> runs;
  runs.reserve(py_runs.size());
  for (const auto& [start, stop] : py_runs) runs.push_back({start, stop});
  return runs;
}

inline Problem to_placed_problem(const PyProblem& py_problem, const PyPlacement& placement) {
  Problem problem = to_problem(py_problem);
  const auto& [query_count, key_count, queries, keys] = placement;
  localize_masks(problem, {query_count, key_count, to_runs(queries), to_runs(keys)});
  return problem;
}

inline Round to_round(const PyRound& round) {
  const auto& [carry, is_first, is_last, spare_processors] = round;
  return {to_pointer(carry), is_first, is_last, spare_processors};
}

inline std::vector<Cargo> to_cargo(const std::vector<PyCargo>& py_cargo) {
  std::vector<Cargo> cargo;
  cargo.reserve(py_cargo.size());
  for (const auto& [tensor, transform, coding, buffer, routes] : py_cargo) {
    cargo.push_back({to_view(tensor), to_transform(transform), static_cast<Coding>(coding)});
    for (const auto& [offset, position_bytes, first_head, end_head] : routes) {
      cargo.back().routes.push_back(
          {static_cast<std::byte*>(to_pointer(buffer)) + offset, position_bytes, first_head, end_head});
    }
  }
  return cargo;
}

inline void py_check(const PyProblem& problem, const PyContext& py_context) {
  run(py_context, std::bind_front(check, to_problem(problem)));
}

inline std::size_t py_carry_bytes(const PyView& py_q, const PyView& py_v, int precision,
                                  const PyContext& py_context) {
  const TensorView q = to_view(py_q);
  const TensorView v = to_view(py_v);
  std::size_t bytes = 0;
  run(py_context,
      [&](const Context& context) { bytes = carry_bytes(q, v, static_cast<Precision>(precision), context); });
  return bytes;
}

inline std::size_t py_backward_carry_bytes(const PyView& py_q, const PyContext& py_context) {
  const TensorView q = to_view(py_q);
  std::size_t bytes = 0;
  run(py_context, [&](const Context& context) { bytes = backward_carry_bytes(q, context); });
  return bytes;
}

inline void py_attend(const PyProblem& problem, const PyPlacement& placement, const PyRound& round,
                      const PyContext& py_context) {
  run(py_context, std::bind_front(attend, to_placed_problem(problem, placement), to_round(round)));
}

inline void py_attend_backward(const PyProblem& problem, const PyPlacement& placement, const PyRound& round,
                               const std::vector<gradients::PyQueryGradients>& queries,
                               const std::vector<std::optional<gradients::PyKeyGradients>>& keys,
                               bool deterministic, const PyContext& py_context) {
  run(py_context, std::bind_front(attend_backward, to_placed_problem(problem, placement),
                                  gradients::to_gradients(queries, keys, deterministic), to_round(round)));
}

inline int py_head_bytes(int coding, int dtype, int channels) {
  return HeadFormat::of(static_cast<Coding>(coding), static_cast<DType>(dtype), channels).bytes;
}

inline void py_pack(const std::vector<PyCargo>& cargo, const PyContext& py_context) {
  run(py_context, std::bind_front(pack, to_cargo(cargo)));
}

inline void py_unpack(const std::vector<PyCargo>& cargo, const PyContext& py_context) {
  run(py_context, std::bind_front(unpack, to_cargo(cargo)));
}

}  // namespace shard

inline void bind_shard(nb::module_& module) {
  module.def("check_attention", shard::py_check);
  module.def("carry_bytes", shard::py_carry_bytes);
  module.def("backward_carry_bytes", shard::py_backward_carry_bytes);
  module.def("attend_round", shard::py_attend);
  module.def("attend_round_backward", shard::py_attend_backward);
  module.def("head_bytes", shard::py_head_bytes);
  module.def("pack", shard::py_pack);
  module.def("unpack", shard::py_unpack);
}

}  // namespace braid
