// The operands of sparse attention's stages. docs/kernels/sparse.md has the method and its formulas.
//
// A *row* is numbered through the pieces, and a *position* through a head's new order. A *probe* is the mean
// of a block of queries. A *part* is a quarter of a block of keys, and its *summary* one key and one value.
#pragma once

#include <cmath>
#include <cstdint>
#include <span>

#include "base/entry.h"
#include "base/table.h"
#include "ir/operands.h"

namespace braid::sparse {

inline constexpr int kBlockRows = kLargeBlock;
inline constexpr int kPartRows = 32;
inline constexpr int kBlockParts = kBlockRows / kPartRows;
inline constexpr int kMaxChannels = 128;

/// These two keep a GPU's grid within 65,535 thread blocks along its second and third axes.
inline constexpr int kMaxHeads = 1 << 15;
inline constexpr int kMaxKeys = 1 << 26;

/// With fewer live keys, a sample runs exactly.
inline constexpr int kMinKeys = 8192;

/// A row is described by its scores against this many rows of the other side.
inline constexpr int kLandmarks = 64;

/// A head's mean and variance are estimated from at most this many rows.
inline constexpr int kMomentSamples = 512;

/// The threshold is estimated from about this many pairs of blocks, or from one for each probe.
inline constexpr int kThresholdSamples = 1 << 15;

/// The bias of a summary that stands in for nothing. It is finite, as `Forward::has_key_biases` requires.
inline constexpr float kUnusedBias = -0x1p127F;

/// One sample of a tensor that lies in several pieces.
template <typename Void>
class Pieces {
 public:
  struct Piece {
    BasicStrided<Void> tensor;
    int first_row;
  };

  Pieces() = default;
  Pieces(std::span<const Piece> pieces, Memory& memory) : table_(pieces, memory) {}

  /// The view that starts at this row and head. It is absent if the row's piece is.
  [[nodiscard]] BRAID_HOST_DEVICE BasicStrided<Void> from(int row, int head) const {
    const Piece& piece = find(row);
    return piece.tensor.from_site({.row = row - piece.first_row, .head = head});
  }

  template <typename Element>
  [[nodiscard]] BRAID_HOST_DEVICE auto* at(int row, int head) const {
    const Piece& piece = find(row);
    return piece.tensor.template at<Element>({.row = row - piece.first_row, .head = head});
  }

 private:
  [[nodiscard]] BRAID_HOST_DEVICE const Piece& find(int row) const {
    return table_[last_where(table_.size(), [&](int index) { return table_[index].first_row <= row; })];
  }

  Table<Piece> table_;
};

/// A row's scores against the landmarks, centred and scaled to length 127.
struct alignas(16) Descriptor {
  static constexpr float kLength = 127;

  std::int8_t entries[kLandmarks];
};

/// A row, and where its descriptor lies along the direction that its node is cut in.
struct alignas(8) Projection {
  int row;
  std::uint32_t key;
};

/// The queries or the keys of one sample, and their new order.
struct Grouping {
  Pieces<const void> rows{};  ///< After norm, RoPE and shifts.
  Pieces<const void> masks{};
  bool has_masks = true;
  int size = 0;
  int heads = 0;
  int leaf_rows = 0;  ///< Bisection ends at groups of this many.

  int* live = nullptr;     ///< How many rows the masks leave. They take the first positions.
  int* orders = nullptr;   ///< [heads][size]: the row at each position.
  float* means = nullptr;  ///< [heads][kMaxChannels]

  // These two are [heads][size], and last only as long as `regroup`.
  Descriptor* descriptors = nullptr;  ///< By row.
  Projection* projections = nullptr;  ///< By position.

  [[nodiscard]] std::int64_t all_rows() const { return std::int64_t{heads} * size; }
  [[nodiscard]] BRAID_HOST_DEVICE int blocks() const { return ceil_div(size, kBlockRows); }
  [[nodiscard]] BRAID_HOST_DEVICE int live_blocks() const { return ceil_div(*live, kBlockRows); }
  [[nodiscard]] BRAID_HOST_DEVICE int* order(int head) const { return orders + std::int64_t{head} * size; }
  [[nodiscard]] BRAID_HOST_DEVICE float* mean(int head) const {
    return means + std::int64_t{head} * kMaxChannels;
  }
};

/// How a probe weighs a block of keys, with w = exp(logit).
struct BlockWeights {
  /// Offsets are in fixed point, with this many steps in 1.
  static constexpr float kSteps = 256;

  /// A deviation counts as at least this share of the block's weight, which bounds the offsets from above.
  static constexpr float kLeastDeviation = 0x1p-20F;

  float deviation;                    ///< log sum |w - mean w|. Rows that are not live have w = 0.
  std::int16_t offsets[kBlockParts];  ///< Each part's LSE, less `deviation`.

