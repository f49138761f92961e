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

std::size_t row_bytes(const Backend& backend, const Signature& signature, int channels) {
  return std::size_t{1} * padded_channels(backend, channels) * size_of(signature.dtype);
}

/// What a batch takes for each of its key heads, and for each block of queries of all that one's heads.
struct BatchBytes {
  std::size_t head;
  std::size_t block;

  BatchBytes(const Backend& backend, const sparse::Sample& sample) {
    const Signature& signature = sample.signature;
    const std::size_t k = row_bytes(backend, signature, signature.head_dim);
    const std::size_t v = row_bytes(backend, signature, signature.value_dim);
    const int queries = sample.queries.blocks() * kBlockRows;
    head = ((k + v) * (sparse::kPartRows + 1) + sparse::kPartRows) * sample.parts() +
           backend.key_copy_bytes(signature, queries) * sample.list_capacity() * kBlockRows;

    // The block pre-pass copies a list, and the plan pre-pass keeps a few bits for each bias.
    const std::size_t list = (std::max(k, v) + v + 2 * sizeof(float)) * kBlockRows +
                             2 * sizeof(int) * sample.list_capacity() + (sizeof(float) + 1) * sample.parts();
    block = list * sample.group_heads();
  }
};

}  // namespace

sparse::Sample sizes_of(const SparseProblem& problem) {
  const Signature& signature = problem.signature;
  return {.signature = signature,
          .scale = problem.scale,
          .share = problem.share,
          .queries = {.size = total_rows(problem.queries), .heads = signature.heads, .leaf_rows = kBlockRows},
          .keys = {.size = total_rows(problem.keys),
                   .heads = signature.key_heads,
                   .leaf_rows = sparse::kPartRows},
          .dense_keys = total_rows(problem.dense_keys)};
}

std::size_t weight_bytes(const sparse::Sample& sample) {
  return std::max((sample.queries.all_rows() + sample.keys.all_rows()) * sizeof(sparse::Descriptor),
                  sample.group_heads() * probe_weight_bytes(sample));
}

std::size_t sample_bytes(const Backend& backend, const sparse::Sample& sample) {
  const Signature& signature = sample.signature;
  constexpr std::size_t kDirectionBytes = 1;  // The directions of all large nodes take less for each row.
  constexpr std::size_t kOfRow = sizeof(int) + sizeof(sparse::Projection) + kDirectionBytes;
  constexpr std::size_t kOfHead = (sparse::kMaxChannels + 1) * sizeof(float);
  const std::size_t of_probe = row_bytes(backend, signature, signature.head_dim) +
                               row_bytes(backend, signature, signature.value_dim) + sizeof(float) +
                               sizeof(sparse::Ranking) + sizeof(std::uint32_t);
  return weight_bytes(sample) + kOfRow * (sample.queries.all_rows() + sample.keys.all_rows()) +
         kOfHead * (signature.heads + signature.key_heads) +
         of_probe * signature.heads * sample.queries.blocks();
}

std::size_t least_batch_bytes(const Backend& backend, const sparse::Sample& sample) {
  const BatchBytes bytes(backend, sample);
  return bytes.head +
         std::max(std::min(bytes.block * sample.queries.blocks(), kLeastQueryBytes), bytes.block);
}

BatchShape choose_batch_shape(const Backend& backend, const sparse::Sample& sample, std::size_t room) {
  const BatchBytes bytes(backend, sample);
  room = std::min(room, kMostBatchBytes + bytes.head);
  const int blocks = sample.queries.blocks();
  const std::size_t most_blocks = weight_bytes(sample) / probe_weight_bytes(sample) / sample.group_heads();
  const int heads = even_share(sample.keys.heads,
                               std::min(room / (bytes.head + bytes.block * blocks), most_blocks / blocks));
  const std::size_t for_queries = std::max(room / heads, bytes.head + kLeastQueryBytes) - bytes.head;
  return {heads, even_share(blocks, std::min(for_queries / bytes.block, most_blocks / heads))};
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
  return {.keys = keys,
          .first_head = keys.first_head * sample.group_heads(),
          .heads = heads,
          .first_block = first_block,
          .blocks = blocks,
          .q = q,
          .indices = memory.allocate_array<int>(lists * sample.list_capacity()),
          .counts = memory.allocate_array<int>(lists),
          .biases = memory.allocate_array<float>(lists * sample.parts()),
          .of_blocks = {of_blocks, allocate_lse(memory, queries)},
          .of_summaries = {q, allocate_lse(memory, queries)}};
}

}  // namespace braid
