// The operands of the backward passes. An absent Output is a gradient that is not needed.
#pragma once

#include <cstdint>
#include <vector>

#include "ir/operands.h"

namespace braid {

/// dO and dLSE of one query piece.
struct ResultGradients {
  Input out{};
  Input lse{};           ///< May be absent.
  Input refined_lses{};  ///< Only with an additive mask. See `QueryTerms::of`.

  [[nodiscard]] BRAID_HOST_DEVICE const float* refined_at(Site site) const {
    return refined_lses.present() ? refined_lses.at<float>(site) : nullptr;
  }
};

/// dK and dV of one key piece, with respect to K after its transform and shift. Both are present, or neither.
struct KeyValueGradients {
  Output k{};
  Output v{};
};

struct Backward {
  /// Its Q and K are already transformed and shifted, and its O and LSE are inputs. Unless the back end
  /// `rereads_keys`, dK may alias K.
  Forward forward{};
  std::vector<ResultGradients> results{};
  std::vector<KeyValueGradients> keys{};

  /// The fp32 dQ accumulator of all pieces, without the softmax scale. It is [B,H,S,D], with D padded. Rounds
  /// after the first add to it.
  Output query_sums{};
  bool deterministic = false;

  /// May be present with an additive mask. The gradient of each logit is added to it, in fp32. It starts at
  /// 0, has a channel for each key, and has a stride of 0 wherever the mask is broadcast.
  Output mask_gradient{};
};

/// Backpropagates through a Rewrite. The source is ignored, and may be NaN, where the target's gradient is 0.
struct RewriteBackward {
  Extent extent{};
  Input source{};
  RowTransform transform{};
  Input target_gradient{};   ///< In the dtype of the source, or in fp32.
  float factor = 1;          ///< Multiplies `target_gradient`.
  Output source_gradient{};  ///< May alias `target_gradient`.
  Output weight_gradient{};
  Output bias_gradient{};
};

/// The row statistics of a norm's backward pass, for the normalised row y and its gradient dy.
struct alignas(16) NormSlope {
  Moments moments{};
  float offset = 0;  ///< mean(dy) for LayerNorm, and 0 for RMSNorm.
  float slope = 0;   ///< mean(y * dy)

  [[nodiscard]] BRAID_HOST_DEVICE bool is_flat() const { return offset == 0 && slope == 0; }

  /// dx = (dy - mean(dy) - mean(y * dy) * y) * rstd.
  [[nodiscard]] BRAID_HOST_DEVICE float backward(float gradient, float normalized) const {
    return (gradient - offset - slope * normalized) * moments.inverse_deviation;
  }
};

struct MergePartGradients {
  Output out{};
  Output lse{};
};

struct MergeBackward {
  Extent extent{};
  std::vector<MergePart> parts{};
  ResultGradients result{};
  std::vector<MergePartGradients> gradients{};
};

/// The gradient of a RowTable, or of a norm's weight or bias, which are tables of one row. Each entry is a
/// sum over the positions that used it.
struct TableGradient {
  enum class Entries : std::uint8_t { kOne, kBySample, kByIndex, kByRow, kByPosition };

  Output rows{};
  Entries kind = Entries::kOne;
  int entries = 1;

  /// `index` is what the modulation's index holds at `position`.
  [[nodiscard]] BRAID_HOST_DEVICE int entry_of(Site position, TableIndex index) const {
    if (kind == Entries::kByIndex) return index.entry_among(entries);
    if (kind == Entries::kBySample) return position.sample;
    return kind == Entries::kByRow ? position.row : 0;
  }

  [[nodiscard]] BRAID_HOST_DEVICE Site site_of(int entry) const {
    return kind == Entries::kBySample ? Site{.sample = entry} : Site{.row = entry};
  }

  /// A table with an entry for each position needs no sums.
  [[nodiscard]] BRAID_HOST_DEVICE bool is_summed() const {
    return rows.present() && kind != Entries::kByPosition;
  }
};

struct ModulationBackward {
  enum Operand : std::uint8_t { kFactor, kAddend, kWeight, kBias, kTables };

  Modulation forward{};  ///< Without `out`. The addend is not read.
  Input out_gradient{};
  Output source_gradient{};
  TableGradient tables[kTables]{};
  Input bypass_gradient{};  ///< Only with a norm. It is added to the gradient of the source.
};

}  // namespace braid
