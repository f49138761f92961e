// A warp's 16 rows of a matrix, in the register layouts of the tensor cores.
#pragma once

#include "cuda/element.cuh"
#include "cuda/ptx/warp.cuh"

namespace braid::cuda {

/// The four lanes of a quad share two rows: lane / 4, and 8 more.
inline constexpr int kQuadLanes = 4;
inline constexpr int kLaneRows = 2;

/// Which of the warp's rows is this lane's `row`.
__device__ __forceinline__ int warp_row(int row) { return ptx::fresh_lane_index() / kQuadLanes + 8 * row; }

/// The left operand of a product.
template <int kColumns>
struct Operand {
  ptx::Fragment fragments[kColumns / 16];

  /// Where an accumulator's `at(row, index)` and its neighbour go. The layouts agree, so no lane is crossed.
  __device__ std::uint32_t& pair_at(int row, int index) {
    return fragments[index / 4].registers[index % 4 + row];
  }

  /// What became of an accumulator's `at(row, index)`.
  template <typename Element>
  [[nodiscard]] __device__ float widened(int row, int index) const {
    const float2 pair =
        ElementPair<Element>{fragments[index / 4].registers[index % 4 / 2 * 2 + row]}.widened();
    return index % 2 == 0 ? pair.x : pair.y;
  }
};

/// The result of a product. Of every 8 columns, a lane holds two neighbours.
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

  /// Of this lane's share of the row. Two chains, to halve the latency.
  [[nodiscard]] __device__ float row_max(int row) const {
    float highest[2] = {at(row, 0), at(row, 1)};
#pragma unroll
    for (int index = 2; index < kPerRow; ++index)
      highest[index % 2] = fmaxf(highest[index % 2], at(row, index));
    return fmaxf(highest[0], highest[1]);
  }

  /// Sixteen columns, each two rounded by `pack`.
  template <typename Pack>
  [[nodiscard]] __device__ ptx::Fragment fragment(int index, Pack pack) const {
    ptx::Fragment result;
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      result.registers[part] = pack(values[index * 8 + part * 2], values[index * 8 + part * 2 + 1]);
    }
    return result;
  }

  __device__ static constexpr int position(int row, int index) { return index / 2 * 4 + row * 2 + index % 2; }
};

/// One product, as the left operand of the next.
template <typename Element, int kColumns>
__device__ __forceinline__ Operand<kColumns> rounded(const Accumulator<kColumns>& product) {
  Operand<kColumns> operand;
#pragma unroll
  for (int index = 0; index < kColumns / 16; ++index)
    operand.fragments[index] =
        product.fragment(index, [](float low, float high) { return pack<Element>(low, high); });
  return operand;
}

}  // namespace braid::cuda
