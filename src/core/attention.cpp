#include "core/attention.h"

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

#include "core/align_pieces.h"
#include "core/lower.h"
#include "core/postpass.h"
#include "core/precision.h"
#include "core/prepass.h"
#include "core/sparse.h"

namespace braid {
namespace {

/// Writes the kept K and V. If the attention kernel `is_needed`, also rewrites inputs that it cannot use.
void prepare_inputs(Backend& backend, const Problem& problem, LoweredProblem& lowered, bool is_needed) {
  Forward& forward = lowered.forward;
  const Signature& signature = forward.signature;

  const bool kernel_prepares = backend.prepares_queries(signature);
  const bool quantizer_transforms = signature.precision == Precision::kEightBit;

  Prepass prepass(backend);
  prepass.consider_queries(forward);
  for (std::size_t index = 0; index < forward.keys.size(); ++index) {
    KeyOperand& piece = forward.keys[index];
    RowTransform& transform = lowered.key_transforms[index];
    if (const auto& kept = problem.keys[index].kept) {
      prepass.keep(piece.k, piece.extent, transform, strided(kept->k));
      prepass.keep(piece.v, signature.of_values(piece.extent), {}, strided(kept->v));
    } else if (is_needed) {
      if (quantizer_transforms) piece.transform = std::exchange(transform, {});
      if (kernel_prepares || !lacks_only_shift(piece, transform))
        prepass.consider(piece.k, piece.extent, transform);
      prepass.consider(piece.v, signature.of_values(piece.extent));
    }
  }
  prepass.run();
  if (is_needed && !kernel_prepares) apply_shifts(backend, forward);
}

}  // namespace

void attention_on(Backend& backend, const Problem& problem, const Round& round) {
  LoweredProblem lowered = lower_problem(problem);
  Forward& forward = lowered.forward;
  check_precision(backend, forward);
  forward.round = round;
  forward.signature.precision = choose_precision(backend, lowered);
  const bool has_queries = std::ranges::any_of(
      forward.queries, [](const QueryOperand& piece) { return piece.extent.elements() > 0; });
  const std::vector<ValueCheck> checks = value_checks(forward);
  backend.check_before(checks);
  if (lowered.sparsity && has_queries) return attend_sparsely(backend, problem, std::move(lowered));
  prepare_inputs(backend, problem, lowered, has_queries);
  if (!has_queries) return;

  // Only the last round has results, but a kernel may write hidden rows in any.
  Postpass postpass(backend);
  for (QueryOperand& piece : forward.queries)
    postpass.consider(piece.out, forward.signature.of_values(piece.extent));
  postpass.divert();
  align_pieces(forward);
  backend.attend(forward);
  if (!checks.empty()) backend.check_after(checks, results_of(forward.signature, forward.queries));
  if (round.is_last) postpass.run();
}

}  // namespace braid
