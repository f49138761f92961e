// What Braid uses of DLPack's C exchange API. The layouts are those of its major version 1.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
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
  void* data = nullptr;
  std::int32_t device_type = 0;
  std::int32_t device_index = 0;
  std::int32_t rank = 0;
  ElementType type{};
  const std::int64_t* shape = nullptr;
  const std::int64_t* strides = nullptr;
  std::uint64_t byte_offset = 0;
};

struct ManagedTensor {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  void* manager;
  void (*release)(ManagedTensor* self);  ///< May be null.
  std::uint64_t flags;
  Tensor tensor;
};

struct Exchange {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const void* older_version;

  /// Makes a tensor with the device, type and shape of `like`, and returns 0 or calls `report`.
  int (*allocate)(Tensor* like, ManagedTensor** made, void* context,
                  void (*report)(void* context, const char* kind, const char* message));

  void (*owning_conversions[2])();

  /// May be null. It takes no ownership, and returns 0 or sets a Python error.
  int (*describe)(void* object, Tensor* tensor);
};

struct Release {
  void operator()(ManagedTensor* managed) const {
    if (managed->release != nullptr) managed->release(managed);
  }
};

using OwnedTensor = std::unique_ptr<ManagedTensor, Release>;

inline void* address_of(const Tensor& tensor) {
  return static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
}

/// On a GPU, or on the CPU for -1. Null if that fails.
inline OwnedTensor new_bytes(const Exchange& exchange, int gpu, std::int64_t count) {
  Tensor like{.device_type = gpu < 0 ? kCpu : kCuda,
              .device_index = gpu < 0 ? 0 : gpu,
              .rank = 1,
              .type = {Kind::kUInt, 8, 1},
              .shape = &count};
  ManagedTensor* made = nullptr;
  const int status = exchange.allocate(&like, &made, nullptr, [](void*, const char*, const char*) {});
  return OwnedTensor(status == 0 ? made : nullptr);
}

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
