// Argument checks for all operations. An error names the argument, what it was and what is accepted.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

#include "base/message.h"
#include "base/strided.h"
#include "braid/tensor.h"

namespace braid {

/// Kernels index B * S and B * S * H in 32 bits. Offsets are 64-bit.
inline constexpr std::int64_t kMaxRows = std::int64_t{1} << 30;
inline constexpr std::int64_t kMaxSites = (std::int64_t{1} << 31) - (1 << 20);

/// Whose argument an error is about: "stream 1", "part 0", "x". The text is only built for an error.
struct Owner {
  std::string_view noun;
  int index = -1;
};

std::string to_text(const Owner& owner);

/// "q of stream 1", or "x" when there is no owner.
struct Argument {
  std::string_view name;
  Owner owner{};
};

std::string to_text(const Argument& argument);

/// Errors that say what the argument is, and go on with the `rest`, such as "expected [B, S, C]".
template <typename... Parts>
InvalidArgument wrong_shape(const Argument& argument, const TensorView& view, const Parts&... rest) {
  return InvalidArgument(message(argument, ": has shape ", shape_text(view), "; ", rest...));
}

template <typename... Parts>
InvalidType wrong_dtype(const Argument& argument, const TensorView& view, const Parts&... rest) {
  return InvalidType(message(argument, ": is ", view.dtype, "; ", rest...));
}

bool same_shape(const TensorView& a, const TensorView& b);

/// Any rank and dtype, but no negative size or stride, and aligned data unless it is empty.
void check_view(const TensorView& view, const Argument& argument);

/// `check_view`, and a dtype that is, in this order: any float; fp32, fp16 or bf16; any integer.
void check_floating(const TensorView& view, const Argument& argument);
void check_activation_dtype(const TensorView& view, const Argument& argument);
void check_index(const TensorView& view, const Argument& argument);

void check_eps(float eps, const Argument& norm);

/// A [B,S,H,D] tensor in fp32, fp16 or bf16, within the size limits.
Extent check_activations(const TensorView& view, const Argument& argument);

/// Exactly this dtype and shape.
void check_matches(const TensorView& view, const Argument& argument, DType dtype,
                   std::initializer_list<std::int64_t> shape);
void check_matches(const TensorView& view, const Argument& argument, const TensorView& model);

/// The shape must be [B,S,H,D] of `extent`, or [B,H,S] for an LSE.
void check_like(const TensorView& view, const Argument& argument, DType dtype, const Extent& extent);
void check_lse(const TensorView& view, const Argument& argument, const Extent& extent);

}  // namespace braid
