// What sparse attention's results do not show: the share that it keeps, its batches and its memory.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <random>
#include <utility>
#include <vector>

#include "braid/braid.h"
#include "core/attention.h"
#include "core/sparse.h"
#include "plan/select.h"
#include "plan/thread_group.h"
#include "reference.h"
#include "strict_backend.h"

namespace braid {
namespace {

using sparse::kBlockRows;
using sparse::kMinKeys;

class SparseCall {
 public:
  static constexpr int kDim = 8;

  SparseCall(int samples, int queries, int heads, int key_heads, double share)
      : q(test::normal(std::size_t{kDim} * samples * queries * heads, 1, random_)),
        k(test::normal(std::size_t{kDim} * samples * kMinKeys * key_heads, 1, random_)),
        v(test::normal(k.size(), 1, random_)),
        out(q.size()) {
    const auto view = [&](std::vector<float>& x, int rows, int its_heads) {
      return MutableView::contiguous(x.data(), DType::kFloat32, {samples, rows, its_heads, kDim});
    };
    problem = {.queries = {{.q = view(q, queries, heads), .out = view(out, queries, heads)}},
               .keys = {{.k = view(k, kMinKeys, key_heads), .v = view(v, kMinKeys, key_heads)}},
               .sparse = share};
  }

  std::vector<double> run(Backend& backend) {
    attention_on(backend, problem);
    return {out.begin(), out.end()};
  }

 private:
  std::mt19937 random_{0};

 public:
  std::vector<float> q;
  std::vector<float> k;
  std::vector<float> v;
  std::vector<float> out;
  Problem problem;
};

TEST(Sparse, SelectsAsASortWould) {
  std::mt19937 random(0);
  for (const std::uint32_t bits : {~0U, 0xFF0FU, 3U}) {
    std::vector<std::uint32_t> keys(500);
    for (std::uint32_t& key : keys) key = random() & bits;
    std::vector<std::uint32_t> sorted = keys;
    std::ranges::sort(sorted);
    for (const int rank : {0, 1, 250, 499}) {
      plan::RadixSelect select{};
      const auto found =
          select.find<plan::SingleThread, 32>([&](int index) { return keys[index]; }, 500, rank);
      EXPECT_EQ(found.key, sorted[rank]);
      EXPECT_EQ(found.smaller, std::ranges::lower_bound(sorted, found.key) - sorted.begin());
    }
  }
}

TEST(Sparse, KeepsItsShareOfTheBlocksEvenIfAllAreAlike) {
  constexpr int kPairs = 2 * 10 * kMinKeys / kBlockRows;
  for (const double share : {0.1, 0.6}) {
    for (const bool is_zero : {false, true}) {
      SparseCall call(1, 10 * kBlockRows, 2, 2, share);
      if (is_zero) std::ranges::fill(call.k, 0);
      test::StrictBackend backend;
      call.run(backend);
      EXPECT_NEAR(backend.listed_blocks, share * kPairs, 2);
    }
  }
}

TEST(Sparse, KeepsOneBlockInEachListAtLeast) {
  test::StrictBackend backend;
  SparseCall(1, 3 * kBlockRows, 2, 1, 1e-9).run(backend);
  EXPECT_EQ(backend.listed_blocks, 6);
}

TEST(Sparse, GivesTheSameResultInSmallBatches) {
  constexpr int kLists = 2 * 32 * 48;  // More than the threshold's sample covers.
  constexpr double kShare = 0.03;
  SparseCall call(1, 48 * kBlockRows - 5, 2 * 32, 2, kShare);
  test::StrictBackend roomy;
  const std::vector<double> want = call.run(roomy);
  EXPECT_EQ(roomy.sparse_batches, 1);
  EXPECT_NEAR(roomy.listed_blocks, kShare * kLists * kMinKeys / kBlockRows, 0.05 * roomy.listed_blocks);

  test::StrictBackend full;
  full.memory().allocate(std::size_t{256} << 20);
  call.run(full);
  EXPECT_EQ(full.sparse_batches, 4);
  EXPECT_LT(test::relative_error(call.out, want), 1e-6);
  EXPECT_LT(full.memory().obtained_bytes() - (std::size_t{256} << 20), roomy.memory().obtained_bytes());
}

TEST(Sparse, WeighsTheBlocksTwiceOnlyIfTheWeightsDoNotFit) {
  for (const auto& [heads, passes] : {std::pair{100, 1}, std::pair{1600, 2}}) {
    test::StrictBackend backend;
    SparseCall(1, 1, heads, 2, 0.03).run(backend);
    EXPECT_EQ(backend.weighed_probes, passes * heads);
    EXPECT_NEAR(backend.listed_blocks, 0.03 * heads * kMinKeys / kBlockRows, 0.1 * backend.listed_blocks);
  }
}

TEST(Sparse, ReusesOneSamplesMemoryForTheNext) {
  test::StrictBackend one;
  SparseCall(1, 200, 2, 2, 0.1).run(one);
  test::StrictBackend three;
  SparseCall(3, 200, 2, 2, 0.1).run(three);
  EXPECT_EQ(three.memory().obtained_bytes(), one.memory().obtained_bytes());
}

/// Counts the memory of calls that are too large to run. Attention copies keys as it does on Hopper.
class DryBackend final : public test::StrictBackend {
 public:
  int regroups = 0;

