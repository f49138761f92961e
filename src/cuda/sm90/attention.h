// Attention on Hopper.
#pragma once

#include <string>

#include "common/backward.h"
#include "cuda/runtime.h"

namespace braid::sm90 {

/// Whether it is in 16 bits and up to 128 channels, for which there is every kernel.
bool has_narrow_tiles(const Signature& signature);

namespace forward {
bool serves(const Forward& problem);
std::size_t carry_bytes(const Signature& signature, int rows);
std::string describe(const Signature& signature);
void run(const Forward& problem, cuda::Queue& queue);
}  // namespace forward

namespace eight_bit {
std::size_t carry_bytes(const Signature& signature, int rows);
void run(const Forward& problem, cuda::Queue& queue);
}  // namespace eight_bit

namespace backward {
void run(const Backward& problem, cuda::Queue& queue);
}  // namespace backward

/// Describes a tensor to TMA, in boxes of `box_rows`. A tensor with no rows is never fetched, and gets a
/// blank map.
CUtensorMap make_map(const Input& tensor, const Extent& extent, int box_rows);

}  // namespace braid::sm90
