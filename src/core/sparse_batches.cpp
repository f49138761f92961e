#include "core/sparse_batches.h"

#include <algorithm>

#include "core/workspace.h"

namespace braid {
namespace {

using sparse::kBlockRows;

/// Smaller batches would leave a GPU idle, and larger ones gain nothing.
constexpr std::size_t kLeastQueryBytes = std::size_t{16} << 20;
constexpr std::size_t kMostBatchBytes = std::size_t{2} << 30;

/// The size of the fewest equal shares of `count`, if none may exceed `most`.
int even_share(int count, std::size_t most) {
  return ceil_div(count, ceil_div(count, static_cast<int>(std::clamp<std::size_t>(most, 1, count))));
}

}  // namespace

BatchShape choose_batch_shape(const Backend& backend, const sparse::Sample& sample, int most_probes,
                              std::size_t room) {
  const Signature& signature = sample.signature;
  const auto row_bytes = [&](int channels) {
    return std::size_t{1} * padded_channels(backend, channels) * size_of(signature.dtype);
  };
  const std::size_t k_bytes = row_bytes(signature.head_dim);
  const std::size_t v_bytes = row_bytes(signature.value_dim);

  constexpr std::size_t kQuantizedRowBytes = 2 * kMaxEightBitHeadDim + 48;
  std::size_t head_bytes = (k_bytes + v_bytes) * sample.parts() * (sparse::kPartRows + 1);
  if (signature.precision == Precision::kEightBit)
    head_bytes += kQuantizedRowBytes * sample.list_capacity() * kBlockRows;

  // The block pre-pass copies a list, and the plan pre-pass keeps a few bits for each bias.
  const std::size_t list_bytes = (std::max(k_bytes, v_bytes) + v_bytes + 2 * sizeof(float)) * kBlockRows +
                                 2 * sizeof(int) * sample.list_capacity() +
                                 (sizeof(float) + 1) * sample.parts();
  const std::size_t block_bytes = list_bytes * sample.group_heads();

  room = std::min(room, kMostBatchBytes + head_bytes);
  const int blocks = sample.queries.blocks();
  const std::size_t most_blocks = most_probes / sample.group_heads();
  const int heads = even_share(sample.keys.heads,
                               std::min(room / (head_bytes + block_bytes * blocks), most_blocks / blocks));
  const std::size_t for_queries = std::max(room / heads, head_bytes + kLeastQueryBytes) - head_bytes;
  return {heads, even_share(blocks, std::min(for_queries / block_bytes, most_blocks / heads))};
}

sparse::KeyBatch allocate_key_batch(Backend& backend, const sparse::Sample& sample, int first_head,
                                    int heads) {
  const Signature& signature = sample.signature;
  const int positions = sample.keys.blocks() * kBlockRows;
  const Extent keys{1, positions, heads, signature.head_dim};
  const Extent summaries{1, sample.parts(), heads, signature.head_dim};
  const auto [k, v, summary_k, summary_v] = allocate_tensors(
      backend, signature.dtype, keys, signature.of_values(keys), summaries, signature.of_values(summaries));
  return {first_head,
          heads,
          k,
          v,
          summary_k,
          summary_v,
          backend.memory().allocate_array<std::uint8_t>(positions)};
}

sparse::QueryBatch allocate_query_batch(Backend& backend, const sparse::Sample& sample,
                                        const sparse::KeyBatch& keys, int first_block, int blocks) {
  const Signature& signature = sample.signature;
  Memory& memory = backend.memory();
  const int heads = keys.heads * sample.group_heads();
  const std::size_t lists = std::size_t{1} * heads * blocks;
  const Extent queries{1, blocks * kBlockRows, heads, signature.widest_dim()};
  const auto [q, of_blocks] =
      allocate_tensors(backend, signature.dtype, queries, signature.of_values(queries));
  const auto new_lse = [&] {
    return strided_lse(MutableView::contiguous(memory.allocate_array<float>(lists * kBlockRows),
                                               DType::kFloat32, {1, heads, queries.rows}));
  };
  return {.keys = keys,
          .first_head = keys.first_head * sample.group_heads(),
          .heads = heads,
          .first_block = first_block,
          .blocks = blocks,
          .q = q,
          .indices = memory.allocate_array<int>(lists * sample.list_capacity()),
          .counts = memory.allocate_array<int>(lists),
          .biases = memory.allocate_array<float>(lists * sample.parts()),
          .of_blocks = {of_blocks, new_lse()},
          .of_summaries = {q, new_lse()}};
}

}  // namespace braid
