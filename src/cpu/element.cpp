#include "cpu/element.h"

#include "common/entry.h"

#include <bit>
#include <cmath>

namespace braid::cpu {
namespace {

constexpr std::uint32_t kFloatInfinity = 0x7F800000;
constexpr std::uint32_t kHalfInfinity = 0x7C00;
constexpr std::uint32_t kHalfNan = 0x7E00;
constexpr int kHalfShift = 13;  ///< The mantissa bits that fp16 lacks.
constexpr std::uint32_t kHalfRebias = (127 - 15) << 23;

std::uint32_t bits_of(float value) { return std::bit_cast<std::uint32_t>(value); }
float from_bits(std::uint32_t bits) { return std::bit_cast<float>(bits); }

/// Drops the low `count` bits, rounding to nearest and ties to even.
std::uint32_t round_off(std::uint32_t bits, int count) {
  return (bits + (1U << (count - 1)) - 1 + ((bits >> count) & 1)) >> count;
}

/// The loop for unit strides is separate so that it is vectorised.
template <typename From, typename To, typename Convert>
void convert_row(const From* from, std::int64_t from_stride, To* to, std::int64_t to_stride, int count,
                 Convert convert) {
  if (from_stride == 1 && to_stride == 1) {
    for (int index = 0; index < count; ++index) to[index] = convert(from[index]);
  } else {
    for (int index = 0; index < count; ++index) to[index * to_stride] = convert(from[index * from_stride]);
  }
}

}  // namespace

float widen_half(std::uint16_t bits) {
  const std::uint32_t sign = (bits & 0x8000U) << 16;
  const std::uint32_t magnitude = bits & 0x7FFFU;
  const std::uint32_t normal = (magnitude << kHalfShift) + kHalfRebias;
  const std::uint32_t special = magnitude >= kHalfInfinity ? kFloatInfinity : 0;
  const std::uint32_t subnormal = bits_of(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
  // A select by mask, because the compiler will not vectorise a branch around floating-point arithmetic.
  const std::uint32_t is_subnormal = magnitude < 0x400 ? ~0U : 0;
  return from_bits(sign | (subnormal & is_subnormal) | (normal & ~is_subnormal) | special);
}

float widen_bfloat(std::uint16_t bits) { return from_bits(std::uint32_t{bits} << 16); }

std::uint16_t round_to_half(float value) {
  const std::uint32_t sign = (bits_of(value) >> 16) & 0x8000U;
  const float magnitude = std::abs(value);
  if (std::isnan(value)) return sign | kHalfNan;
  if (magnitude >= 65520.0F) return sign | kHalfInfinity;
  // Next to 0.5, fp32 has the spacing of fp16's subnormals, so the addition does the rounding.
  if (magnitude < 0x1p-14F) return sign | (bits_of(magnitude + 0.5F) - bits_of(0.5F));
  return sign | round_off(bits_of(magnitude) - kHalfRebias, kHalfShift);
}

std::uint16_t round_to_bfloat(float value) {
  return std::isnan(value) ? 0x7FC0 : round_off(bits_of(value), 16);
}

void load_row(const Input& tensor, Site site, int channels, float* row) {
  const auto load = [&](const auto* from, auto convert) {
    convert_row(from, tensor.channel_stride, row, 1, channels, convert);
  };
  switch (tensor.dtype) {
    case DType::kFloat32:
      return load(tensor.at<float>(site), [](float value) { return value; });
    case DType::kFloat16:
      return load(tensor.at<std::uint16_t>(site), [](std::uint16_t bits) { return widen_half(bits); });
    case DType::kBFloat16:
      return load(tensor.at<std::uint16_t>(site), [](std::uint16_t bits) { return widen_bfloat(bits); });
    case DType::kFloat64:
      return load(tensor.at<double>(site), [](double value) { return static_cast<float>(value); });
    default:  // A dense mask of bools, as the bias that it amounts to.
      return load(tensor.at<BoolEntry>(site),
                  [](BoolEntry entry) { return entry.hides() ? -INFINITY : 0.0F; });
  }
}

void store_row(const Output& tensor, Site site, int channels, const float* row) {
  const auto store = [&](auto* to, auto convert) {
    convert_row(row, 1, to, tensor.channel_stride, channels, convert);
  };
  switch (tensor.dtype) {
    case DType::kFloat32:
      return store(tensor.at<float>(site), [](float value) { return value; });
    case DType::kFloat16:
      return store(tensor.at<std::uint16_t>(site), [](float value) { return round_to_half(value); });
    case DType::kBFloat16:
      return store(tensor.at<std::uint16_t>(site), [](float value) { return round_to_bfloat(value); });
    default:
      return store(tensor.at<double>(site), [](float value) { return double{value}; });
  }
}

}  // namespace braid::cpu
