// The one description that every kind of attention lowers to: query pieces attend to key/value pieces in
// place, under a mask, with fused norm and RoPE.
//
// Axes are named B (samples), S (rows), H (heads), D (channels of queries and keys), Dv (channels of values
// and outputs) and P (rotated pairs of channels). D and Dv run from 1 to 512, and all pieces share them.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "braid/range_mask.h"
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

/// Rows [begin, end) of a piece, such as its text, which `sparse` leaves exact: as queries they see all keys,
/// and as keys they are seen by all queries.
struct DenseRows {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

struct QueryPiece {
  TensorView q{};  ///< [B,S,H,D]
  Transform transform{};
  MutableView out{};                 ///< [B,S,H,Dv] in the dtype of q.
  std::optional<MutableView> lse{};  ///< [B,H,S] in fp32: the natural log of each softmax denominator.
  std::optional<TensorView> mask{};  ///< [B,S] or [1,S], bool or integer. A query sees nothing where it is 0.
  DenseRows dense{};
};

/// Receives a piece's transformed keys and its values, as a KV cache for later calls.
struct KeptPiece {
  MutableView k{};
  MutableView v{};
};

struct KeyPiece {
  TensorView k{};                    ///< [B,S,Hkv,D], where Hkv divides H.
  TensorView v{};                    ///< [B,S,Hkv,Dv]
  Transform transform{};             ///< Applies to k.
  std::optional<TensorView> mask{};  ///< [B,S] or [1,S], bool or integer. A key is never seen where it is 0.

  /// An extra rotation of k, by tables of one position that apply to all rows. It costs no pass over k.
  std::optional<Rope> shift{};
  std::optional<KeptPiece> kept{};  ///< Receives k without the shift.
  DenseRows dense{};
};

/// A packed batch: queries [query_starts[i], query_starts[i + 1]) see only the keys of segment i. Both
/// tensors are integer [N + 1], on the device. They ascend, from 0 to the number of rows.
struct Segments {
  TensorView query_starts{};
  TensorView key_starts{};
};

/// For each block of queries and each head, a list of the blocks of keys that it sees. Blocks are numbered
/// through all the pieces, and the last may be ragged. Both tensors are integer, on the device.
struct BlockMask {
  TensorView
      indices{};  ///< [B,H,query blocks,K], where B and H may be 1. In any order; a repeat counts once.

  /// [B,H,query blocks]: how many entries of each list count, or else all K. The rest may hold anything.
  std::optional<TensorView> counts{};

  int query_block = 128;  ///< 64 or 128 rows.
  int key_block = 128;

  /// How many blocks of keys the lists were made for. If it is given, a call with any other number throws.
  std::optional<std::int64_t> key_blocks{};
};

/// A sliding window: how many keys a query sees on each side of its diagonal. An absent side has no limit.
struct Window {
  std::optional<std::int64_t> before{};
  std::optional<std::int64_t> after{};
};

enum class Precision : std::uint8_t {
  kExact,

  /// Q K^T and P V run in 8 bits, for an error of a few percent. It takes 16-bit tensors and head dims up
  /// to 128, no segments or softcap, and has no backward pass. Short calls and the CPU run exactly.
  kEightBit,
};

/// The kinds of attention kernel.
enum class Pass : std::uint8_t { kForward, kEightBit, kBackward };

/// A query sees the keys that all the masks allow. Rows are numbered through the pieces, in order.
struct Problem {
  std::vector<QueryPiece> queries{};
  std::vector<KeyPiece> keys{};
  std::optional<float> scale{};  ///< The softmax scale; 1 / sqrt(D) by default.

  /// Aligned bottom-right: query i sees keys j <= i + Sk - Sq, within the problem or the segment.
  bool causal = false;
  std::vector<RangeMask> ranges{};  ///< None, one for all samples, or one for each.

  /// [B,H,Sq,Sk], with 1 on any axis. Bool hides where it is false; floats are added to the logits.
  std::optional<TensorView> dense_mask{};

  /// Only with one piece of queries and one of keys, and with no ranges or dense mask.
  std::optional<Segments> segments{};

  /// Aligned bottom-right, like `causal`.
  Window window{};

  /// Above 0, each logit x becomes softcap * tanh(x / softcap), before the dense mask is added.
  float softcap = 0;

  Precision precision = Precision::kExact;

  /// With no ranges, dense mask or segments. Blocks of 64 run exactly in any precision, which is faster.
  std::optional<BlockMask> block_mask{};

  /// The share, in (0, 1], of the pairs of queries and keys that are computed exactly, apart from dense rows.
  /// Summaries stand in for the rest. Below 1 it takes head dims up to 128, no softcap and no masks but the
  /// pieces' own, and has no backward pass. A sample with under 8192 visible keys runs exactly.
  double sparse = 1;
};

/// The result of attention over a subset of the keys, as `merge` takes it.
struct Partial {
  TensorView out{};  ///< [B,S,H,Dv]
  TensorView lse{};  ///< [B,H,S] in fp32.
};

/// What a residual connection adds: norm(rows) * gate.
struct Update {
  TensorView rows{};
  std::optional<Norm> norm{};
  std::optional<TensorView> gate{};  ///< 1 if left out.
};

/// What follows a residual connection: out = norm(sum) * (1 + scale) + shift.
struct NextNorm {
  Norm norm{};
  std::optional<TensorView> shift{};
  std::optional<TensorView> scale{};
  MutableView out{};
};

enum class Activation : std::uint8_t { kGelu, kGeluTanh, kSilu };

}  // namespace braid
