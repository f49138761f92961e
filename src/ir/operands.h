// What the core hands to a back end: checked operands, with every optional shape spelled out as strides.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "base/entry.h"
#include "base/strided.h"
#include "braid/problem.h"
#include "ir/ranges.h"
#include "ir/value_check.h"

namespace braid {

inline constexpr int kMaxHeadDim = 512;

inline constexpr int kMaxEightBitHeadDim = 128;

/// The rows that a block of a block mask may have.
inline constexpr int kSmallBlock = 64;
inline constexpr int kLargeBlock = 128;

/// In forward-mode differentiation, a row alternates between this many channels and their tangents.
inline constexpr int kTangentGroup = 64;

/// A modulation holds a whole row in registers for its norm.
inline constexpr int kMaxNormChannels = 16384;

enum class NormScope : std::uint8_t { kNone, kHead, kAllHeads };

struct RowTransform {
  NormScope scope = NormScope::kNone;
  NormKind kind = NormKind::kRms;
  RopeLayout layout = RopeLayout::kInterleaved;
  float eps = 0;
  int pairs = 0;  ///< 0 without RoPE.
  Input weight{};
  Input bias{};
  Input cos{};
  Input sin{};  ///< With the dtype and strides of `cos`.

  [[nodiscard]] BRAID_HOST_DEVICE bool is_identity() const { return scope == NormScope::kNone && pairs == 0; }
};

struct alignas(8) Moments {
  float mean = 0;
  float inverse_deviation = 1;

  [[nodiscard]] BRAID_HOST_DEVICE float normalize(float x) const { return (x - mean) * inverse_deviation; }
};

/// Transform `source` into `target`. With the identity, this repacks it.
struct Rewrite {
  Extent extent{};
  Input source{};
  RowTransform transform{};
  Output target{};
};

struct QueryOperand {
  Extent extent{};  ///< Of `q`.
  Input q{};
  RowTransform transform{};
  Output out{};
  Output lse{};
  Input mask{};
  Output lse_tangent{};  ///< May be present if the problem `has_tangents`.
};

/// Keys after their norm and RoPE, and their values.
struct KeyOperand {
  Extent extent{};  ///< Of `k`.
  Input k{};
  Input v{};
  Input mask{};
  RowTransform shift{};  ///< A rotation not yet applied to the keys, the same for all rows.

  /// Only for 8 bits: a norm and RoPE not yet applied, which are fused into the quantisation.
  RowTransform transform{};
};

template <typename Operand>
int total_rows(const std::vector<Operand>& pieces) {
  int rows = 0;
  for (const Operand& piece : pieces) rows += piece.extent.rows;
  return rows;
}

/// The cu_seqlens of a packed batch, with a row for each boundary.
struct Segmentation {
  Input query_starts{};
  Input key_starts{};
  int count = 0;
};

/// The lists of a block mask, as the caller gave them.
struct BlockIndices {
  /// A row is a block of queries, and a channel an entry of its list. There is one sample, or one head, if
  /// all share their lists.
  Extent extent{};
  Input indices{};
  Input counts{};  ///< May be absent.
  int query_block = 0;
  int key_block = 0;

  [[nodiscard]] bool has_small_blocks() const { return min_of(query_block, key_block) < kLargeBlock; }
};

/// What all pieces of a problem have in common.
struct Signature {
  DType dtype = DType::kFloat32;
  int samples = 1;
  int heads = 1;
  int key_heads = 1;
  int head_dim = 0;   ///< Of queries and keys.
  int value_dim = 0;  ///< Of values and outputs.
  Precision precision = Precision::kExact;

  /// A kernel's tiles have one width for queries, keys and values.
  [[nodiscard]] constexpr int widest_dim() const { return max_of(head_dim, value_dim); }

  /// The extent of the values that go with these keys, or of the output of these queries.
  [[nodiscard]] BRAID_HOST_DEVICE Extent of_values(Extent extent) const {
    return {extent.samples, extent.rows, extent.heads, value_dim};
  }
};

/// In ring attention, one piece of queries attends to its keys in several rounds, each a problem of its own.
/// Only the last writes O and LSE. Until then they accumulate in the carry, an opaque fp32 buffer.
struct Round {
  void* carry = nullptr;
  bool is_first = true;
  bool is_last = true;

