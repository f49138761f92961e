// The shapes of the mma.sync backward kernel.
#pragma once

namespace braid::sm80::backward {

struct Shape {
  int channels;
  int step_queries;

  /// Whether a head may be wider. Each of several launches then sums the scores over all its slices, and
  /// makes one slice of the gradients. Only this kind holds the scores and the weights' gradients at once,
  /// which a softcap needs.
  bool slices = false;
};

inline constexpr Shape kHalfShapes[] = {{64, 64}, {96, 64}, {128, 64}, {128, 32, true}};
inline constexpr Shape kFloatShapes[] = {{64, 32, true}};

template <typename ElementType, Shape kShape>
struct Config {
  using Element = ElementType;
  static constexpr int kChannels = kShape.channels;
  static constexpr int kStepQueries = kShape.step_queries;
  static constexpr bool kSlices = kShape.slices;
};

}  // namespace braid::sm80::backward
