// Attention on Hopper.
#pragma once

#include <string>

#include "common/backward.h"
#include "cuda/runtime.h"

namespace braid::sm90 {

void require_support(const Signature& signature);

/// Narrower heads run in the next size up: TMA fills the spare channels with zeros.
int tile_channels(const Signature& signature);

int usable_processors(const Round& round, const cuda::Queue& queue);

namespace forward {
std::size_t carry_bytes(const Extent& queries);
std::string describe(const Signature& signature);
void run(const Forward& problem, cuda::Queue& queue);
}  // namespace forward

namespace backward {
void run(const Backward& problem, cuda::Queue& queue);
}  // namespace backward

/// Describes a tensor to TMA, in boxes of `box_rows`. A tensor with no rows is never fetched, and gets a
/// blank map.
CUtensorMap make_map(const Input& tensor, const Extent& extent, int box_rows);

}  // namespace braid::sm90
