// A thread's working memory.
#pragma once

#include <algorithm>
#include <memory>

#include "base/host_device.h"
#include "cpu/element.h"
#include "cpu/panel.h"

namespace braid::cpu {

inline constexpr int kLineFloats = kLineBytes / sizeof(float);

/// Floats on whole cache lines. They are uninitialised, so that the thread that uses them touches them first.
class Buffer {
 public:
  explicit Buffer(int count) : lines_(std::make_unique_for_overwrite<Line[]>(ceil_div(count, kLineFloats))) {}

  float* data() { return reinterpret_cast<float*>(lines_.get()); }

 private:
  struct alignas(kLineBytes) Line {
    float floats[kLineFloats];
  };
  std::unique_ptr<Line[]> lines_;
};

/// Rows that lie an odd number of cache lines apart, so that a column spreads over all of a cache's sets.
class RowBuffer {
 public:
  RowBuffer(int rows, int channels)
      : channels_(channels),
        pitch_((ceil_div(channels, kLineFloats) | 1) * kLineFloats),
        buffer_(rows * pitch_) {}

  float* operator[](int row) { return buffer_.data() + row * pitch_; }

  Rows channels(int begin, int end) { return {buffer_.data() + begin, pitch_, end - begin}; }
  Rows all() { return channels(0, channels_); }
  void clear(int row) { std::fill_n((*this)[row], channels_, 0.0F); }

 private:
  int channels_;
  int pitch_;
  Buffer buffer_;
};

}  // namespace braid::cpu
