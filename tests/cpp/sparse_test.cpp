// What sparse attention's results do not show: the share that it keeps, its batches and its memory.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <utility>
#include <vector>

#include "braid/braid.h"
#include "core/attention.h"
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
