// Moves rows between tensors of any dtype and stride and fp32 buffers.
#pragma once

#include <cstdint>

#include "common/strided.h"

namespace braid::cpu {

float widen_half(std::uint16_t bits);
float widen_bfloat(std::uint16_t bits);

/// These round to nearest, ties to even.
std::uint16_t round_to_half(float value);
std::uint16_t round_to_bfloat(float value);

void load_row(const Input& tensor, Site site, int channels, float* row);
void store_row(const Output& tensor, Site site, int channels, const float* row);

}  // namespace braid::cpu
