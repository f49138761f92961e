#include "core/attention.h"

#include <algorithm>
#include <cstddef>

#include "core/lower.h"
#include "core/prepass.h"

namespace braid {
namespace {

void check_outputs(const Backend& backend, const Problem& problem) {
  for (int index = 0; index < std::ssize(problem.queries); ++index) {
    require_addressable(backend, problem.queries[index].out, {"out", {"stream", index}});
  }
  for (int index = 0; index < std::ssize(problem.keys); ++index) {
    if (const auto& kept = problem.keys[index].kept) {
      require_addressable(backend, kept->k, {"kept k", {"key piece", index}});
      require_addressable(backend, kept->v, {"kept v", {"key piece", index}});
    }
  }
}

}  // namespace

void attention_on(Backend& backend, const Problem& problem, const Round& round) {
  auto [forward, key_transforms] = lower_problem(problem);
  forward.round = round;
  backend.require_support(forward.signature);
  check_outputs(backend, problem);
  const bool has_queries = std::ranges::any_of(
      forward.queries, [](const QueryOperand& piece) { return piece.extent.elements() > 0; });

  Prepass prepass(backend);
  for (QueryOperand& piece : forward.queries) prepass.consider(piece.q, piece.extent);
  for (std::size_t index = 0; index < forward.keys.size(); ++index) {
    KeyOperand& piece = forward.keys[index];
    if (const auto& kept = problem.keys[index].kept) {
      prepass.add(piece.k, piece.extent, key_transforms[index], strided(kept->k));
      prepass.add(piece.v, piece.extent, {}, strided(kept->v));
    } else if (has_queries) {
      prepass.consider(piece.k, piece.extent, key_transforms[index]);
      prepass.consider(piece.v, piece.extent);
    }
  }
  prepass.run();
  if (has_queries) backend.attend(forward);
}

}  // namespace braid
