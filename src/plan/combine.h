// The last step of sparse attention: out = w_blocks * out_blocks + w_summaries * out_summaries.
#pragma once

#include <cmath>

#include "ir/sparse.h"
#include "plan/choose.h"

namespace braid::plan {

/// The shares of one row's softmax that its exact blocks and its summaries have.
class Combination {
 public:
  struct Shares {
    float blocks = 0;
    float summaries = 0;

    [[nodiscard]] BRAID_HOST_DEVICE float mix(float of_blocks, float of_summaries) const {
      return (blocks == 0 ? 0 : blocks * of_blocks) + (summaries == 0 ? 0 : summaries * of_summaries);
    }
  };

  /// A dead row has neither.
  BRAID_HOST_DEVICE Combination(const sparse::QueryBatch& batch, Site site, bool is_live)
      : blocks_lse_(is_live ? *batch.of_blocks.lse.at<float>(site) : -INFINITY),
        summaries_lse_(is_live ? *batch.of_summaries.lse.at<float>(site) : -INFINITY) {
    if (summaries_lse_ < sparse::kUnusedBias / 2) summaries_lse_ = -INFINITY;
  }

  [[nodiscard]] BRAID_HOST_DEVICE float lse() const { return log_add(blocks_lse_, summaries_lse_); }

  /// Unlike exp(part - lse), these add up to 1 however large the logits are.
  [[nodiscard]] BRAID_HOST_DEVICE Shares shares() const {
    if (blocks_lse_ == -INFINITY && summaries_lse_ == -INFINITY) return {};
    return {1 / (1 + expf(summaries_lse_ - blocks_lse_)), 1 / (1 + expf(blocks_lse_ - summaries_lse_))};
  }

 private:
  float blocks_lse_;
  float summaries_lse_;
};

}  // namespace braid::plan
