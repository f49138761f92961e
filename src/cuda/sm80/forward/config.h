// The shapes of the mma.sync forward kernel.
#pragma once

#include "cuda/tiling.h"

namespace braid::sm80::forward {

/// Where two blocks fit on an SM, one exponentiates while the other multiplies.
inline constexpr int kBlocksPerSm = 2;
inline constexpr int kWarps = 4;

struct Shape {
  int channels;

  /// Of 16 rows, in a warp. Two halve the reads of keys and values from shared memory.
  int row_blocks;
  int step_keys;

  /// Whether a head may be wider. Each of several blocks then sums the scores over all its slices, and makes
  /// one slice of the output.
  bool slices = false;

  [[nodiscard]] constexpr int tile_rows() const { return kWarps * row_blocks * cuda::kWarpRows; }
};

inline constexpr Shape kHalfShapes[] = {{64, 2, 64}, {96, 2, 64}, {128, 2, 64}, {256, 1, 32, true}};
inline constexpr Shape kFloatShapes[] = {{64, 1, 32}, {128, 1, 32, true}};

template <typename ElementType, Shape kShape>
struct Config {
  using Element = ElementType;
  static constexpr int kChannels = kShape.channels;
  static constexpr int kRowBlocks = kShape.row_blocks;
  static constexpr int kTileRows = kShape.tile_rows();
  static constexpr int kStepKeys = kShape.step_keys;
  static constexpr bool kSlices = kShape.slices;
};

}  // namespace braid::sm80::forward
