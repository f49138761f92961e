// The CPU kernels with a GPU's layout requirements, to test the core's side of that contract anywhere.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <memory>
#include <numeric>
#include <vector>

#include "cpu/backend.h"
#include "ir/backward.h"
#include "ir/pack.h"

namespace braid::test {

/// Scratch memory that begins as NaN, and is checked for overruns.
class GuardedMemory : public Memory {
 public:
  ~GuardedMemory() override {
    for (const std::vector<std::byte>& block : blocks_)
      EXPECT_EQ(std::count(block.end() - kGuardBytes, block.end(), kPoison), kGuardBytes) << "an overrun";
  }

  [[nodiscard]] int allocations() const { return static_cast<int>(blocks_.size()); }

  const void* upload(const void* source, std::size_t bytes) override {
    return std::memcpy(allocate(bytes), source, bytes);
  }

 protected:
  void* obtain(std::size_t bytes) override {
    return blocks_.emplace_back(bytes + kGuardBytes, kPoison).data();
  }

 private:
  static constexpr int kGuardBytes = 1 << 16;
  static constexpr std::byte kPoison{0xFF};

  std::vector<std::vector<std::byte>> blocks_;
};

/// For fp32. Its attention really reads and writes the padding.
class StrictBackend : public Backend {
 public:
  // What the core has asked for.
  int clears = 0;
  int rewrites = 0;
  int sparse_batches = 0;
  int weighed_probes = 0;
  int listed_blocks = 0;

  [[nodiscard]] std::string describe(Pass pass, const Signature& signature) const override {
    return cpu_->describe(pass, signature);
  }

  [[nodiscard]] bool addresses_directly(const Input& tensor) const override { return is_aligned(tensor, 16); }
  [[nodiscard]] int channel_multiple() const override { return kMultiple; }
  [[nodiscard]] bool prepares_queries(const Signature& /*signature*/) const override { return false; }
  [[nodiscard]] bool rereads_keys(const Signature& /*signature*/) const override { return true; }
  [[nodiscard]] DType working_dtype(DType dtype) const override { return dtype; }

  [[nodiscard]] std::size_t carry_bytes(const Signature& signature, int rows) const override {
    return cpu_->carry_bytes(widened(signature), rows);
  }

  GuardedMemory& memory() override { return memory_; }

  void clear(void* memory, std::size_t bytes) override {
    ++clears;
    cpu_->clear(memory, bytes);
  }

  void rewrite(std::span<const Rewrite> jobs) override {
    ++rewrites;
    cpu_->rewrite(jobs);
  }

  void attend(const Forward& problem) override {
    check(problem);
    cpu_->attend(widened(problem));
  }

  void attend_backward(const Backward& problem) override {
    const Forward& forward = problem.forward;
    check(forward);
    check_output(problem.query_sums, "sums");
    for (std::size_t index = 0; index < forward.queries.size(); ++index) {
      const Extent extent = forward.signature.of_values(forward.queries[index].extent);
      check_input(forward.queries[index].out.as_input(), extent, "out");
      check_input(problem.results[index].out, extent, "gradient of out");
    }
    for (std::size_t index = 0; index < problem.keys.size(); ++index) {
      const auto& [k, v] = problem.keys[index];
      EXPECT_TRUE(!k.present() || k.data != forward.keys[index].k.data) << "keys lie in their gradient";
      check_output(k, "gradient of k");
      check_output(v, "gradient of v");
    }
    Backward wide = problem;
    wide.forward = widened(forward);
    cpu_->attend_backward(wide);
  }

  void check_before(std::span<const ValueCheck> /*checks*/) override {}
  void check_after(std::span<const ValueCheck> checks, std::span<const CheckedResult> results) override {
    cpu_->check_after(checks, results);
  }

  void regroup(const sparse::Sample& sample) override { cpu_->regroup(sample); }
  void weigh_blocks(const sparse::Sample& sample) override {
    cpu_->weigh_blocks(sample);
    weighed_probes += sample.weighed.heads * sample.weighed.blocks;
  }
  void find_threshold(const sparse::Sample& sample) override { cpu_->find_threshold(sample); }
  void summarize(const sparse::Sample& sample, const sparse::KeyBatch& batch) override {
    cpu_->summarize(sample, batch);
  }
  void fit_summaries(const sparse::Sample& sample, const sparse::QueryBatch& batch) override {
    cpu_->fit_summaries(sample, batch);
    ++sparse_batches;
    listed_blocks += std::reduce(batch.counts, batch.counts + batch.lists());
  }
  void combine(const sparse::Sample& sample, const sparse::QueryBatch& batch) override {
    cpu_->combine(sample, batch);
  }

  void digest(std::span<const Digest> jobs) override { cpu_->digest(jobs); }
  void find_large_lses(const LargeLseScan& job) override { cpu_->find_large_lses(job); }
  void merge(const Merge& job) override { cpu_->merge(job); }
  void modulate(std::span<const Modulation> chain) override { cpu_->modulate(chain); }
  void activate(const Activate& job) override { cpu_->activate(job); }
  void pack(std::span<const PackJob> jobs) override { cpu_->pack(jobs); }
  void unpack(std::span<const PackJob> jobs) override { cpu_->unpack(jobs); }
  void rewrite_backward(std::span<const RewriteBackward> jobs) override { cpu_->rewrite_backward(jobs); }
  void merge_backward(const MergeBackward& job) override { cpu_->merge_backward(job); }
  void modulate_backward(const ModulationBackward& job) override { cpu_->modulate_backward(job); }

 private:
  static constexpr int kMultiple = 8;

  static Signature widened(Signature signature) {
    signature.head_dim = round_up(signature.head_dim, kMultiple);
    signature.value_dim = round_up(signature.value_dim, kMultiple);
    return signature;
  }

  static Forward widened(Forward problem) {
    problem.signature = widened(problem.signature);
    for (QueryOperand& piece : problem.queries) piece.extent.channels = problem.signature.head_dim;
    for (KeyOperand& piece : problem.keys) piece.extent.channels = problem.signature.head_dim;
    return problem;
  }

  void check(const Forward& problem) const {
    for (const QueryOperand& piece : problem.queries) {
      EXPECT_TRUE(piece.transform.is_identity());
      check_input(piece.q, piece.extent, "q");
      check_output(piece.out, "out");
    }
    for (const KeyOperand& piece : problem.keys) {
      EXPECT_TRUE(piece.shift.is_identity());
      check_input(piece.k, piece.extent, "k");
      check_input(piece.v, problem.signature.of_values(piece.extent), "v");
    }
  }

  void check_input(const Input& tensor, const Extent& extent, const char* name) const {
    EXPECT_TRUE(addresses_directly(tensor)) << name;
    int dirty_rows = 0;
    for (int index = 0; index < extent.positions() * extent.heads; ++index) {
      const float* row = tensor.at<float>(extent.head_at(index));
      const float* end = row + round_up(extent.channels, kMultiple);
      if (std::any_of(row + extent.channels, end, [](float value) { return value != 0; })) ++dirty_rows;
    }
    EXPECT_EQ(dirty_rows, 0) << name;
  }

  void check_output(const Output& tensor, const char* name) const {
    EXPECT_TRUE(!tensor.present() || addresses_directly(tensor.as_input())) << name;
  }

  Context context_;
  std::unique_ptr<Backend> cpu_ = cpu::open_backend(context_, cpu::usable_kernels().front());
  GuardedMemory memory_;
};

}  // namespace braid::test
