// A warp's 16 rows of a matrix, in the register layouts of the tensor cores.
#pragma once

#include <cfloat>

#include "cuda/ptx/warp.cuh"
#include "cuda/tile/element.cuh"

namespace braid::cuda {

/// The four lanes of a quad share two rows: lane / 4, and 8 more.
inline constexpr int kQuadLanes = 4;
inline constexpr int kLaneRows = 2;

/// Maps this lane's `row` (0 or 1) to a row of the warp's 16.
__device__ __forceinline__ int warp_row(int row) { return ptx::fresh_lane_index() / kQuadLanes + 8 * row; }

/// A fragment's K extent. In fp32 a lane holds two adjacent columns of the 8, not the two that the MMA layout
/// assigns it. That only permutes the sum, provided that the other operand does the same.
template <typename Element>
inline constexpr int kFragmentDepth = 32 / sizeof(Element);

enum class Rounding : std::uint8_t {
  kNearest,
  kClamped,  ///< What would round to infinity becomes the largest finite value.
};

/// The A operand of an MMA, in registers.
template <typename Element, int kColumns>
struct Operand {
  ptx::Fragment fragments[kColumns / kFragmentDepth<Element>];

  /// Sets an accumulator's `at(row, index)` and `at(row, index + 1)`. The layouts match, so no shuffle runs.
  __device__ void set_pair(int row, int index, float low, float high) {
    if constexpr (std::is_same_v<Element, float>) {
      fragments[index / 2].registers[row] = __float_as_uint(low);
      fragments[index / 2].registers[2 + row] = __float_as_uint(high);
    } else {
      fragments[index / 4].registers[index % 4 + row] = pack<Element>(low, high);
    }
  }

  /// For 8-bit types: sets four of a lane's elements from `index` on, which the MMA treats as adjacent in K.
  __device__ void set_four(int row, int index, std::uint32_t bytes) {
    fragments[index / 8].registers[index / 4 % 2 * 2 + row] = bytes;
  }

  /// The rounded value of an accumulator's `at(row, index)`.
  [[nodiscard]] __device__ float at(int row, int index) const {
    if constexpr (std::is_same_v<Element, float>) {
      return __uint_as_float(fragments[index / 2].registers[index % 2 * 2 + row]);
    } else {
      const float2 pair =
          ElementPair<Element>{fragments[index / 4].registers[index % 4 / 2 * 2 + row]}.widened();
      return index % 2 == 0 ? pair.x : pair.y;
    }
  }
};

/// The accumulator of an MMA. Of every 8 columns, a lane holds two adjacent ones.
template <int kColumns>
struct Accumulator {
  static constexpr int kPerRow = kColumns / kQuadLanes;

  float values[kLaneRows * kPerRow];

  __device__ float& at(int row, int index) { return values[position(row, index)]; }
  [[nodiscard]] __device__ float at(int row, int index) const { return values[position(row, index)]; }

  /// The column of `at(row, index)`, counted from the lane's first.
  __device__ static constexpr int column_offset(int index) { return index / 2 * 8 + index % 2; }
  __device__ static int first_column() { return ptx::fresh_lane_index() % kQuadLanes * 2; }

  /// Calls `visit(value, row, index)` for each.
  template <typename Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int index = 0; index < kPerRow; ++index) {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) visit(at(row, index), row, index);
    }
  }

  /// Lets `visit` change four neighbouring registers. The first two are of the lane's upper row.
  template <typename Visit>
  __device__ __forceinline__ void with_four(int index, Visit visit) {
    float* const first = values + index * 4;
    float4 four{first[0], first[1], first[2], first[3]};
    visit(four);
    first[0] = four.x;
    first[1] = four.y;
    first[2] = four.z;
    first[3] = four.w;
  }

  __device__ void scale_rows(const float (&factors)[kLaneRows]) {
#pragma unroll
    for (int index = 0; index < kPerRow; ++index) {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) at(row, index) *= factors[row];
    }
  }

  __device__ void subtract_from_rows(const float (&amounts)[kLaneRows]) {
#pragma unroll
    for (int index = 0; index < kPerRow; ++index) {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) at(row, index) -= amounts[row];
    }
  }

  /// The maximum over this lane's columns only. Two dependency chains halve the latency.
  [[nodiscard]] __device__ float row_max(int row) const {
    float highest[2] = {at(row, 0), at(row, 1)};
#pragma unroll
    for (int index = 2; index < kPerRow; ++index)
      highest[index % 2] = fmaxf(highest[index % 2], at(row, index));
    return fmaxf(highest[0], highest[1]);
  }

  /// Converts the columns from `column` on into one A fragment.
  template <typename Element, Rounding kRounding = Rounding::kNearest>
  [[nodiscard]] __device__ ptx::Fragment fragment(int column) const {
    constexpr bool kClamps = kRounding == Rounding::kClamped;
    const int first = column / kQuadLanes;
    ptx::Fragment result;
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      if constexpr (std::is_same_v<Element, float>) {
        const float value = at(part % 2, first + part / 2);
        result.registers[part] = __float_as_uint(kClamps && isinf(value) ? copysignf(FLT_MAX, value) : value);
      } else {
        // x + 0 * x turns a true infinity into NaN, which survives the clamp.
        const float low = at(part % 2, first + part / 2 * 2);
        const float high = at(part % 2, first + part / 2 * 2 + 1);
        result.registers[part] = kClamps ? ptx::pack_finite<Element>(fmaf(low, 0, low), fmaf(high, 0, high))
                                         : pack<Element>(low, high);
      }
    }
    return result;
  }

  __device__ static constexpr int position(int row, int index) { return index / 2 * 4 + row * 2 + index % 2; }
};

/// Converts an accumulator into the A operand of the next GEMM.
template <typename Element, int kColumns>
__device__ __forceinline__ Operand<Element, kColumns> rounded(const Accumulator<kColumns>& product) {
  Operand<Element, kColumns> operand;
#pragma unroll
  for (int column = 0; column < kColumns; column += kFragmentDepth<Element>)
    operand.fragments[column / kFragmentDepth<Element>] = product.template fragment<Element>(column);
  return operand;
}

}  // namespace braid::cuda
