#include "cpu/element.h"

#include <bit>
#include <cmath>
#include <cstddef>

#include "base/entry.h"
#include "cpu/prefetch.h"

namespace braid::cpu {
namespace {

constexpr std::uint32_t kHalfNan = 0x7E00;

std::uint32_t bits_of(float value) { return std::bit_cast<std::uint32_t>(value); }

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

void prefetch_row(const Input& tensor, Site site, int channels) {
  if (tensor.channel_stride != 1) return;
  const int size = size_of(tensor.dtype);
  const std::byte* const row = tensor.at<std::byte>({}) + tensor.offset_of(site) * size;
  for (int byte = 0; byte < channels * size; byte += kLineBytes) prefetch(row + byte);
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
    default:  // A bool dense mask, as a bias of 0 or -inf.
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
