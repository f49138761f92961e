// Which transforms twin_transform.cuh can apply.
#pragma once

#include <cstdint>

#include "common/backend.h"

namespace braid::cuda {

/// How a transform's tables of floats lie, if twins can apply it.
enum class TwinLayout : std::uint8_t {
  kNone,
  kPacked,
  kDoubled,  ///< Every second entry counts, as in tables that have one for each channel.
  kComplex,
};

inline TwinLayout twin_layout(const RowTransform& transform) {
  const Input& cos = transform.cos;
  if (transform.scope != NormScope::kNone && (transform.kind != NormKind::kRms || transform.bias.present()))
    return TwinLayout::kNone;
  if (transform.pairs == 0) return TwinLayout::kPacked;
  if (transform.layout != RopeLayout::kInterleaved || transform.pairs % 2 != 0 ||
      cos.dtype != DType::kFloat32)
    return TwinLayout::kNone;

  const auto first = reinterpret_cast<std::uintptr_t>(cos.data);
  const auto second = reinterpret_cast<std::uintptr_t>(transform.sin.data);
  const std::uintptr_t starts =
      first | (cos.sample_stride | cos.row_stride | cos.head_stride) * sizeof(float);
  if (cos.channel_stride == 1 && (starts | second) % (2 * sizeof(float)) == 0) return TwinLayout::kPacked;
  if (cos.channel_stride != 2 || starts % (4 * sizeof(float)) != 0) return TwinLayout::kNone;
  if (second == first + sizeof(float)) return TwinLayout::kComplex;
  return second % (4 * sizeof(float)) == 0 ? TwinLayout::kDoubled : TwinLayout::kNone;
}

}  // namespace braid::cuda
