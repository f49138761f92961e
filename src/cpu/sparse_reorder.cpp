// Moves rows into their new order, with the keys' summaries, and the results back.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "cpu/parallel.h"
#include "cpu/sparse.h"
#include "cpu/sparse_rows.h"
#include "plan/combine.h"

namespace braid::cpu {
namespace {

void summarize_part(const sparse::Sample& sample, const sparse::KeyBatch& batch, int head, int part) {
  const int key_head = batch.first_head + head;
  const int first = part * sparse::kPartRows;
  const int count = std::clamp(*sample.keys.live - first, 0, sparse::kPartRows);
  SparseRow query;
  for (int channel = 0; channel < sparse::kMaxChannels; ++channel)
    query[channel] = sample.mean_query(key_head, channel);
  std::array<SparseRow, sparse::kPartRows> rows;
  std::array<float, sparse::kPartRows> weights{};

  const auto gather = [&](const sparse::Pieces<const void>& pieces, const Output& target, int channels) {
    for (int index = 0; index < sparse::kPartRows; ++index) {
      rows[index] = row_at(pieces, sample.keys, key_head, first + index, channels);
      store_row(target, {.row = first + index, .head = head}, channels, rows[index].data());
    }
  };
  const auto store_mean = [&](const Output& target, int channels) {
    SparseRow mean{};
    for (int index = 0; index < count; ++index) {
      for (int channel = 0; channel < channels; ++channel)
        mean[channel] += weights[index] * rows[index][channel];
    }
    store_row(target, {.row = part, .head = head}, channels, mean.data());
  };

  gather(sample.keys.rows, batch.k, sample.signature.head_dim);
  float highest = -INFINITY;
  for (int index = 0; index < count; ++index) {
    weights[index] = std::transform_reduce(query.begin(), query.end(), rows[index].begin(), 0.0F);
    highest = std::max(highest, weights[index]);
  }
  float total = 0;
  for (int index = 0; index < count; ++index) total += weights[index] = std::exp(weights[index] - highest);
  for (int index = 0; index < count; ++index) weights[index] /= total;
  store_mean(batch.summary_k, sample.signature.head_dim);

  gather(sample.values, batch.v, sample.signature.value_dim);
  store_mean(batch.summary_v, sample.signature.value_dim);
}

void combine_block(const sparse::Sample& sample, const sparse::QueryBatch& batch, int head, int block) {
  const sparse::Grouping& queries = sample.queries;
  const int channels = sample.signature.value_dim;
  const int first = (batch.first_block + block) * sparse::kBlockRows;
  for (int index = 0; index < std::min(sparse::kBlockRows, queries.size - first); ++index) {
    const Site site{.row = block * sparse::kBlockRows + index, .head = head};
    const plan::Combination combination(batch, site, first + index < *queries.live);
    SparseRow out;
    SparseRow of_summaries;
    load_row(batch.of_blocks.out.as_input(), site, channels, out.data());
    load_row(batch.of_summaries.out.as_input(), site, channels, of_summaries.data());
    const plan::Combination::Shares shares = combination.shares();
    for (int channel = 0; channel < channels; ++channel)
      out[channel] = shares.mix(out[channel], of_summaries[channel]);

    const int row = queries.order(batch.first_head + head)[first + index];
    store_row(sample.out.from(row, batch.first_head + head), {}, channels, out.data());
    if (const Output lse = sample.lse.from(row, batch.first_head + head); lse.present())
      *lse.at<float>({}) = combination.lse();
  }
}

}  // namespace

void summarize(const sparse::Sample& sample, const sparse::KeyBatch& batch, int threads) {
  const int live = *sample.keys.live;
  std::fill_n(std::fill_n(batch.mask, live, 1), sample.keys.blocks() * sparse::kBlockRows - live, 0);
  for_each_in_heads(batch.heads, sample.parts(), threads,
                    [&](int head, int part) { summarize_part(sample, batch, head, part); });
}

void gather_queries(const sparse::Sample& sample, const sparse::QueryBatch& batch, int threads) {
  const int channels = sample.signature.head_dim;
  for_each_in_heads(batch.heads, batch.blocks * sparse::kBlockRows, threads, [&](int head, int index) {
    const SparseRow row = row_at(sample.queries.rows, sample.queries, batch.first_head + head,
                                 batch.first_block * sparse::kBlockRows + index, channels);
    store_row(batch.q, {.row = index, .head = head}, channels, row.data());
  });
}

void combine(const sparse::Sample& sample, const sparse::QueryBatch& batch, int threads) {
  for_each_in_heads(batch.heads, batch.blocks, threads,
                    [&](int head, int block) { combine_block(sample, batch, head, block); });
}

}  // namespace braid::cpu
