// The weights of partial results in a merge, for both back ends.
#pragma once

#include <cfloat>
#include <cmath>

#include "base/strided.h"

namespace braid {

/// w_i = softmax(LSE)_i at one site, summed in `Sum`. `Parts` is a list of MergePart.
template <typename Sum, typename Parts>
class MergeWeights {
 public:
  BRAID_HOST_DEVICE MergeWeights(const Parts& parts, Site site) : parts_(parts), site_(site) {
    const auto count = static_cast<int>(parts.size());
    for (int part = 0; part < count; ++part) max_ = fmaxf(max_, lse_of(part));
    for (int part = 0; part < count; ++part) sum_ += expf(lse_of(part) - max_);
  }

  [[nodiscard]] BRAID_HOST_DEVICE bool ignores(int part) const { return lse_of(part) == -INFINITY; }
  [[nodiscard]] BRAID_HOST_DEVICE Sum of(int part) const { return expf(lse_of(part) - max_) / sum_; }
  [[nodiscard]] BRAID_HOST_DEVICE float lse() const { return static_cast<float>(max_ + std::log(sum_)); }

 private:
  [[nodiscard]] BRAID_HOST_DEVICE float lse_of(int part) const {
    return *parts_[part].lse.template at<float>(site_);
  }

  const Parts& parts_;
  Site site_;
  float max_ = -FLT_MAX;
  Sum sum_ = 0;
};

}  // namespace braid
