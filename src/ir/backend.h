// The interface that the CPU and the GPU back ends implement.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>

#include "ir/activation.h"
#include "ir/backward.h"
#include "ir/digest.h"
#include "ir/operands.h"
#include "ir/pack.h"
#include "ir/query_terms.h"
#include "ir/sparse.h"

namespace braid {

/// What 8 bits cost beyond exact attention, in units of the time that they save on one (query, key) pair.
/// Queries and keys count once for each head.
struct EightBitCosts {
  double per_call;
  double per_query;
  double per_key;
};

/// A device, for the duration of one call. Every back end runs every signature with Precision::kExact.
///
/// The row-wise operations take any layout. For `attend` and `attend_backward`, the core guarantees that each
/// non-empty Q, K, V, O, dK, dV, dO and dQ accumulator passes `addresses_directly`, and that their rows may
/// be read or written up to the next multiple of `channel_multiple`. In inputs, that padding holds zeros.
/// Extents and signatures do not count it.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] virtual std::string describe(Pass pass, const Signature& signature) const = 0;

  /// Absent if there is no 8-bit kernel.
  [[nodiscard]] virtual std::optional<EightBitCosts> eight_bit_costs(const Signature& /*signature*/) const {
    return std::nullopt;
  }

  /// Whether `attend` can use a tensor of this layout without a copy.
  [[nodiscard]] virtual bool addresses_directly(const Input& tensor) const = 0;

  /// The attention kernels move this many channels at a time.
  [[nodiscard]] virtual int channel_multiple() const = 0;

  /// Whether `attend` applies the queries' transforms and the keys' shifts. If not, it is given none.
  [[nodiscard]] virtual bool prepares_queries(const Signature& signature) const = 0;

  /// Whether `attend_backward` reads keys after it has begun to write their gradient.
  [[nodiscard]] virtual bool rereads_keys(const Signature& signature) const = 0;

  /// The dtype that queries in `dtype` are rounded to after their transform, before Q K^T.
  [[nodiscard]] virtual DType working_dtype(DType dtype) const = 0;

  /// The size of the carry between the forward rounds of this many queries.
  [[nodiscard]] virtual std::size_t carry_bytes(const Signature& signature, int rows) const = 0;

  /// The most that `attend` allocates for each key of each head, to copy it for this many queries.
  [[nodiscard]] virtual std::size_t key_copy_bytes(const Signature& /*signature*/, int /*queries*/) const {
    return 0;
  }

  virtual Memory& memory() = 0;
  virtual void clear(void* memory, std::size_t bytes) = 0;

  /// Runs before anything is written. Throws InvalidArgument for a bad value, if the host can read it.
  virtual void check_before(std::span<const ValueCheck> checks) = 0;

  /// Runs after the results are written. If a check fails, it fills them with NaN and records a device error.
  virtual void check_after(std::span<const ValueCheck> checks, std::span<const CheckedResult> results) = 0;

  virtual void digest(std::span<const Digest> jobs) = 0;
  virtual void rewrite(std::span<const Rewrite> jobs) = 0;
  virtual void attend(const Forward& problem) = 0;
  virtual void merge(const Merge& job) = 0;

  // The stages of sparse attention, in order. Their tensors have the layouts that `attend` is guaranteed.

  /// Orders the queries and the keys of every head, and makes the probes.
  virtual void regroup(const sparse::Sample& sample) = 0;

  /// Scores the probes that are to be `weighed` against all keys, and ranks them.
  virtual void weigh_blocks(const sparse::Sample& sample) = 0;

  /// All probes must have been weighed.
  virtual void find_threshold(const sparse::Sample& sample) = 0;

  /// Copies keys and values into their order, and summarises each part.
  virtual void summarize(const sparse::Sample& sample, const sparse::KeyBatch& batch) = 0;

  /// Copies queries into their order, writes their lists, and fits the summaries to their probes.
  virtual void fit_summaries(const sparse::Sample& sample, const sparse::QueryBatch& batch) = 0;

  /// Merges the batch's two partial results into the rows of the output.
  virtual void combine(const sparse::Sample& sample, const sparse::QueryBatch& batch) = 0;

  /// Runs up to kMaxChain jobs that share an index. The source of each later one is the `out` of the one
  /// before, and it has a norm. A bad index makes its row NaN and records a device error.
  virtual void modulate(std::span<const Modulation> chain) = 0;

  virtual void activate(const Activate& job) = 0;

  // The jobs share a dtype, and none is empty.
  virtual void pack(std::span<const PackJob> jobs) = 0;
  virtual void unpack(std::span<const PackJob> jobs) = 0;

  virtual void find_large_lses(const LargeLseScan& job) = 0;

  /// The problem has samples and key heads, but perhaps no rows.
  virtual void attend_backward(const Backward& problem) = 0;

  // These must write the gradients of weights and tables even if a job has no rows. Jobs run in order.
  virtual void rewrite_backward(std::span<const RewriteBackward> jobs) = 0;
  virtual void merge_backward(const MergeBackward& job) = 0;
  virtual void modulate_backward(const ModulationBackward& job) = 0;
};

}  // namespace braid
