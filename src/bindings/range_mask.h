// RangeMasks in Python, which keeps only their tables.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <tuple>

#include "braid/range_mask.h"

namespace braid {

using PyTable = std::tuple<std::uintptr_t, std::size_t>;

RangeMask to_range_mask(const PyTable& table);
void bind_range_mask(nanobind::module_& module);

}  // namespace braid
