// What Braid uses of DLPack's C exchange API. The layouts are those of its major version 1.
#pragma once

#include <cstdint>
#include <optional>

#include "braid/tensor.h"

namespace braid::dlpack {

inline constexpr const char* kCapsuleName = "dlpack_exchange_api";
inline constexpr std::uint32_t kMajorVersion = 1;
inline constexpr std::int32_t kCpu = 1;
inline constexpr std::int32_t kCuda = 2;

enum class Kind : std::uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kBool = 6 };

struct ElementType {
  Kind kind;
  std::uint8_t bits;
  std::uint16_t lanes;

  bool operator==(const ElementType&) const = default;
};

struct Tensor {
  void* data;
  std::int32_t device_type;
  std::int32_t device_index;
  std::int32_t rank;
  ElementType type;
  const std::int64_t* shape;
  const std::int64_t* strides;
  std::uint64_t byte_offset;
};

struct Exchange {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const void* older_version;
  void (*owning_conversions[3])();

  /// May be null. It takes no ownership, and returns 0 or sets a Python error.
  int (*describe)(void* object, Tensor* tensor);
};

inline std::optional<DType> to_dtype(ElementType type) {
  static constexpr struct {
    ElementType type;
    DType dtype;
  } kKnown[] = {
      {{Kind::kBFloat, 16, 1}, DType::kBFloat16}, {{Kind::kFloat, 32, 1}, DType::kFloat32},
      {{Kind::kFloat, 16, 1}, DType::kFloat16},   {{Kind::kFloat, 64, 1}, DType::kFloat64},
      {{Kind::kBool, 8, 1}, DType::kBool},        {{Kind::kUInt, 8, 1}, DType::kUInt8},
      {{Kind::kInt, 8, 1}, DType::kInt8},         {{Kind::kInt, 16, 1}, DType::kInt16},
      {{Kind::kInt, 32, 1}, DType::kInt32},       {{Kind::kInt, 64, 1}, DType::kInt64},
  };
  for (const auto& known : kKnown) {
    if (known.type == type) return known.dtype;
  }
  return std::nullopt;
}

}  // namespace braid::dlpack
