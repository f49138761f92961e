// Rows in their new order. Half a warp holds a row, and each of its lanes one run of channels.
#pragma once

#include <bit>

#include "cuda/rowwise/run.cuh"
#include "ir/sparse.h"

namespace braid::cuda {

inline constexpr int kSparseRowLanes = sparse::kMaxChannels / kRunChannels;

/// Another lane's `own`, which has 8 bytes.
template <typename Value>
__device__ __forceinline__ Value from_lane(Value own, int lane) {
  return std::bit_cast<Value>(__shfl_sync(kAllLanes, std::bit_cast<std::uint64_t>(own), lane));
}

/// One head of a tensor, in the order of its queries or keys.
template <typename Element>
class OrderedRows {
 public:
  __device__ OrderedRows(const sparse::Pieces<const void>& pieces, const int* order, int live, int head)
      : pieces_(pieces), order_(order), live_(live), head_(head) {}

  __device__ OrderedRows(const sparse::Grouping& side, int head)
      : OrderedRows(side.rows, side.order(head), *side.live, head) {}

  [[nodiscard]] __device__ int live() const { return live_; }

  /// -1 if the position is not live.
  [[nodiscard]] __device__ int row_at(int position) const { return position < live_ ? order_[position] : -1; }

  /// Null for row -1.
  [[nodiscard]] __device__ const Element* locate(int row) const {
    return row < 0 ? nullptr : pieces_.at<Element>(row, head_);
  }

  __device__ const Element* operator[](int position) const { return locate(row_at(position)); }

 private:
  const sparse::Pieces<const void>& pieces_;
  const int* order_;
  int live_;
  int head_;
};

/// Which of its thread block's rows this thread holds a run of, and that run's first channel.
__device__ __forceinline__ int held_row() { return static_cast<int>(threadIdx.x / kSparseRowLanes); }
__device__ __forceinline__ int held_channel() {
  return static_cast<int>(threadIdx.x % kSparseRowLanes) * kRunChannels;
}

/// Zeros if `row` is null, and beyond its channels.
template <typename Element>
__device__ __forceinline__ Run<Element> load_held(const Element* row, int channels) {
  if (row == nullptr || held_channel() >= channels) return {};
  return *reinterpret_cast<const Run<Element>*>(row + held_channel());
}

template <typename Element>
__device__ __forceinline__ void store_held(Element* row, int channels, const Run<Element>& run) {
  if (held_channel() < channels) *reinterpret_cast<Run<Element>*>(row + held_channel()) = run;
}

/// A run in fp32.
struct WideRun {
  float values[kRunChannels];

  /// `value(index)` gives each.
  template <typename Value>
  __device__ __forceinline__ static WideRun generate(Value value) {
    WideRun run;
#pragma unroll
    for (int index = 0; index < kRunChannels; ++index) run.values[index] = value(index);
    return run;
  }

  template <typename Element>
  __device__ __forceinline__ static WideRun of(const Run<Element>& run) {
    return generate([&](int index) { return run.at(index); });
  }

  template <typename Element>
  [[nodiscard]] __device__ __forceinline__ Run<Element> rounded() const {
    return Run<Element>::rounded(values);
  }

  __device__ float operator[](int index) const { return values[index]; }
};

}  // namespace braid::cuda
