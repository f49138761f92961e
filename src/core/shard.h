// One rank's work under context parallelism. The transfers between these calls are the caller's.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "braid/context.h"
#include "braid/gradients.h"
#include "braid/problem.h"
#include "ir/pack.h"
#include "plan/slice.h"

namespace braid::shard {

/// Throws what `attention` would, and runs nothing.
void check(const Problem& problem, const Context& context);

/// Where a problem's rows lie among those of all ranks.
struct Placement {
  int query_count = 0;
  int key_count = 0;
  std::vector<plan::Run> queries{};
  std::vector<plan::Run> keys{};
};

/// Turns `ranges` and `causal`, which number the rows of all ranks, into masks of the problem's own rows.
/// A problem with a block mask must have all rows, in order, and is left as it is.
void localize_masks(Problem& problem, const Placement& placement);

/// The sizes of the carries. Only dtypes and shapes matter, and `v` may be that of any round.
std::size_t carry_bytes(const TensorView& q, const TensorView& v, Precision precision,
                        const Context& context);
std::size_t backward_carry_bytes(const TensorView& q, const Context& context);

void attend(const Problem& problem, const Round& round, const Context& context);

/// `out` and `lse` are those of all rounds together. Only the last round writes the gradient of q.
void attend_backward(const Problem& problem, const AttentionGradients& gradients, const Round& round,
                     const Context& context);

struct PackRequest {
  MutableView tensor{};
  Transform transform{};  ///< Only for packing.
  Coding coding = Coding::kExact;
  std::vector<Route> routes{};
};

void pack(std::span<const PackRequest> requests, const Context& context);
void unpack(std::span<const PackRequest> requests, const Context& context);

}  // namespace braid::shard
