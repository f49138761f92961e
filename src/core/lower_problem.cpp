#include <algorithm>
#include <cmath>
#include <limits>

#include "base/message.h"
#include "core/lower.h"

namespace braid {
namespace {

/// Leaves room to multiply the scale by log2(e).
constexpr float kMaxScale = 1e38F;

/// With a smaller scale, a score that has overflowed to -inf could be an ordinary logit.
constexpr float kMinScale = 1e-33F;

Owner query_owner(int index) { return {"stream", index}; }

/// The last key pieces go with the query pieces; any before them are the past.
int past_count(const Problem& problem) {
  return std::max(0, static_cast<int>(std::ssize(problem.keys) - std::ssize(problem.queries)));
}

Owner key_owner(const Problem& problem, int index) {
  const int past = past_count(problem);
  return index < past ? Owner{"past piece", index} : Owner{"stream", index - past};
}

/// The first stream sets the signature, and all other pieces must match it.
Signature find_signature(const Problem& problem) {
  if (problem.queries.empty() || problem.keys.empty()) {
    throw InvalidArgument("streams: got none; expected at least one, though it may have no rows");
  }
  const int first = past_count(problem);
  const Argument k_name{"k", key_owner(problem, first)};
  const Extent q = check_activations(problem.queries[0].q, {"q", query_owner(0)});
  const Extent k = check_activations(problem.keys[first].k, k_name);
  const Argument v_name{"v", k_name.owner};
  const Extent v = check_activations(problem.keys[first].v, v_name);
  if (q.heads > 0 && (k.heads == 0 || q.heads % k.heads != 0)) {
    throw InvalidArgument(message(k_name, ": has ", k.heads, " heads, which must divide the ", q.heads,
                                  " heads of q (tensors are [B, S, H, D])"));
  }
  if (q.channels == 0) throw InvalidArgument("q: has head dim 0; expected 1 or more");
  if (v.channels == 0) throw InvalidArgument(message(v_name, ": has head dim 0; expected 1 or more"));
  return {.dtype = problem.queries[0].q.dtype,
          .samples = q.samples,
          .heads = q.heads,
          .key_heads = k.heads,
          .head_dim = q.channels,
          .value_dim = v.channels,
          .precision = problem.precision};
}

float find_scale(const Problem& problem, const Signature& signature) {
  const float scale = problem.scale.value_or(static_cast<float>(1 / std::sqrt(signature.head_dim)));
  if (scale != 0 && (std::isnan(scale) || std::abs(scale) < kMinScale || std::abs(scale) > kMaxScale)) {
    throw InvalidArgument(message("scale: is ", scale, "; expected a number of size at most ", kMaxScale,
                                  ", and either 0 or at least ", kMinScale));
  }
  return scale;
}

float find_softcap(const Problem& problem) {
  if (!std::isfinite(problem.softcap) || problem.softcap < 0)
    throw InvalidArgument(
        message("softcap: got ", problem.softcap, "; expected a finite number above 0, or 0 for none"));
  return problem.softcap < std::numeric_limits<float>::min() ? 0 : problem.softcap;
}

QueryOperand lower_queries(const QueryPiece& piece, const Signature& signature, const Owner& owner) {
  const int rows = check_activations(piece.q, {"q", owner}).rows;
  const Extent extent{signature.samples, rows, signature.heads, signature.head_dim};
  check_like(piece.q, {"q", owner}, signature.dtype, extent);
  check_like(piece.out, {"out", owner}, signature.dtype, signature.of_values(extent));
  if (piece.lse) check_lse(*piece.lse, {"lse", owner}, extent);
  return {.extent = extent,
          .q = strided(piece.q),
          .transform = lower_transform(piece.transform, extent, "q_norm", owner),
          .out = strided(piece.out),
          .lse = piece.lse ? strided_lse(*piece.lse) : Output{},
          .mask = lower_row_mask(piece.mask, extent, {"query_mask", owner})};
}

KeyOperand lower_keys(const KeyPiece& piece, const Signature& signature, const Owner& owner) {
  const int rows = check_activations(piece.k, {"k", owner}).rows;
  const Extent extent{signature.samples, rows, signature.key_heads, signature.head_dim};
  check_like(piece.k, {"k", owner}, signature.dtype, extent);
  check_like(piece.v, {"v", owner}, signature.dtype, signature.of_values(extent));
  if (piece.kept) {
    check_like(piece.kept->k, {"kept k", owner}, signature.dtype, extent);
    check_like(piece.kept->v, {"kept v", owner}, signature.dtype, signature.of_values(extent));
  }
  return {.extent = extent,
          .k = strided(piece.k),
          .v = strided(piece.v),
          .mask = lower_row_mask(piece.mask, extent, {"key_mask", owner}),
          .shift = piece.shift ? lower_shift(*piece.shift, extent, owner) : RowTransform{}};
}

/// The limits on one tensor also hold for all pieces together.
template <typename Operand>
void check_total(const std::vector<Operand>& pieces, std::string_view name) {
  std::int64_t rows = 0;
  std::int64_t sites = 0;
  for (const Operand& piece : pieces) {
    rows += piece.extent.rows;
    sites += piece.extent.positions() * piece.extent.heads;
  }
  if (rows > kMaxRows || sites > kMaxSites) {
    throw InvalidArgument(message(name, ": all streams together have S = ", rows, " and B * S * H = ", sites,
                                  "; at most ", kMaxRows, " and ", kMaxSites, " are accepted"));
  }
}

}  // namespace

void check_differentiable(const Problem& problem) {
  if (problem.precision != Precision::kExact)
    throw Unsupported("precision: '8bit' has no gradient; use 'exact'");
  if (problem.sparse != 1) throw Unsupported("sparse: has no gradient; leave it out, or use a block mask");
}

LoweredProblem lower_problem(const Problem& problem) {
  const Signature signature = find_signature(problem);
  LoweredProblem lowered{.forward = {.signature = signature,
                                     .scale = find_scale(problem, signature),
                                     .softcap = find_softcap(problem)}};
  Forward& forward = lowered.forward;
  for (int index = 0; index < std::ssize(problem.queries); ++index) {
    forward.queries.push_back(lower_queries(problem.queries[index], signature, query_owner(index)));
  }
  for (int index = 0; index < std::ssize(problem.keys); ++index) {
    const KeyPiece& piece = problem.keys[index];
    const Owner owner = key_owner(problem, index);
    forward.keys.push_back(lower_keys(piece, signature, owner));
    lowered.key_transforms.push_back(
        lower_transform(piece.transform, forward.keys.back().extent, "k_norm", owner));
  }
  check_total(forward.queries, "q");
  check_total(forward.keys, "k");
  lower_masks(problem, forward);
  lowered.sparsity = lower_sparsity(problem, forward);
  return lowered;
}

}  // namespace braid