  /// How many SMs to leave free for the communication that overlaps this round.
  int spare_sms = 0;

  [[nodiscard]] BRAID_HOST_DEVICE bool is_only() const { return is_first && is_last; }
};

struct Forward {
  Signature signature{};
  float scale = 1;
  float softcap = 0;  ///< None if 0.
  std::vector<QueryOperand> queries{};
  std::vector<KeyOperand> keys{};
  WindowSize reach{};
  std::vector<Ranges> ranges{};
  Input dense_mask{};  ///< Has a channel for each key.
  std::optional<Segmentation> segments{};
  std::optional<BlockIndices>
      blocks{};   ///< Each piece then starts at a block's first row, or lies within one.
  Round round{};  ///< With several rounds, there is no dense mask, block mask, segments or softcap.

  /// Only with an additive mask. Each LSE then has a second channel, for the rounding error of the first.
  bool keeps_remainders = false;

  /// Promises that the dense mask is the only mask, and holds a finite fp32 bias for each key, whatever the
  /// query. There is then one piece of keys, their number is a multiple of 4, and the biases are aligned to
  /// 16 bytes. A kernel may fetch them with the keys, and plan as if there were no mask.
  bool has_key_biases = false;

  /// If false, a key is hidden only by its piece's mask, as some other call sees those that this one skips.
  bool may_have_dead_keys = true;

  /// Forward-mode differentiation. The rows of Q, K, V and O then hold their tangents too, in alternate
  /// groups of kTangentGroup channels padded with zeros, and extents and the signature count all of those.
  /// There is one round, in exact precision, with no transform or shift left to apply.
  bool has_tangents = false;
  Input dense_mask_tangent{};  ///< May be present with an additive mask.

  [[nodiscard]] bool is_additive() const { return dense_mask.present() && dense_mask.dtype != DType::kBool; }

  /// Whether there is a dense mask that does more than hide whole keys.
  [[nodiscard]] bool has_bias() const { return is_additive() || dense_mask.row_stride != 0; }
};

struct MergePart {
  Input out{};
  Input lse{};
};

struct Merge {
  Extent extent{};
  std::vector<MergePart> parts{};
  Output out{};
  Output lse{};
};

/// What a modulation's index holds at one position.
struct TableIndex {
  int value = 0;  ///< Counts from a table's end if it is negative.
  bool is_valid = true;

  [[nodiscard]] BRAID_HOST_DEVICE int entry_among(int entries) const {
    return value < 0 ? value + entries : value;
  }

  /// The initial value of a sum, which a bad index turns into NaN.
  [[nodiscard]] BRAID_HOST_DEVICE float zero_or_nan() const {
    return is_valid ? 0 : std::numeric_limits<float>::quiet_NaN();
  }

  bool operator==(const TableIndex&) const = default;
};

/// An operand of a modulation.
struct RowTable {
  Input rows{};
  int entries = 0;  ///< If not 0, a position's row is the entry that the index names.

  [[nodiscard]] BRAID_HOST_DEVICE bool varies_by_row() const { return entries == 0 && rows.row_stride != 0; }

  [[nodiscard]] BRAID_HOST_DEVICE Site site_for(Site position, TableIndex index) const {
    return entries == 0 ? position : Site{.row = index.entry_among(entries)};
  }
};

/// The most modulations that one pass runs: a residual connection, and the norm that follows it.
inline constexpr int kMaxChain = 2;

/// out = norm(source) * (factor_offset + factor) + addend, over rows with one head. A table that is absent is
/// 0.
struct Modulation {
  Extent extent{};
  Input source{};
  RowTransform norm{};
  ValueCheck index{};  ///< Its values are absent if there is no index.
  RowTable factor{};
  float factor_offset = 1;  ///< 1 if there is no factor.
  RowTable addend{};
  Output out{};

  [[nodiscard]] BRAID_HOST_DEVICE TableIndex index_at(Site position) const {
    if (!index.values.present()) return {};
    const std::int64_t value = read_integer(index.values, position);
    if (value < index.lowest || value > index.highest) return {.is_valid = false};
    return {static_cast<int>(value)};
  }
};

}  // namespace braid
