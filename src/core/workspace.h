// Scratch tensors in a layout that an attention kernel can address.
#pragma once

#include <array>
#include <cstddef>

#include "ir/backend.h"

namespace braid {

/// Whether an attention kernel can read or write `tensor` in place.
inline bool is_usable(const Backend& backend, const Input& tensor, const Extent& extent) {
  return extent.channels % backend.channel_multiple() == 0 && backend.addresses_directly(tensor);
}

/// How many channels an attention kernel may read or write in a row of `channels`.
inline int padded_channels(const Backend& backend, int channels) {
  return round_up(channels, backend.channel_multiple());
}

/// Several tensors in one allocation: `reserve` each, `allocate`, and then `take` each.
class Workspace {
 public:
  explicit Workspace(Backend& backend) : backend_(backend) {}

  void reserve(DType dtype, const Extent& extent);
  void allocate();

  /// Needed only for tensors that a kernel will read.
  void clear_padding();

  [[nodiscard]] Output take(DType dtype, const Extent& extent);

 private:
  [[nodiscard]] std::size_t bytes_of(DType dtype, const Extent& extent) const;

  Backend& backend_;
  std::byte* memory_ = nullptr;
  std::size_t reserved_ = 0;
  std::size_t taken_ = 0;
  bool is_padded_ = false;
};

/// A tensor of each extent, with zeros in its padding.
template <typename... Extents>
std::array<Output, sizeof...(Extents)> allocate_tensors(Backend& backend, DType dtype,
                                                        const Extents&... extents) {
  Workspace workspace(backend);
  (workspace.reserve(dtype, extents), ...);
  workspace.allocate();
  workspace.clear_padding();
  return {workspace.take(dtype, extents)...};
}

/// A contiguous [B,H,S] LSE for these queries.
inline Output allocate_lse(Memory& memory, const Extent& extent) {
  return strided_lse(MutableView::contiguous(memory.allocate_array<float>(extent.positions() * extent.heads),
                                             DType::kFloat32, {extent.samples, extent.heads, extent.rows}));
}

}  // namespace braid
