#include "core/sparse_stages.h"

#include <algorithm>
#include <vector>

#include "core/align_pieces.h"
#include "core/workspace.h"

namespace braid {
namespace {

void attend_exactly(Backend& backend, const SparseProblem& problem,
                    const std::vector<QueryOperand>& queries) {
  if (queries.empty()) return;
  const Memory::Scope scope(backend.memory());
  Forward forward{.signature = problem.signature,
                  .scale = problem.scale,
                  .queries = queries,
                  .round = {.spare_sms = problem.spare_sms}};
  forward.signature.precision = Precision::kExact;  // They are few, and 8 bits would quantise all the keys.
  for_each_key_piece(problem, [&](const KeyOperand& piece) { forward.keys.push_back(piece); });
  backend.attend(forward);
}

/// Attends the queries that are not dense, one sample at a time.
class SparseAttention {
 public:
  SparseAttention(Backend& backend, const SparseProblem& problem, BatchShape shape)
      : backend_(backend), problem_(problem), sample_(sizes_of(problem)), shape_(shape) {
    const auto has_mask = [](const auto& piece) { return piece.mask.present(); };
    sample_.queries.has_masks = std::ranges::any_of(problem_.queries, has_mask);
    sample_.keys.has_masks = std::ranges::any_of(problem_.keys, has_mask);
    allocate_sample();
  }

  void run(int sample) {
    const Memory::Scope scope(memory());
    select_sample(sample);
    backend_.regroup(sample_);
    if (!problem_.dense_keys.empty()) probe_dense_keys();
    if (keeps_weights()) {
      weigh({0, sample_.queries.heads, 0, sample_.queries.blocks()});
    } else {
      for_each_key_batch([&](int head, int heads) {
        for_each_query_batch(head, heads, [&](sparse::ProbeRange probes) { weigh(probes); });
      });
    }
    backend_.find_threshold(sample_);
    for_each_key_batch([&](int head, int heads) { run_heads(head, heads); });
  }

 private:
  /// If the weights of all probes do not fit at once, each batch's are computed twice: for the threshold, and
  /// for its own lists.
  [[nodiscard]] bool keeps_weights() const {
    return weighed_at_once_ >= std::size_t{1} * sample_.queries.heads * sample_.queries.blocks();
  }

  void weigh(sparse::ProbeRange probes) {
    sample_.weighed = probes;
    backend_.weigh_blocks(sample_);
  }

  template <typename Visit>
  void for_each_key_batch(Visit visit) const {
    for (int head = 0; head < sample_.keys.heads; head += shape_.key_heads)
      visit(head, std::min(shape_.key_heads, sample_.keys.heads - head));
  }

  template <typename Visit>
  void for_each_query_batch(int first_key_head, int key_heads, Visit visit) const {
    const int group = sample_.group_heads();
    const int blocks = sample_.queries.blocks();
    for (int block = 0; block < blocks; block += shape_.query_blocks)
      visit(
          {first_key_head * group, key_heads * group, block, std::min(shape_.query_blocks, blocks - block)});
  }

  void run_heads(int first_head, int heads) {
    const Memory::Scope scope(memory());
    const sparse::KeyBatch keys = allocate_key_batch(backend_, sample_, first_head, heads);
    backend_.summarize(sample_, keys);
    for_each_query_batch(first_head, heads, [&](sparse::ProbeRange probes) {
      const Memory::Scope inner_scope(memory());
      if (!keeps_weights()) weigh(probes);
      const sparse::QueryBatch batch =
          allocate_query_batch(backend_, sample_, keys, probes.first_block, probes.blocks);
      backend_.fit_summaries(sample_, batch);
      attend_blocks(batch);
      attend_summaries(batch);
      backend_.combine(sample_, batch);
    });
  }

  /// The probes' softmax includes the dense keys. Its output is not needed.
  void probe_dense_keys() {
    const Memory::Scope scope(memory());
    const Extent extent = probe_extent();
    Forward forward = exact_problem(1, extent.heads, sample_.keys.heads);
    const auto [out] =
        allocate_tensors(backend_, forward.signature.dtype, forward.signature.of_values(extent));
    const auto lse =
        MutableView::contiguous(sample_.dense_lses, DType::kFloat32, {1, extent.heads, extent.rows});
    forward.queries = {
        {.extent = extent, .q = sample_.probes.as_input(), .out = out, .lse = strided_lse(lse)}};
    append_dense_keys(forward, 0);
    backend_.attend(forward);
  }

