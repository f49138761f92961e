#include "base/message.h"

#include <array>
#include <charconv>

namespace braid {

std::string to_text(float value) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr};
}

std::string to_text(DType dtype) {
  constexpr std::array kNames{"float32", "float16", "bfloat16", "float64", "bool",
                              "uint8",   "int8",    "int16",    "int32",   "int64"};
  static_assert(kNames.size() == static_cast<std::size_t>(DType::kInt64) + 1);
  return dtype <= DType::kInt64 ? kNames[static_cast<int>(dtype)] : "an unknown dtype";
}

std::string shape_text(const TensorView& view) {
  std::string text = "[";
  for (int axis = 0; axis < view.rank; ++axis) text += message(axis > 0 ? ", " : "", view.shape[axis]);
  return text + "]";
}

}  // namespace braid