  [[nodiscard]] BRAID_HOST_DEVICE static std::int16_t encode(float offset) {
    return static_cast<std::int16_t>(rintf(fminf(fmaxf(offset * kSteps, INT16_MIN), INT16_MAX)));
  }

  /// A part's LSE, less `origin`.
  [[nodiscard]] BRAID_HOST_DEVICE float lse(int part, float origin) const {
    return (deviation - origin) + static_cast<float>(offsets[part]) * (1 / kSteps);
  }
};

/// What turns a probe's deviations into priorities that compare across probes and heads.
struct Ranking {
  float offset;
  int best_block;  ///< It runs exactly, whatever the threshold.
};

/// Some blocks of some heads of the queries.
struct ProbeRange {
  int first_head = 0;
  int heads = 0;
  int first_block = 0;
  int blocks = 0;

  [[nodiscard]] BRAID_HOST_DEVICE int end_block() const { return first_block + blocks; }
};

/// One sample's rows that are not dense, and what the stages find out about them.
struct Sample {
  Signature signature{};
  float scale = 1;
  double share = 1;
  Grouping queries{};
  Grouping keys{};
  Pieces<const void> values{};
  Pieces<void> out{};
  Pieces<void> lse{};
  Pieces<const void> dense_masks{};  ///< Of the dense keys.
  int dense_keys = 0;

  // Written by `regroup`.
  float* variances = nullptr;  ///< [key heads]: of the values, summed over their channels.
  Output probes{};             ///< A row for each block of queries.

  float* dense_lses = nullptr;  ///< [probe]: over the dense keys. Null if there are none.

  // Written by `weigh_blocks`, for the probes that are `weighed`.
  ProbeRange weighed{};
  BlockWeights* weights = nullptr;              ///< [probe of that range][key blocks]
  Ranking* rankings = nullptr;                  ///< [probe]
  std::uint32_t* sampled_priorities = nullptr;  ///< [kThresholdSamples + probes]

  std::uint32_t* threshold = nullptr;  ///< Written by `find_threshold`.

  [[nodiscard]] BRAID_HOST_DEVICE int group_heads() const { return queries.heads / keys.heads; }
  [[nodiscard]] BRAID_HOST_DEVICE int parts() const { return keys.blocks() * kBlockParts; }
  [[nodiscard]] BRAID_HOST_DEVICE int dense_blocks() const { return ceil_div(dense_keys, kBlockRows); }
  [[nodiscard]] BRAID_HOST_DEVICE int list_capacity() const { return keys.blocks() + dense_blocks(); }
  [[nodiscard]] BRAID_HOST_DEVICE std::int64_t probe_index(int head, int block) const {
    return std::int64_t{head} * queries.blocks() + block;
  }
  [[nodiscard]] BRAID_HOST_DEVICE BlockWeights* weights_of(int head, int block) const {
    const int probe = (head - weighed.first_head) * weighed.blocks + (block - weighed.first_block);
    return weights + std::int64_t{probe} * keys.blocks();
  }

  /// One channel of the mean query of the heads that share a key head, times the softmax scale.
  [[nodiscard]] BRAID_HOST_DEVICE float mean_query(int key_head, int channel) const {
    const int group = group_heads();
    float mean = 0;
    for (int head = key_head * group; head < (key_head + 1) * group; ++head)
      mean += queries.mean(head)[channel] * (scale / static_cast<float>(group));
    return mean;
  }
};

/// Some heads' keys and values by position, and their summaries. Zeros pad them to whole blocks.
struct KeyBatch {
  int first_head = 0;
  int heads = 0;
  Output k{};
  Output v{};
  Output summary_k{};
  Output summary_v{};
  std::uint8_t* mask = nullptr;  ///< [positions]
};

/// The result of attention to some of the keys, by position.
struct PartialResult {
  Output out{};
  Output lse{};
};

/// Some blocks of the query heads that share a KeyBatch. A *list* is one block of one head.
struct QueryBatch {
  KeyBatch keys{};
  int first_head = 0;
  int heads = 0;
  int first_block = 0;
  int blocks = 0;

  // Written by `fit_summaries`.
  Output q{};               ///< By position, padded with zeros.
  int* indices = nullptr;   ///< [list][list_capacity]: the blocks of keys that run exactly.
  int* counts = nullptr;    ///< [list]
  float* biases = nullptr;  ///< [list][parts]: added to the summaries' logits.

  PartialResult of_blocks{};
  PartialResult of_summaries{};  ///< Its output replaces `q`.

  [[nodiscard]] BRAID_HOST_DEVICE int lists() const { return heads * blocks; }

  /// Both are counted from the batch's first.
  [[nodiscard]] BRAID_HOST_DEVICE std::int64_t list_index(int head, int block) const {
    return std::int64_t{head} * blocks + block;
  }
};

}  // namespace braid::sparse
