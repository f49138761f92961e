// What the key loader tells the consumer warps about a step.
#pragma once

#include <cstdint>

namespace braid::sm90::forward {

struct StepFlags {
  enum Flag : std::uint8_t {
    kEndsShiftGroup = 1,  ///< The next step has a different Q.
    kEndsTile = 2,        ///< The next step also has a different O.
    kMasked = 4,          ///< Some scores are hidden, as the step's mask says.
    kDense = 8,           ///< The dense mask applies.
    kChanged = 16,        ///< The scores need a softcap, or must be scaled before the softmax.
    kKeyBiases = 32,      ///< The scores must be scaled, and get the biases that came with the keys.
    kAltered = kMasked | kDense | kChanged | kKeyBiases,
  };

  static constexpr int kMaskShift = 8;

  std::uint32_t bits;

  [[nodiscard]] __device__ bool has(Flag flag) const { return (bits & flag) != 0; }

  /// The index of the step's mask in shared memory.
  [[nodiscard]] __device__ std::uint32_t mask() const { return bits >> kMaskShift; }
};

/// Accompanies each stage of K. The consumer warps know nothing else of the step iterator.
struct alignas(16) StepInfo {
  StepFlags flags;
  int first_key;  ///< This and `keys` locate the step in the dense mask.
  int keys;
};

}  // namespace braid::sm90::forward