  /// Each block of queries has its own biases, so it runs as a sample of its own, and they share their keys.
  void attend_summaries(const sparse::QueryBatch& batch) {
    const auto by_block = [](Output tensor) {
      tensor.sample_stride = tensor.row_stride * sparse::kBlockRows;
      return tensor;
    };
    const int channels = sample_.signature.head_dim;
    const int parts = sample_.parts();
    Forward forward = exact_problem(batch.blocks, batch.heads, batch.keys.heads);
    forward.queries = {{.extent = {batch.blocks, sparse::kBlockRows, batch.heads, channels},
                        .q = by_block(batch.q).as_input(),
                        .out = by_block(batch.of_summaries.out),
                        .lse = by_block(batch.of_summaries.lse)}};
    forward.keys = {{.extent = {batch.blocks, parts, batch.keys.heads, channels},
                     .k = batch.keys.summary_k.as_input(),
                     .v = batch.keys.summary_v.as_input()}};
    forward.dense_mask = {.data = batch.biases,
                          .sample_stride = parts,
                          .head_stride = std::int64_t{batch.blocks} * parts,
                          .channel_stride = 1};
    forward.has_key_biases = true;
    backend_.attend(forward);
  }

  void attend_blocks(const sparse::QueryBatch& batch) {
    const int channels = sample_.signature.head_dim;
    Forward forward = exact_problem(1, batch.heads, batch.keys.heads);
    forward.signature.precision = sample_.signature.precision;
    forward.queries = {{.extent = {1, batch.blocks * sparse::kBlockRows, batch.heads, channels},
                        .q = batch.q.as_input(),
                        .out = batch.of_blocks.out,
                        .lse = batch.of_blocks.lse}};

    // The padding stays in only if dense keys must follow it.
    const int rows =
        problem_.dense_keys.empty() ? sample_.keys.size : sample_.keys.blocks() * sparse::kBlockRows;
    const bool has_dead_keys = rows > sample_.keys.size || sample_.keys.has_masks;
    forward.keys = {{.extent = {1, rows, batch.keys.heads, channels},
                     .k = batch.keys.k.as_input(),
                     .v = batch.keys.v.as_input(),
                     .mask = has_dead_keys ? Input{batch.keys.mask, DType::kUInt8, 0, 1} : Input{}}};
    append_dense_keys(forward, batch.keys.first_head);

    const std::int64_t capacity = sample_.list_capacity();
    forward.blocks = {.extent = {1, batch.blocks, batch.heads, sample_.list_capacity()},
                      .indices = {batch.indices, DType::kInt32, 0, capacity, batch.blocks * capacity, 1},
                      .counts = {batch.counts, DType::kInt32, 0, 1, batch.blocks, 1},
                      .query_block = sparse::kBlockRows,
                      .key_block = sparse::kBlockRows};
    forward.may_have_dead_keys = false;
    align_pieces(forward);
    backend_.attend(forward);
  }

  [[nodiscard]] Forward exact_problem(int samples, int heads, int key_heads) const {
    const Signature& signature = sample_.signature;
    return {
        .signature = {signature.dtype, samples, heads, key_heads, signature.head_dim, signature.value_dim},
        .scale = sample_.scale,
        .round = {.spare_sms = problem_.spare_sms}};
  }

  void append_dense_keys(Forward& forward, int first_head) const {
    const Site first{.sample = sample_index_, .head = first_head};
    for (const KeyOperand& piece : problem_.dense_keys) {
      forward.keys.push_back(
          {.extent = {1, piece.extent.rows, forward.signature.key_heads, piece.extent.channels},
           .k = piece.k.from_site(first),
           .v = piece.v.from_site(first),
           .mask = piece.mask.from_site(first)});
    }
  }

