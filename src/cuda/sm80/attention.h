// Attention on mma.sync and cp.async, which every GPU from sm_80 on has. It runs any problem.
#pragma once

#include <string>

#include "common/backward.h"
#include "cuda/runtime.h"

namespace braid::sm80 {

/// What a block may have on consumer cards.
inline constexpr std::size_t kMostSharedBytes = 99 * 1024;

/// Tensors whose rows are fetched together: keys and values, or queries and the gradient of their output.
struct RowPair {
  Input first{};
  Input second{};
};

namespace forward {
std::size_t carry_bytes(const Signature& signature, int rows);
std::string describe(const Signature& signature);
void run(const Forward& problem, cuda::Queue& queue);
}  // namespace forward

namespace backward {
/// Whether a head takes several launches, each of which reads all its channels and writes some.
bool takes_slices(const Signature& signature);

void run(const Backward& problem, cuda::Queue& queue);
}  // namespace backward

}  // namespace braid::sm80
