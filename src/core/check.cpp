#include "core/check.h"

#include <algorithm>
#include <cmath>

#include "base/message.h"
#include "ir/operands.h"

namespace braid {

std::string to_text(const Owner& owner) {
  return owner.index < 0 ? message(owner.noun) : message(owner.noun, " ", owner.index);
}

std::string to_text(const Argument& argument) {
  return argument.owner.noun.empty() ? message(argument.name)
                                     : message(argument.name, " of ", argument.owner);
}

bool same_shape(const TensorView& a, const TensorView& b) {
  return std::equal(a.shape.begin(), a.shape.begin() + a.rank, b.shape.begin(), b.shape.begin() + b.rank);
}

void check_view(const TensorView& view, const Argument& argument) {
  if (view.rank < 0 || view.rank > kMaxRank) {
    throw InvalidArgument(
        message(argument, ": has ", view.rank, " axes; at most ", kMaxRank, " are accepted"));
  }
  bool empty = false;
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] < 0 || view.strides[axis] < 0) {
      throw InvalidArgument(message(argument, ": axis ", axis, " has size ", view.shape[axis], " and stride ",
                                    view.strides[axis], "; neither may be negative"));
    }
    empty = empty || view.shape[axis] == 0;
  }
  if (empty) return;
  if (view.data == nullptr || reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.dtype) != 0) {
    throw InvalidArgument(message(argument, ": data is null or not aligned for ", view.dtype));
  }
}

void check_floating(const TensorView& view, const Argument& argument) {
  check_view(view, argument);
  if (!is_floating(view.dtype)) throw wrong_dtype(argument, view, "expected a floating dtype");
}

void check_activation_dtype(const TensorView& view, const Argument& argument) {
  check_view(view, argument);
  if (!is_floating(view.dtype) || view.dtype == DType::kFloat64)
    throw wrong_dtype(argument, view, "expected bfloat16, float16 or float32");
}

void check_index(const TensorView& view, const Argument& argument) {
  check_view(view, argument);
  if (is_floating(view.dtype) || view.dtype == DType::kBool)
    throw wrong_dtype(argument, view, "expected an integer dtype");
}

void check_eps(float eps, const Argument& norm) {
  if (!std::isfinite(eps) || eps < 0) {
    throw InvalidArgument(message(norm, ": eps is ", eps, "; expected a finite number, 0 or more"));
  }
}

Extent check_activations(const TensorView& view, const Argument& argument) {
  check_activation_dtype(view, argument);
  if (view.rank != 4) throw wrong_shape(argument, view, "expected [B, S, H, D]");
  const auto [samples, rows, heads, channels] = view.shape;
  if (channels > kMaxHeadDim) {
    throw InvalidArgument(message(argument, ": has head dim ", channels, "; at most ", kMaxHeadDim,
                                  " is accepted (tensors are [B, S, H, D])"));
  }
  // In this order, so that no product overflows.
  if (std::max({samples, rows, heads}) > kMaxRows || samples * rows > kMaxRows ||
      samples * rows * heads > kMaxSites) {
    throw wrong_shape(argument, view, "B * S may be at most ", kMaxRows, ", and B * S * H at most ",
                      kMaxSites);
  }
  return extent_of(view);
}

void check_matches(const TensorView& view, const Argument& argument, const TensorView& model) {
  check_view(view, argument);
  if (view.dtype != model.dtype) throw wrong_dtype(argument, view, "expected ", model.dtype);
  if (!same_shape(view, model)) throw wrong_shape(argument, view, "expected ", shape_text(model));
}

void check_matches(const TensorView& view, const Argument& argument, DType dtype,
                   std::initializer_list<std::int64_t> shape) {
  check_matches(view, argument, TensorView::contiguous(nullptr, dtype, shape));
}

void check_like(const TensorView& view, const Argument& argument, DType dtype, const Extent& extent) {
  check_matches(view, argument, dtype, {extent.samples, extent.rows, extent.heads, extent.channels});
}

void check_lse(const TensorView& view, const Argument& argument, const Extent& extent) {
  check_matches(view, argument, DType::kFloat32, {extent.samples, extent.heads, extent.rows});
}

}  // namespace braid
