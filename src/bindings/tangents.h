// The module's forward-mode pass.
#pragma once

#include "bindings/arguments.h"

namespace braid {

/// The problem's `tangents` are those of each q, each k, each v and the mask.
inline AttentionTangents to_tangents(Call& call, const Problem& problem, const Items& given,
                                     const Items& outs, const Items& lses) {
  const std::size_t queries = problem.queries.size();
  const std::size_t keys = problem.keys.size();
  AttentionTangents tangents{.dense_mask = call.optional_input("tangent of mask", given[queries + 2 * keys])};
  for (std::size_t index = 0; index < queries; ++index) {
    auto& found = tangents.queries.emplace_back();
    found = {call.optional_input("tangent of q", given[index]), call.output("out", outs[index]),
             call.optional_output("lse", lses.optional(index))};
    if (problem.segments) add_sample_axes(found.q, found.out, found.lse);
  }
  for (std::size_t index = queries; index < queries + keys; ++index) {
    auto& found = tangents.keys.emplace_back();
    found = {call.optional_input("tangent of k", given[index]),
             call.optional_input("tangent of v", given[index + keys])};
    if (problem.segments) add_sample_axes(found.k, found.v);
  }
  return tangents;
}

inline void py_attention_jvp(PyProblem given, PyItems outs, PyItems lses, PyItems kept, PyItems out_tangents,
                             PyItems lse_tangents) {
  Call call(items<"q">(given)[0]);
  const Problem problem = to_problem(call, given, outs, lses, kept);
  call.run(attention_jvp, problem,
           to_tangents(call, problem, items<"tangents">(given), out_tangents, lse_tangents));
}

}  // namespace braid
