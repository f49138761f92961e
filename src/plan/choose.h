// Chooses the pairs of blocks that run exactly: those whose summaries would err most, under one threshold for
// all the heads of a sample. A thread group runs each function that takes one.
#pragma once

#include <bit>
#include <climits>
#include <cmath>
#include <cstdint>
#include <functional>

#include "base/hash.h"
#include "ir/sparse.h"
#include "plan/select.h"

namespace braid::plan {

/// log(exp(a) + exp(b))
BRAID_HOST_DEVICE float log_add(float a, float b) {
  if (a == -INFINITY || b == -INFINITY) return a == -INFINITY ? b : a;
  return fmaxf(a, b) + log1pf(expf(-fabsf(a - b)));
}

/// Sorts as the floats do, with NaN lowest.
BRAID_HOST_DEVICE std::uint32_t sortable(float value) {
  constexpr std::uint32_t kSign = 0x80000000;
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if (std::isnan(value)) return 0;
  return (bits & kSign) != 0 ? ~bits : bits | kSign;
}

/// One live probe's priorities for the live blocks of keys.
class Priorities {
 public:
  BRAID_HOST_DEVICE Priorities(sparse::Ranking ranking, int head, int block)
      : ranking_(ranking),
        seed_(std::uint64_t{static_cast<unsigned>(head)} << 32 | static_cast<unsigned>(block)) {}

  /// A hash in the lowest bits breaks ties, so that equal rows meet the share too.
  [[nodiscard]] BRAID_HOST_DEVICE std::uint32_t of(int key_block, float deviation) const {
    constexpr std::uint32_t kHashed = (1 << 12) - 1;
    if (key_block == ranking_.best_block) return UINT_MAX;
    return (sortable(deviation + ranking_.offset) & ~kHashed) |
           (static_cast<std::uint32_t>(split_mix(seed_, key_block)) & kHashed);
  }

  [[nodiscard]] BRAID_HOST_DEVICE std::uint64_t seed() const { return seed_; }

 private:
  sparse::Ranking ranking_;
  std::uint64_t seed_;
};

/// How many of each live probe's priorities the threshold is estimated from.
BRAID_HOST_DEVICE int samples_per_probe(const sparse::Sample& sample) {
  const int probes = max_of(sample.queries.heads * sample.queries.live_blocks(), 1);
  return min_of(ceil_div(sparse::kThresholdSamples, probes), sample.keys.live_blocks());
}

/// With its offset, a deviation is the log of sqrt(variance of V) * sum |w - mean w|, for softmax weights w.
template <typename Group>
BRAID_HOST_DEVICE sparse::Ranking find_ranking(const sparse::Sample& sample, int head, int block) {
  const sparse::BlockWeights* const weights = sample.weights_of(head, block);
  const int key_blocks = sample.keys.live_blocks();
  int lowest_cost = INT_MAX;
  int best = INT_MAX;
  BRAID_UNROLL(4)
  for (int key_block = Group::rank(); key_block < key_blocks; key_block += Group::kSize) {
    const int cost = -static_cast<int>(sortable(weights[key_block].deviation) >> 1);
    if (cost < lowest_cost) {
      lowest_cost = cost;
      best = key_block;
    }
  }
  best = Group::min(lowest_cost == Group::min(lowest_cost) ? best : INT_MAX);

  const float origin = weights[best].deviation;
  float own_sum = 0;
  for (int key_block = Group::rank(); key_block < key_blocks; key_block += Group::kSize) {
    for (int part = 0; part < sparse::kBlockParts; ++part)
      own_sum += expf(weights[key_block].lse(part, origin));
  }
  float sum = 0;
  Group::scan(own_sum, sum, std::plus());
  float lse = origin + logf(sum);
  if (sample.dense_lses != nullptr) lse = log_add(lse, sample.dense_lses[sample.probe_index(head, block)]);
  return {logf(sample.variances[head / sample.group_heads()]) / 2 - lse, best};
}

/// Writes the ranking of one of the weighed probes, and its part of the sample for the threshold.
template <typename Group>
BRAID_HOST_DEVICE void rank_probe(const sparse::Sample& sample, int probe) {
  const int head = sample.weighed.first_head + probe / sample.weighed.blocks;
  const int block = sample.weighed.first_block + probe % sample.weighed.blocks;
  if (block >= sample.queries.live_blocks() || *sample.keys.live == 0) return;
  const sparse::Ranking ranking = find_ranking<Group>(sample, head, block);
  if (Group::rank() == 0) sample.rankings[sample.probe_index(head, block)] = ranking;

  const Priorities priorities(ranking, head, block);
  const int count = samples_per_probe(sample);
  const int first = (head * sample.queries.live_blocks() + block) * count;
  for (int index = Group::rank(); index < count; index += Group::kSize) {
    const int key_block = stratified(index, count, sample.keys.live_blocks(), ~priorities.seed());
    sample.sampled_priorities[first + index] =
        priorities.of(key_block, sample.weights_of(head, block)[key_block].deviation);
  }
}

/// The threshold that the share of all live pairs of blocks reaches.
template <typename Group>
BRAID_HOST_DEVICE void find_threshold(const sparse::Sample& sample, RadixSelect& select) {
  int live_dense_keys = 0;
  for (int row = Group::rank(); row < sample.dense_keys; row += Group::kSize)
    live_dense_keys += is_live(sample.dense_masks.from(row, 0), {}) ? 1 : 0;
  int live_keys = *sample.keys.live;
  Group::scan(live_dense_keys, live_keys, std::plus());

  const int count = sample.queries.heads * sample.queries.live_blocks() * samples_per_probe(sample);
  const int skipped = live_keys < sparse::kMinKeys ? 0 : static_cast<int>((1 - sample.share) * count);
  const auto priority_at = [&](int index) { return sample.sampled_priorities[index]; };
  const std::uint32_t threshold =
      skipped == 0 ? 0 : select.find<Group, 32>(priority_at, count, min_of(skipped, count - 1)).key;
  if (Group::rank() == 0) *sample.threshold = threshold;
}

/// What one probe does with each block of keys.
class Choices {
 public:
  BRAID_HOST_DEVICE Choices(const sparse::Sample& sample, int head, int block)
      : weights_(sample.weights_of(head, block)),
        live_keys_(block < sample.queries.live_blocks() ? *sample.keys.live : 0),
        threshold_(*sample.threshold),
        priorities_(live_keys_ > 0 ? sample.rankings[sample.probe_index(head, block)] : sparse::Ranking{},
                    head, block) {}

