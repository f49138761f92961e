// Element types, and warp-level votes and reductions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <limits>
#include <type_traits>

#include "base/strided.h"

namespace braid::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }

/// Marks a value as warp-uniform, which lets the compiler use uniform registers and branches.
template <typename Int>
__device__ __forceinline__ Int uniform(Int value) {
  return __shfl_sync(kAllLanes, value, 0);
}

__device__ __forceinline__ int warp_index() { return uniform(static_cast<int>(threadIdx.x / kWarpSize)); }

__device__ __forceinline__ bool any_lane(bool condition) {
  return __any_sync(kAllLanes, condition ? 1 : 0) != 0;
}

/// An all-reduce over each aligned group of kLanes lanes.
template <int kLanes>
__device__ __forceinline__ float lane_sum(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

template <int kLanes>
__device__ __forceinline__ float lane_max(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

/// Rounds two floats into one register of 16-bit elements.
template <typename Element>
__device__ __forceinline__ std::uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<Element, __half>) {
    const __half2_raw pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const std::uint32_t&>(pair);
  } else {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const std::uint32_t&>(pair);
  }
}

/// Two adjacent channels. 16-bit ones stay packed in one register, as unpacking would stall on their load.
template <typename Element>
struct ElementPair {
  std::uint32_t bits;

  __device__ static ElementPair rounded(float2 pair) { return {pack<Element>(pair.x, pair.y)}; }

  [[nodiscard]] __device__ float2 widened() const {
    if constexpr (std::is_same_v<Element, __half>) {
      return __half22float2(
          __half2_raw{static_cast<std::uint16_t>(bits), static_cast<std::uint16_t>(bits >> 16)});
    } else {
      return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xFFFF0000)};
    }
  }
};

template <>
struct ElementPair<float> {
  float2 values;

  __device__ static ElementPair rounded(float2 pair) { return {pair}; }
  [[nodiscard]] __device__ float2 widened() const { return values; }
};

/// Adjacent elements that move in one access.
template <typename Element, int kCount>
struct alignas(kCount * sizeof(Element)) Vector {
  Element elements[kCount];
};

template <typename Element>
inline constexpr DType kDTypeOf = DType::kFloat32;
template <>
inline constexpr DType kDTypeOf<__half> = DType::kFloat16;
template <>
inline constexpr DType kDTypeOf<__nv_bfloat16> = DType::kBFloat16;

/// Calls `visit` with a value of the type of activations in `dtype`.
#pragma nv_exec_check_disable  // `visit` runs where its caller does.
template <typename Visit>
BRAID_HOST_DEVICE void visit_activation_type(DType dtype, Visit visit) {
  if (dtype == DType::kBFloat16) return visit(__nv_bfloat16{});
  if (dtype == DType::kFloat16) return visit(__half{});
  return visit(float{});
}

/// The same for weights and tables, which may have any dtype.
template <typename Visit>
__device__ __forceinline__ void visit_table_type(DType dtype, Visit visit) {
  if (dtype == DType::kFloat32) return visit(float{});
  if (dtype == DType::kBFloat16) return visit(__nv_bfloat16{});
  if (dtype == DType::kFloat16) return visit(__half{});
  return visit(double{});
}

}  // namespace braid::cuda
