// How kernels address tensors: everything is seen as [sample, row, head, channel], and an axis that a tensor
// lacks or broadcasts has stride 0.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "base/host_device.h"
#include "braid/tensor.h"

namespace braid {

BRAID_HOST_DEVICE constexpr int size_of(DType dtype) {
  if (dtype == DType::kFloat64 || dtype == DType::kInt64) return 8;
  if (dtype == DType::kFloat32 || dtype == DType::kInt32) return 4;
  return dtype == DType::kBool || dtype == DType::kUInt8 || dtype == DType::kInt8 ? 1 : 2;
}

constexpr bool is_floating(DType dtype) { return dtype <= DType::kFloat64; }

/// One head of one row of one sample.
struct Site {
  int sample = 0;
  int row = 0;
  int head = 0;
};

struct Extent {
  int samples = 0;
  int rows = 0;
  int heads = 0;
  int channels = 0;

  [[nodiscard]] BRAID_HOST_DEVICE std::int64_t positions() const { return std::int64_t{samples} * rows; }
  [[nodiscard]] BRAID_HOST_DEVICE std::int64_t elements() const { return positions() * heads * channels; }

  /// Head 0 of position `sample * rows + row`, which the size limits keep within 32 bits.
  template <typename Int>
  [[nodiscard]] BRAID_HOST_DEVICE Site site_at(Int position) const {
    return {static_cast<int>(position) / rows, static_cast<int>(position) % rows, 0};
  }

  /// The site with `index = position * heads + head`.
  [[nodiscard]] BRAID_HOST_DEVICE Site head_at(int index) const {
    const Site position = site_at(index / heads);
    return {position.sample, position.row, index % heads};
  }

  bool operator==(const Extent&) const = default;
};

template <typename Void>
struct BasicStrided {
  Void* data = nullptr;  ///< Null when the tensor is absent.
  DType dtype = DType::kFloat32;
  std::int64_t sample_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t channel_stride = 0;

  [[nodiscard]] BRAID_HOST_DEVICE bool present() const { return data != nullptr; }

  [[nodiscard]] BRAID_HOST_DEVICE BasicStrided<const void> as_input() const {
    return {data, dtype, sample_stride, row_stride, head_stride, channel_stride};
  }

  /// The view that starts at `channel`.
  [[nodiscard]] BRAID_HOST_DEVICE BasicStrided from_channel(int channel) const {
    BasicStrided rest = *this;
    if (present()) rest.data = at<std::byte>({}) + channel * channel_stride * size_of(dtype);
    return rest;
  }

  /// The view that starts at `site`.
  [[nodiscard]] BRAID_HOST_DEVICE BasicStrided from_site(Site site) const {
    BasicStrided rest = *this;
    if (present()) rest.data = at<std::byte>({}) + offset_of(site) * size_of(dtype);
    return rest;
  }

  [[nodiscard]] BRAID_HOST_DEVICE BasicStrided from_row(int row) const { return from_site({.row = row}); }

  /// The site's first channel. `Element` must match `dtype`.
  template <typename Element>
  [[nodiscard]] BRAID_HOST_DEVICE auto* at(Site site) const {
    using Pointee = std::conditional_t<std::is_const_v<Void>, const Element, Element>;
    return static_cast<Pointee*>(data) + offset_of(site);
  }

  [[nodiscard]] BRAID_HOST_DEVICE std::int64_t offset_of(Site site) const {
    return site.sample * sample_stride + site.row * row_stride + site.head * head_stride;
  }
};

using Input = BasicStrided<const void>;
using Output = BasicStrided<void>;

/// `view` is [B,S,H,D].
inline Extent extent_of(const TensorView& view) {
  const auto size = [&](int axis) { return static_cast<int>(view.shape[axis]); };
  return {size(0), size(1), size(2), size(3)};
}

/// The stride of an axis of length 1 is arbitrary in a view, and 0 here.
template <typename Void>
std::int64_t stride_of(const BasicView<Void>& view, int axis) {
  return view.shape[axis] == 1 ? 0 : view.strides[axis];
}

/// `view` is [B,S,H,D].
template <typename Void>
BasicStrided<Void> strided(const BasicView<Void>& view) {
  return {view.data, view.dtype, stride_of(view, 0), stride_of(view, 1), stride_of(view, 2), view.strides[3]};
}

/// `view` is [B,H,S], and the result has one channel.
template <typename Void>
BasicStrided<Void> strided_lse(const BasicView<Void>& view) {
  return {view.data, view.dtype, stride_of(view, 0), stride_of(view, 2), stride_of(view, 1), 1};
}

/// `view` is [B,H,Sq,Sk], and the result has a channel for each key.
template <typename Void>
BasicStrided<Void> strided_mask(const BasicView<Void>& view) {
  return {view.data,          view.dtype,         stride_of(view, 0),
          stride_of(view, 2), stride_of(view, 1), stride_of(view, 3)};
}

/// Whether every head starts on a multiple of `bytes` and has contiguous channels.
template <typename Void>
bool is_aligned(const BasicStrided<Void>& tensor, int bytes) {
  const std::int64_t strides = tensor.sample_stride | tensor.row_stride | tensor.head_stride;
  return tensor.channel_stride == 1 && reinterpret_cast<std::uintptr_t>(tensor.data) % bytes == 0 &&
         strides * size_of(tensor.dtype) % bytes == 0;
}

}  // namespace braid