  /// Whether both the probe and this block of keys are live.
  [[nodiscard]] BRAID_HOST_DEVICE bool has(int key_block) const {
    return key_block * sparse::kBlockRows < live_keys_;
  }

  [[nodiscard]] BRAID_HOST_DEVICE sparse::BlockWeights weights(int key_block) const {
    return has(key_block) ? weights_[key_block] : sparse::BlockWeights{};
  }

  [[nodiscard]] BRAID_HOST_DEVICE bool runs_exactly(int key_block,
                                                    const sparse::BlockWeights& weights) const {
    return has(key_block) && priorities_.of(key_block, weights.deviation) >= threshold_;
  }

  /// Turns the logits of a block's summaries into the biases that make each weigh what its keys do.
  BRAID_HOST_DEVICE void fit(int key_block, const sparse::BlockWeights& weights,
                             float (&logits)[sparse::kBlockParts]) const {
    const int keys = runs_exactly(key_block, weights) ? 0 : live_keys_ - key_block * sparse::kBlockRows;
    BRAID_UNROLL(sparse::kBlockParts)
    for (int part = 0; part < sparse::kBlockParts; ++part)
      logits[part] = part * sparse::kPartRows < keys ? weights.lse(part, logits[part]) : sparse::kUnusedBias;
  }

 private:
  const sparse::BlockWeights* weights_;
  int live_keys_;
  std::uint32_t threshold_;
  Priorities priorities_;
};

/// Writes one of a batch's lists. The dense keys follow the regrouped ones, from the edge of a block.
template <typename Group>
BRAID_HOST_DEVICE void write_list(const sparse::Sample& sample, const sparse::QueryBatch& batch, int list) {
  const int block = batch.first_block + list % batch.blocks;
  const Choices choices(sample, batch.first_head + list / batch.blocks, block);
  int* const indices = batch.indices + std::int64_t{list} * sample.list_capacity();
  const int count = count_true<Group>(
      block < sample.queries.live_blocks() ? sample.list_capacity() : 0,
      [&](int key_block) {
        return key_block >= sample.keys.blocks() ||
               choices.runs_exactly(key_block, choices.weights(key_block));
      },
      [&](int key_block, bool is_listed, int before) {
        if (is_listed) indices[before] = key_block;
      });
  if (Group::rank() == 0) batch.counts[list] = count;
}

}  // namespace braid::plan
