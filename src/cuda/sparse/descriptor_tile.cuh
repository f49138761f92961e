// Some descriptors in a warp's registers, and the two products of the power method on them.
#pragma once

#include "cuda/ptx/bytes.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/accumulator.cuh"
#include "plan/regroup.h"

namespace braid::cuda {

/// Quad q holds descriptors q, q + 8 and so on, and each of its lanes a quarter of each. A direction is held
/// in quarters too, by every quad.
template <int kRows>
class DescriptorTile {
 public:
  using Quarter = ptx::Fragment;

  /// Loads the descriptors at `position_of(0)` to `position_of(count - 1)` of a node, and zeros after them.
  template <typename PositionOf>
  __device__ __forceinline__ DescriptorTile(const plan::Bisection& node, int count, PositionOf position_of)
      : count_(count) {
#pragma unroll
    for (int own = 0; own < kOwn; ++own)
      rows_[own] = own_index(own) < count ? node.row_at(position_of(own_index(own))) : -1;
#pragma unroll
    for (int held = 0; held < kHeld; ++held) {
      const int row =
          __shfl_sync(kAllLanes, rows_[held / kQuadLanes], quad() * kQuadLanes + held % kQuadLanes);
      quarters_[held] = row < 0 ? Quarter{} : quarter_of(node.descriptor(row));
    }
  }

  __device__ static Quarter quarter_of(const sparse::Descriptor& descriptor) {
    const auto [x, y, z, w] = reinterpret_cast<const uint4*>(&descriptor)[lane_in_quad()];
    return {{x, y, z, w}};
  }

  /// See plan::PowerMethod.
  [[nodiscard]] __device__ __forceinline__ Quarter find_direction() const {
    Quarter direction;
#pragma unroll
    for (int word = 0; word < kWords; ++word)
      direction.registers[word] = __shfl_sync(kAllLanes, quarters_[0].registers[word], lane_in_quad());
#pragma unroll 1
    for (int iteration = 0; iteration < plan::PowerMethod::kIterations; ++iteration) {
      int products[kHeld];
      multiply(direction, products);
      center(products);
      direction = add_weighted(products);
    }
    return direction;
  }

  /// The tile must hold the node's positions from `first` on.
  __device__ __forceinline__ void project(const Quarter& direction, const plan::Bisection& node,
                                          int first) const {
    int products[kHeld];
    multiply(direction, products);
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      const int* const four = products + own * kQuadLanes;
      const bool is_odd = lane_in_quad() % 2 != 0;
      const int2 two{is_odd ? four[1] : four[0], is_odd ? four[3] : four[2]};
      const int product = lane_in_quad() < 2 ? two.x : two.y;
      if (rows_[own] >= 0) node.set_projection(first + own_index(own), rows_[own], product);
    }
  }

 private:
  static constexpr int kWords = 4;
  static constexpr int kQuads = kWarpSize / kQuadLanes;
  static constexpr int kHeld = kRows / kQuads;

  /// Of a quad's descriptors, each lane looks up and stores every fourth.
  static constexpr int kOwn = kHeld / kQuadLanes;

  __device__ static int quad() { return lane_index() / kQuadLanes; }
  __device__ static int lane_in_quad() { return lane_index() % kQuadLanes; }
  __device__ static int own_index(int own) { return (own * kQuadLanes + lane_in_quad()) * kQuads + quad(); }

  /// X d, for all of a quad's descriptors in each of its lanes. The MMA takes a descriptor's even words as
  /// one row of A, and its odd words as the row 8 below. The even and odd columns of B hold those of d.
  __device__ __forceinline__ void multiply(const Quarter& direction, int (&products)[kHeld]) const {
    const auto [x, y, z, w] = direction.registers;
    const uint2 column = quad() % 2 == 0 ? uint2{x, z} : uint2{y, w};
#pragma unroll
    for (int held = 0; held < kHeld; ++held) {
      int4 sums{};
      ptx::mma_bytes(sums, quarters_[held], column);
      products[held] = sums.x + sums.w;
    }
  }

  /// Turns the products into int8 weights that add up to 0.
  __device__ __forceinline__ void center(int (&products)[kHeld]) const {
    const int total = sum_over_quads(products);
    const int shift = shift_for(products, plan::PowerMethod::kWeightBits, [&](int product, int held) {
      return held * kQuads + quad() < count_ ? count_ * product - total : 0;
    });
    for (int& product : products) product = plan::PowerMethod::shift_to_nearest(product, shift);
    const int excess = sum_over_quads(products);
    if (quad() == 0) products[0] -= excess;
  }

  /// X^T w, scaled to int8. With a weight in one byte and zeros in the others, dp4a picks out one entry.
  [[nodiscard]] __device__ __forceinline__ Quarter add_weighted(const int (&weights)[kHeld]) const {
    int sums[4 * kWords] = {};
#pragma unroll
    for (int held = 0; held < kHeld; ++held) {
#pragma unroll
      for (int entry = 0; entry < 4 * kWords; ++entry) {
        const std::uint32_t weight = (weights[held] & 0xFFU) << entry % 4 * 8;
        sums[entry] = __dp4a(static_cast<int>(quarters_[held].registers[entry / 4]), static_cast<int>(weight),
                             sums[entry]);
      }
    }
    const int shift = shift_for(sums, plan::PowerMethod::kDirectionBits, [](int sum, int /*index*/) {
#pragma unroll
      for (int distance = kQuadLanes; distance < kWarpSize; distance *= 2)
        sum += __shfl_xor_sync(kAllLanes, sum, distance);
      return sum;
    });
    const auto word = [&](int first) {
      return ptx::pack_clamped<std::int8_t>({sums[first] >> shift, sums[first + 1] >> shift,
                                             sums[first + 2] >> shift, sums[first + 3] >> shift});
    };
    return {{word(0), word(4), word(8), word(12)}};
  }

  /// All lanes of a quad must have the same numbers.
  __device__ __forceinline__ static int sum_over_quads(const int (&numbers)[kHeld]) {
    int sum = 0;
    for (const int number : numbers) sum += number;
    return __reduce_add_sync(kAllLanes, lane_in_quad() == 0 ? sum : 0);
  }

  /// Replaces each number by `map(number, index)`. Returns the shift that leaves `bits` of the warp's
  /// largest.
  template <int kCount, typename Map>
  __device__ __forceinline__ static int shift_for(int (&numbers)[kCount], int bits, Map map) {
    std::uint32_t magnitudes = 0;
#pragma unroll
    for (int index = 0; index < kCount; ++index)
      magnitudes |= abs(numbers[index] = map(numbers[index], index));
    return plan::PowerMethod::shift_for(__reduce_or_sync(kAllLanes, magnitudes), bits);
  }

  int count_;
  int rows_[kOwn];  ///< -1 beyond `count_`.
  Quarter quarters_[kHeld];
};

}  // namespace braid::cuda
