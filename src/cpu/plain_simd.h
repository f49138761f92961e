// The few operations of Highway that panel.cpp uses, under the same names, for a build without it. They are
// loops over four lanes, which the compiler vectorises.
#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>

#define HWY_NAMESPACE plain
#define HWY_BEFORE_NAMESPACE() static_assert(true)
#define HWY_AFTER_NAMESPACE() static_assert(true)
#define HWY_ONCE 1
#define HWY_ATTR
#define HWY_FLATTEN
#define HWY_NOINLINE
#define HWY_UNROLL(count)

// NOLINTBEGIN(readability-identifier-naming)
namespace braid::cpu::plain::hn {

inline constexpr int kCount = 4;

template <typename Lane>
struct ScalableTag {};

template <typename Lane>
struct Lanes {
  Lane lane[kCount];
};

using Floats = Lanes<float>;
using Words = Lanes<std::uint32_t>;

/// Calls `function` on each lane of the operands.
template <typename Function, typename... Operands>
inline auto map(Function function, Operands... operands) {
  Lanes<decltype(function(operands.lane[0]...))> result;
#pragma omp simd
  for (int index = 0; index < kCount; ++index) result.lane[index] = function(operands.lane[index]...);
  return result;
}

template <typename Lane>
constexpr std::size_t MaxLanes(ScalableTag<Lane> /*tag*/) {
  return kCount;
}

template <typename Lane>
inline Lanes<Lane> Set(ScalableTag<Lane> /*tag*/, Lane value) {
  return {{value, value, value, value}};
}

template <typename Lane>
inline Lanes<Lane> Load(ScalableTag<Lane> /*tag*/, const Lane* from) {
  return {{from[0], from[1], from[2], from[3]}};
}

inline void Store(Floats x, ScalableTag<float> /*tag*/, float* to) {
  for (int index = 0; index < kCount; ++index) to[index] = x.lane[index];
}

template <typename To, typename From>
inline Lanes<To> BitCast(ScalableTag<To> /*tag*/, Lanes<From> x) {
  return map([](From a) { return std::bit_cast<To>(a); }, x);
}

inline float GetLane(Floats x) { return x.lane[0]; }
inline Floats operator+(Floats x, Floats y) { return map(std::plus(), x, y); }
inline Floats operator-(Floats x, Floats y) { return map(std::minus(), x, y); }
inline Floats operator*(Floats x, Floats y) { return map(std::multiplies(), x, y); }
inline Floats operator/(Floats x, Floats y) { return map(std::divides(), x, y); }
inline Floats Abs(Floats x) {
  return map([](float a) { return std::abs(a); }, x);
}
inline Floats CopySign(Floats x, Floats y) {
  return map([](float a, float b) { return std::copysign(a, b); }, x, y);
}

inline Floats MulAdd(Floats x, Floats y, Floats z) {
#ifdef FP_FAST_FMAF  // Left to itself, the compiler might fuse some of these and not others.
  return map([](float a, float b, float c) { return std::fma(a, b, c); }, x, y, z);
#else
  return x * y + z;
#endif
}

template <int kBits>
inline Words ShiftLeft(Words x) {
  return map([](std::uint32_t a) { return a << kBits; }, x);
}

// A mask's lane has all bits set or none.
inline Words operator<(Floats x, Floats y) {
  return map([](float a, float b) { return a < b ? ~0U : 0U; }, x, y);
}
inline Words TestBit(Words x, Words bit) {
  return map([](auto a, auto b) { return (a & b) != 0 ? ~0U : 0U; }, x, bit);
}
inline Words Or(Words x, Words y) { return map(std::bit_or(), x, y); }
inline Words RebindMask(ScalableTag<float> /*tag*/, Words mask) { return mask; }

inline Floats IfThenElse(Words mask, Floats yes, Floats no) {
  return map([](std::uint32_t bits, float a, float b) { return bits != 0 ? a : b; }, mask, yes, no);
}

}  // namespace braid::cpu::plain::hn
// NOLINTEND(readability-identifier-naming)
