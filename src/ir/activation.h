// The activation functions and their derivatives, for the CPU and the GPU.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/strided.h"
#include "braid/problem.h"

namespace braid {

/// out = f(source) * factors[0] * factors[1], where f is the function or its derivative. With a gradient as
/// one factor, this is the backward pass too.
struct Activate {
  enum class Form : std::uint8_t { kValue, kDerivative };

  Extent extent{};
  Activation function = Activation::kGelu;
  Form form = Form::kValue;
  Input source{};
  Input factors[2]{};  ///< Either may be absent.
  Output out{};
};

namespace activation {

BRAID_HOST_DEVICE float sigmoid(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1, 1 + __expf(-x));
#else
  return 1 / (1 + std::exp(-x));
#endif
}

/// x * Phi(x), for the normal distribution Phi.
struct Gelu {
  static constexpr float kRootHalf = 0.70710678F;
  static constexpr float kPeakDensity = 0.39894228F;  ///< 1 / sqrt(2 pi)

  BRAID_HOST_DEVICE static float phi(float x) { return 0.5F + 0.5F * erff(x * kRootHalf); }
  BRAID_HOST_DEVICE static float value(float x) { return x * phi(x); }
  BRAID_HOST_DEVICE static float derivative(float x) {
    return phi(x) + x * kPeakDensity * expf(-0.5F * x * x);
  }
};

/// x * (1 + tanh(u)) / 2 = x * sigmoid(2 u), where u = sqrt(2 / pi) * (x + 0.044715 x^3).
struct GeluTanh {
  static constexpr float kLinear = 1.59576912F;
  static constexpr float kCubic = kLinear * 0.044715F;

  BRAID_HOST_DEVICE static float phi(float x) { return sigmoid(x * (kLinear + kCubic * x * x)); }
  BRAID_HOST_DEVICE static float value(float x) { return x * phi(x); }
  BRAID_HOST_DEVICE static float derivative(float x) {
    const float share = phi(x);
    return share + share * (1 - share) * x * (kLinear + 3 * kCubic * x * x);
  }
};

struct Silu {
  BRAID_HOST_DEVICE static float value(float x) { return x * sigmoid(x); }
  BRAID_HOST_DEVICE static float derivative(float x) {
    const float share = sigmoid(x);
    return share + share * (1 - share) * x;
  }
};

}  // namespace activation

/// Calls `visit` with the job's f, so that a loop over channels holds no branch.
template <typename Visit>
BRAID_HOST_DEVICE void visit_function(const Activate& job, Visit visit) {
  const auto visit_form = [&]<typename Function>(Function) {
    if (job.form == Activate::Form::kValue) return visit([](float x) { return Function::value(x); });
    return visit([](float x) { return Function::derivative(x); });
  };
  if (job.function == Activation::kGelu) return visit_form(activation::Gelu{});
  if (job.function == Activation::kGeluTanh) return visit_form(activation::GeluTanh{});
  return visit_form(activation::Silu{});
}

}  // namespace braid
