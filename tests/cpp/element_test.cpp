#include "cpu/element.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <limits>

namespace braid::cpu {
namespace {

struct Format {
  float (*widen)(std::uint16_t);
  std::uint16_t (*round)(float);
  int mantissa_bits;
  int bias;

  [[nodiscard]] int infinity() const { return (2 * bias + 1) << mantissa_bits; }

  /// By the definition. For `infinity()`, this gives the value that rounding measures against.
  [[nodiscard]] double value_of(int bits) const {
    const int exponent = bits >> mantissa_bits;
    const int mantissa = bits % (1 << mantissa_bits) + (exponent > 0 ? 1 << mantissa_bits : 0);
    return std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
  }
};

class Element : public testing::TestWithParam<Format> {};

TEST_P(Element, EveryFiniteValueWidensExactlyAndRoundsBack) {
  const Format format = GetParam();
  for (int bits = 0; bits < format.infinity(); ++bits) {
    ASSERT_EQ(format.widen(bits), format.value_of(bits));
    ASSERT_EQ(format.widen(bits | 0x8000), -format.value_of(bits));
    ASSERT_EQ(format.round(format.widen(bits)), bits);
    ASSERT_EQ(format.round(-format.widen(bits)), bits | 0x8000);
  }
}

TEST_P(Element, EveryMidpointRoundsToEven) {
  const Format format = GetParam();
  for (int bits = 0; bits < format.infinity(); ++bits) {
    const auto middle = static_cast<float>((format.value_of(bits) + format.value_of(bits + 1)) / 2);
    ASSERT_EQ(format.round(middle), bits + bits % 2);
    ASSERT_EQ(format.round(std::nextafter(middle, 0.0F)), bits);
    ASSERT_EQ(format.round(std::nextafter(middle, 2 * middle)), bits + 1);
  }
}

TEST_P(Element, InfinityAndNanSurvive) {
  const Format format = GetParam();
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  EXPECT_EQ(format.widen(format.round(-kInfinity)), -kInfinity);
  EXPECT_TRUE(std::isnan(format.widen(format.round(std::nanf("")))));
}

INSTANTIATE_TEST_SUITE_P(, Element,
                         testing::Values(Format{widen_half, round_to_half, 10, 15},
                                         Format{widen_bfloat, round_to_bfloat, 7, 127}),
                         [](const auto& test) { return test.index == 0 ? "Half" : "Bfloat"; });

}  // namespace
}  // namespace braid::cpu
