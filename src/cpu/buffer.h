// A thread's working memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "common/host_device.h"

namespace braid::cpu {

/// Floats that start on a cache line, and start as 0.
class Buffer {
 public:
  explicit Buffer(int count) : lines_(ceil_div(count, kLineFloats)) {}

  float* data() { return reinterpret_cast<float*>(lines_.data()); }
  void fill(float value) { std::fill_n(data(), lines_.size() * kLineFloats, value); }

 private:
  static constexpr int kLineFloats = 16;
  struct alignas(64) Line {
    float floats[kLineFloats];
  };
  std::vector<Line> lines_;
};

}  // namespace braid::cpu
