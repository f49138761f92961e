// The one description that every kind of attention lowers to: query pieces attend to key/value pieces where
// they lie, with norm and RoPE applied on the way in.
//
// Axes are named B (samples), S (rows), H (heads), D (channels) and P (rotated pairs of channels).
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "braid/tensor.h"

namespace braid {

enum class NormKind : std::uint8_t { kRms, kLayer };

/// A weight or bias of shape [H*D] normalises across all heads of a row. With [D], or with neither, each
/// head is normalised alone.
struct Norm {
  NormKind kind = NormKind::kRms;
  std::optional<TensorView> weight{};
  std::optional<TensorView> bias{};
  float eps = 1e-6F;
};

enum class RopeLayout : std::uint8_t {
  kInterleaved,  ///< Pair p is channels 2p and 2p + 1.
  kHalf,         ///< Pair p is channels p and p + P.
};

/// Tables are [S,P], [B,S,P] or [B,S,H,P], where B and H may be 1. The two share their shape, dtype and
/// strides. Channels from 2P on pass through.
struct Rope {
  TensorView cos{};
  TensorView sin{};
  RopeLayout layout = RopeLayout::kInterleaved;
};

/// The norm, then the rotation, both in fp32.
struct Transform {
  std::optional<Norm> norm{};
  std::optional<Rope> rope{};
};

struct QueryPiece {
  TensorView q{};  ///< [B,S,H,D]
  Transform transform{};
  MutableView out{};                 ///< [B,S,H,D] in the dtype of q.
  std::optional<MutableView> lse{};  ///< [B,H,S] in fp32: the natural log of each softmax denominator.
};

struct KeyPiece {
  TensorView k{};         ///< [B,S,Hkv,D], where Hkv divides H.
  TensorView v{};         ///< [B,S,Hkv,D]
  Transform transform{};  ///< Applies to k.
};

/// Every query sees every key. Rows are numbered through the pieces, in order.
struct Problem {
  std::vector<QueryPiece> queries{};
  std::vector<KeyPiece> keys{};
  std::optional<float> scale{};  ///< Multiplies the logits; 1 / sqrt(D) by default.
};

/// Attention over some of the keys, as `merge` takes it.
struct Partial {
  TensorView out{};  ///< [B,S,H,D]
  TensorView lse{};  ///< [B,H,S] in fp32.
};

}  // namespace braid