  test::GuardedMemory& memory() override { return memory_; }

  [[nodiscard]] std::optional<EightBitCosts> eight_bit_costs(const Signature& /*signature*/) const override {
    return EightBitCosts{};
  }
  [[nodiscard]] std::size_t key_copy_bytes(const Signature& signature, int queries) const override {
    if (signature.precision == Precision::kEightBit) return 304;
    return signature.head_dim == 72 && queries >= 2048 ? 512 : 0;
  }
  void attend(const Forward& problem) override {
    const Signature& signature = problem.signature;
    memory_.allocate(key_copy_bytes(signature, total_rows(problem.queries)) * total_rows(problem.keys) *
                     signature.key_heads * signature.samples);
  }

  void clear(void* /*memory*/, std::size_t /*bytes*/) override {}
  void rewrite(std::span<const Rewrite> /*jobs*/) override {}
  void merge(const Merge& /*job*/) override {}
  void regroup(const sparse::Sample& /*sample*/) override { ++regroups; }
  void weigh_blocks(const sparse::Sample& /*sample*/) override {}
  void find_threshold(const sparse::Sample& /*sample*/) override {}
  void summarize(const sparse::Sample& /*sample*/, const sparse::KeyBatch& /*batch*/) override {}
  void fit_summaries(const sparse::Sample& /*sample*/, const sparse::QueryBatch& /*batch*/) override {}
  void combine(const sparse::Sample& /*sample*/, const sparse::QueryBatch& /*batch*/) override {}

 private:
  class Unbacked final : public test::GuardedMemory {
   public:
    const void* upload(const void* /*source*/, std::size_t bytes) override { return allocate(bytes); }

   protected:
    void* obtain(std::size_t /*bytes*/) override { return GuardedMemory::obtain(16); }
  } memory_;
};

/// A call in bf16 whose tensors are never read.
struct DryCall {
  int samples = 1;
  int queries = 0;
  int keys = 0;
  int heads = 1;
  int key_heads = 1;
  int head_dim = 128;
  int value_dim = 128;
  int dense = 0;
  bool is_aligned = true;
  bool has_norms = false;
  Precision precision = Precision::kExact;

  void run(Backend& backend) const {
    std::uintptr_t address = is_aligned ? 0 : 2;
    const auto view = [&](int rows, int its_heads, int dim) {
      address += std::uintptr_t{1} << 44;
      return MutableView::contiguous(std::bit_cast<void*>(address), DType::kBFloat16,
                                     {samples, rows, its_heads, dim});
    };
    Problem problem{
        .queries = {{.q = view(queries, heads, head_dim), .out = view(queries, heads, value_dim)}},
        .keys = {{.k = view(keys, key_heads, head_dim), .v = view(keys, key_heads, value_dim)}},
        .sparse = 0.1};
    problem.precision = precision;
    problem.queries[0].dense = {0, std::min(dense, queries / 2)};
    problem.keys[0].dense = {0, dense};
    if (has_norms) problem.queries[0].transform.norm = problem.keys[0].transform.norm = Norm{};
    attention_on(backend, problem);
  }

