// Moves tensors into messages, and out of them.
#pragma once

#include "common/parcel.h"

namespace braid::cpu {

void pack(const Parcel& parcel, int threads);
void unpack(const Parcel& parcel, int threads);

}  // namespace braid::cpu
