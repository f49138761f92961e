// An array of any length, as a kernel argument.
#pragma once

#include <algorithm>
#include <span>

#include "common/host_device.h"
#include "cuda/runtime.h"

namespace braid::cuda {

/// A short table lies in the argument itself, which must be __grid_constant__. A longer one is uploaded.
template <typename Entry, int kShort = 4>
class Table {
 public:
  Table() = default;

  Table(std::span<const Entry> entries, Queue& queue) : size_(static_cast<int>(entries.size())) {
    if (size_ > kShort) {
      uploaded_ = static_cast<const Entry*>(queue.upload(entries.data(), entries.size_bytes()));
    } else {
      std::ranges::copy(entries, entries_);
    }
  }

  [[nodiscard]] BRAID_HOST_DEVICE int size() const { return size_; }
  [[nodiscard]] BRAID_HOST_DEVICE bool is_uploaded() const { return uploaded_ != nullptr; }
  [[nodiscard]] BRAID_HOST_DEVICE const Entry* data() const { return is_uploaded() ? uploaded_ : entries_; }
  BRAID_HOST_DEVICE const Entry& operator[](int index) const { return data()[index]; }

 private:
  Entry entries_[kShort]{};
  const Entry* uploaded_ = nullptr;
  int size_ = 0;
};

}  // namespace braid::cuda