  [[nodiscard]] std::size_t operand_bytes() const {
    return std::size_t{2} * samples *
           (std::size_t{1} * queries * heads * head_dim +
            std::size_t{1} * keys * key_heads * (head_dim + value_dim));
  }
};

TEST(Sparse, TakesAtMostItsOperandsAnd256MegabytesForAnyShapeAndLayout) {
  std::mt19937 random(0);
  const auto any_of = [&](std::initializer_list<int> values) {
    return values.begin()[random() % values.size()];
  };
  for (int trial = 0; trial < 300; ++trial) {
    DryCall call{.samples = any_of({1, 1, 3}),
                 .keys = any_of({9'000, 75'600, 750'000, 3'000'001}),
                 .key_heads = any_of({1, 1, 2, 5}),
                 .head_dim = any_of({4, 16, 72, 100, 128, 128}),
                 .dense = any_of({0, 0, 77, 4000}),
                 .is_aligned = any_of({0, 1}) == 1,
                 .has_norms = any_of({0, 1}) == 1,
                 .precision = any_of({0, 1}) == 1 ? Precision::kEightBit : Precision::kExact};
    call.queries = any_of({1, 5000, call.keys, call.keys});
    call.heads = call.key_heads * any_of({1, 1, call.queries == 1 ? 6000 : 3});
    call.value_dim = any_of({call.head_dim, call.head_dim, 8, 128});
    DryBackend backend;
    call.run(backend);
    constexpr std::size_t kTables = 1 << 20;
    EXPECT_LE(backend.memory().obtained_bytes(), call.operand_bytes() + kSparseSpareBytes + kTables)
        << call.samples << " x " << call.queries << " x " << call.keys << " rows, " << call.heads << " / "
        << call.key_heads << " heads of " << call.head_dim << " / " << call.value_dim << ", trial " << trial;
  }
}

TEST(Sparse, RoutesAVideoModelsCallAsAWhole) {
  for (const auto& [rows, heads] : {std::pair{32'760, 2}, {75'600, 40}, {119'056, 3}, {750'000, 2}}) {
    DryBackend backend;
    DryCall{.queries = rows,
            .keys = rows,
            .heads = heads,
            .key_heads = heads,
            .dense = 256,
            .has_norms = true,
            .precision = Precision::kEightBit}
        .run(backend);
    EXPECT_EQ(backend.regroups, 1) << rows;
  }
}

TEST(Sparse, IsExactForEqualQueriesInSlicesOfHeadsAndRows) {
  constexpr int kQueries = 151;
  constexpr int kKeys = 2 * kMinKeys + 1;
  constexpr int kDim = 5;
  std::mt19937 random(0);
  std::vector<float> q = test::normal(std::size_t{4} * kDim, 1, random);
  std::vector<float> k = test::normal(std::size_t{2} * kKeys * kDim, 1, random);
  std::vector<float> v = test::normal(k.size(), 1, random);
  std::vector<float> out(q.size() * kQueries);
  std::vector<float> lse(out.size() / kDim);
  const auto view = [&](std::vector<float>& x, int rows, int heads) {
    return MutableView::contiguous(x.data(), DType::kFloat32, {1, rows, heads, kDim});
  };
  MutableView same_rows = view(q, 1, 4);
  same_rows.shape[1] = kQueries;
  same_rows.strides[1] = 0;
  Problem problem{.queries = {{.q = same_rows, .out = view(out, kQueries, 4)}},
                  .keys = {{.k = view(k, kKeys, 2), .v = view(v, kKeys, 2)}}};
  problem.queries[0].lse = MutableView::contiguous(lse.data(), DType::kFloat32, {1, 4, kQueries});
  problem.queries[0].dense = {7, 9};
  problem.keys[0].dense = {100, 101};
  attention(problem);
  const std::vector<double> want(out.begin(), out.end());
  const std::vector<double> want_lse(lse.begin(), lse.end());

  std::ranges::fill(out, NAN);
  std::ranges::fill(lse, NAN);
  problem.sparse = 0.1;
  test::StrictBackend backend;
  attend_sparsely(backend, problem, lower_problem(problem), 0);
  EXPECT_EQ(backend.sparse_batches, 4 * 2 * 2);  // Heads, and slices of queries and of keys.
  EXPECT_LT(test::relative_error(out, want), 0x1p-8);
  EXPECT_LT(test::relative_error(lse, want_lse), 1e-4);
}

TEST(Sparse, AgreesOnEveryInstructionSet) {
  SparseCall call(1, kBlockRows, 3, 1, 0.1);
  for (std::size_t index = 0; index < call.q.size(); ++index)
    call.q[index] = call.q[index % SparseCall::kDim];
  call.problem.sparse = 1;
  const Context context;
  const std::vector<double> exact = call.run(*cpu::open_backend(context, cpu::usable_kernels().front()));
  call.problem.sparse = 0.1;  // Summaries are exact for equal queries, but for their LSEs' rounding.
  for (const cpu::PanelKernel& kernel : cpu::usable_kernels()) {
    call.run(*cpu::open_backend(context, kernel));
    EXPECT_LT(test::relative_error(call.out, exact), 0x1p-9) << kernel.isa;
  }
}

TEST(Sparse, RefusesBadArguments) {
  SparseCall call(1, 4, 1, 1, 0);
  EXPECT_THROW(attention(call.problem), InvalidArgument);
  call.problem.sparse = 0.1;
  EXPECT_THROW(attention_backward(call.problem, {}), Unsupported);
  for (const DenseRows rows : {DenseRows{-1, 2}, DenseRows{3, 2}, DenseRows{0, 5}}) {
    call.problem.queries[0].dense = rows;
    EXPECT_THROW(attention(call.problem), InvalidArgument);
  }
}

}  // namespace
}  // namespace braid