  void allocate_sample() {
    const Signature& signature = sample_.signature;
    allocate_order(sample_.queries);
    allocate_order(sample_.keys);
    const std::size_t probes = std::size_t{1} * sample_.queries.blocks() * signature.heads;
    allocate_descriptors_and_weights();
    sample_.variances = memory().allocate_array<float>(signature.key_heads);
    sample_.probes = allocate_tensors(backend_, signature.dtype, probe_extent())[0];
    if (!problem_.dense_keys.empty()) sample_.dense_lses = memory().allocate_array<float>(probes);
    sample_.rankings = memory().allocate_array<sparse::Ranking>(probes);
    sample_.sampled_priorities = memory().allocate_array<std::uint32_t>(sparse::kThresholdSamples + probes);
    sample_.threshold = memory().allocate_array<std::uint32_t>(1);
  }

  /// They share their memory, since the weights are written once the rows are in order.
  void allocate_descriptors_and_weights() {
    const std::size_t batch_probes =
        std::size_t{1} * shape_.key_heads * sample_.group_heads() * shape_.query_blocks;
    const std::size_t bytes = std::max(weight_bytes(sample_), batch_probes * probe_weight_bytes(sample_));
    weighed_at_once_ = bytes / probe_weight_bytes(sample_);
    void* const shared = memory().allocate(bytes);
    sample_.queries.descriptors = static_cast<sparse::Descriptor*>(shared);
    sample_.keys.descriptors = sample_.queries.descriptors + sample_.queries.all_rows();
    sample_.weights = static_cast<sparse::BlockWeights*>(shared);
  }

  void allocate_order(sparse::Grouping& side) {
    side.live = memory().allocate_array<int>(1);
    side.orders = memory().allocate_array<int>(side.all_rows());
    side.means = memory().allocate_array<float>(std::size_t{1} * side.heads * sparse::kMaxChannels);
    side.projections = memory().allocate_array<sparse::Projection>(side.all_rows());
  }

  void select_sample(int sample) {
    sample_index_ = sample;
    sample_.queries.rows = pieces_of(problem_.queries, &QueryOperand::q);
    sample_.queries.masks = pieces_of(problem_.queries, &QueryOperand::mask);
    sample_.keys.rows = pieces_of(problem_.keys, &KeyOperand::k);
    sample_.keys.masks = pieces_of(problem_.keys, &KeyOperand::mask);
    sample_.values = pieces_of(problem_.keys, &KeyOperand::v);
    sample_.out = pieces_of(problem_.queries, &QueryOperand::out);
    sample_.lse = pieces_of(problem_.queries, &QueryOperand::lse);
    sample_.dense_masks = pieces_of(problem_.dense_keys, &KeyOperand::mask);
  }

  template <typename Operand, typename Void>
  sparse::Pieces<Void> pieces_of(const std::vector<Operand>& operands, BasicStrided<Void> Operand::* tensor) {
    std::vector<typename sparse::Pieces<Void>::Piece> pieces;
    pieces.reserve(operands.size());
    int first_row = 0;
    for (const Operand& operand : operands) {
      pieces.push_back({(operand.*tensor).from_site({.sample = sample_index_}), first_row});
      first_row += operand.extent.rows;
    }
    return {pieces, memory()};
  }

  [[nodiscard]] Extent probe_extent() const {
    return {1, sample_.queries.blocks(), sample_.queries.heads, sample_.signature.head_dim};
  }

  Memory& memory() { return backend_.memory(); }

  Backend& backend_;
  const SparseProblem& problem_;
  sparse::Sample sample_;
  BatchShape shape_;
  std::size_t weighed_at_once_ = 0;  ///< How many probes' weights there is room for.
  int sample_index_ = 0;
};

}  // namespace

void run_sparse_stages(Backend& backend, const SparseProblem& problem, BatchShape batches) {
  attend_exactly(backend, problem, problem.dense_queries);
  if (problem.queries.empty() || problem.keys.empty())
    return attend_exactly(backend, problem, problem.queries);
  SparseAttention attention(backend, problem, batches);
  for (int sample = 0; sample < problem.signature.samples; ++sample) attention.run(sample);
}

}  // namespace braid
