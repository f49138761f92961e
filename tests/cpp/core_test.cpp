// The core gives a strict back end only layouts that it can address, and the results match the CPU's.
#include <gtest/gtest.h>

#include <deque>
#include <ostream>

#include "core/attention.h"
#include "reference.h"
#include "strict_backend.h"

namespace braid {
namespace {

constexpr int kSamples = 2;
constexpr int kHeads = 4;
constexpr int kKeyHeads = 2;

struct Layout {
  int head_dim = 0;
  int value_dim = 0;
  int margin = 0;  ///< Channels in front of each row that are not part of the tensor.
};

std::ostream& operator<<(std::ostream& stream, const Layout& layout) {
  return stream << "d" << layout.head_dim << "_dv" << layout.value_dim << "_margin" << layout.margin;
}

/// Two examples that are built alike hold the same numbers, in outputs and margins too.
class Example {
 public:
  explicit Example(Layout layout) : layout_(layout) {}

  Problem problem;
  AttentionGradients gradients;

  MutableView tensor(std::initializer_list<std::int64_t> shape, int margin = 0) {
    MutableView view = MutableView::contiguous(nullptr, DType::kFloat32, shape);
    const std::int64_t channels = view.shape[view.rank - 1];
    for (int axis = 0; axis + 1 < view.rank; ++axis)
      view.strides[axis] = view.strides[axis] / channels * (margin + channels);
    const std::int64_t size = view.shape[0] * view.strides[0];
    view.data = tensors_.emplace_back(test::normal(size, 1, random_)).data() + margin;
    return view;
  }

  MutableView like_keys(int rows, int heads = kKeyHeads) {
    return tensor({kSamples, rows, heads, layout_.head_dim}, layout_.margin);
  }

  MutableView like_values(int rows, int heads = kKeyHeads) {
    return tensor({kSamples, rows, heads, layout_.value_dim}, layout_.margin);
  }

  Rope rope(int rows) { return {tensor({rows, layout_.head_dim / 2}), tensor({rows, layout_.head_dim / 2})}; }
  Transform transform(int rows) { return {Norm{.weight = tensor({layout_.head_dim})}, rope(rows)}; }

  QueryPiece& add_queries(int rows) {
    gradients.queries.push_back({.out = like_values(rows, kHeads), .q = like_keys(rows, kHeads)});
    problem.queries.push_back({.q = like_keys(rows, kHeads),
                               .out = like_values(rows, kHeads),
                               .lse = tensor({kSamples, kHeads, rows})});
    return problem.queries.back();
  }

  KeyPiece& add_keys(int rows) {
    gradients.keys.emplace_back(KeyGradients{like_keys(rows), like_values(rows)});
    problem.keys.push_back({.k = like_keys(rows), .v = like_values(rows)});
    return problem.keys.back();
  }

  void run_on(Backend& backend) const {
    attention_on(backend, problem);
    attention_backward_on(backend, problem, gradients);
  }

  void run_on_the_cpu() const {
    const Context context;
    run_on(*cpu::open_backend(context, cpu::usable_kernels().front()));
  }

  /// The only piece of queries, and one piece of keys.
  [[nodiscard]] Problem problem_of(int round) const { return {problem.queries, {problem.keys[round]}}; }
  [[nodiscard]] AttentionGradients gradients_of(int round) const {
    return {gradients.queries, {gradients.keys[round]}};
  }

  void expect_near(const Example& other) const {
    for (std::size_t index = 0; index < tensors_.size(); ++index) {
      const std::vector<double> want(other.tensors_[index].begin(), other.tensors_[index].end());
      EXPECT_LT(test::relative_error(tensors_[index], want), 1e-5) << "tensor " << index;
    }
  }

 private:
  Layout layout_;
  std::mt19937 random_{0};
  std::deque<std::vector<float>> tensors_;
};

class EachLayout : public testing::TestWithParam<Layout> {
 protected:
  template <typename Build>
  void expect_the_results_of_the_cpu(Build build) {
    build(got_);
    build(want_);
    got_.run_on(strict_);
    want_.run_on_the_cpu();
    got_.expect_near(want_);
  }

  test::StrictBackend strict_;
  Example got_{GetParam()};
  Example want_{GetParam()};
};

TEST_P(EachLayout, ServesAttentionWithoutTransforms) {
  expect_the_results_of_the_cpu([](Example& example) {
    for (const int rows : {5, 33}) {
      example.add_queries(rows);
      example.add_keys(rows + 2);
    }
  });
}

TEST_P(EachLayout, ServesTransformsAndShifts) {
  expect_the_results_of_the_cpu([](Example& example) {
    example.add_queries(21).transform = example.transform(21);
    example.gradients.queries[0].norm.weight = example.tensor({GetParam().head_dim});
    example.add_keys(9).transform = example.transform(9);
    example.add_keys(7).shift = example.rope(1);
    KeyPiece& both = example.add_keys(11);
    both.transform = example.transform(11);
    both.shift = example.rope(1);
    example.add_keys(3).transform = example.transform(3);
    example.gradients.keys.back().reset();
  });
}

TEST_P(EachLayout, ServesKeptPieces) {
  expect_the_results_of_the_cpu([](Example& example) {
    example.add_queries(6);
    example.add_keys(9).transform = example.transform(9);
    example.add_keys(9).shift = example.rope(1);
    for (KeyPiece& piece : example.problem.keys) piece.kept = {example.like_keys(9), example.like_values(9)};
  });
}

TEST_P(EachLayout, ServesAnAdditiveMask) {
  expect_the_results_of_the_cpu([](Example& example) {
    example.add_queries(5);
    example.add_queries(12);
    example.add_keys(19);
    example.problem.dense_mask = example.tensor({kSamples, 1, 17, 19});
    example.gradients.dense_mask = example.tensor({kSamples, 1, 17, 19});
  });
}

TEST_P(EachLayout, ServesTangents) {
  const auto run = [](Example& example, Backend& backend) {
    example.add_queries(21).transform = example.transform(21);
    example.add_keys(9).transform = example.transform(9);
    example.add_keys(7).shift = example.rope(1);
    example.problem.dense_mask = example.tensor({1, kHeads, 21, 16});
    const AttentionTangents tangents{
        .queries = {{example.like_keys(21, kHeads), example.like_values(21, kHeads),
                     example.tensor({kSamples, kHeads, 21})}},
        .keys = {{.k = example.like_keys(9)}, {.v = example.like_values(7)}},
        .dense_mask = example.tensor({1, kHeads, 21, 16})};
    attention_jvp_on(backend, example.problem, tangents);
  };
  const Context context;
  run(got_, strict_);
  run(want_, *cpu::open_backend(context, cpu::usable_kernels().back()));
  got_.expect_near(want_);
}

TEST_P(EachLayout, ServesSparseAttention) {
  for (Example* example : {&got_, &want_}) {
    example->add_queries(9).dense = {0, 9};
    example->add_queries(140).transform = example->transform(140);
    example->add_keys(9).shift = example->rope(1);
    example->add_keys(sparse::kMinKeys).dense = {100, 120};
    example->problem.sparse = 0.02;
  }
  const Context context;
  attention_on(strict_, got_.problem);
  attention_on(*cpu::open_backend(context, cpu::usable_kernels().front()), want_.problem);
  got_.expect_near(want_);
}

TEST_P(EachLayout, ServesRounds) {
  constexpr int kRounds = 3;
  constexpr int kRows = 21;
  for (Example* example : {&got_, &want_}) {
    example->add_queries(kRows).transform = example->transform(kRows);
    for (int round = 0; round < kRounds; ++round) example->add_keys(10 + round);
  }
  const auto [head_dim, value_dim, margin] = GetParam();
  const Signature signature{DType::kFloat32, kSamples, kHeads, kKeyHeads, head_dim, value_dim};
  const auto nth = [](int round, void* carry) { return Round{carry, round == 0, round + 1 == kRounds}; };

  void* carry = strict_.memory().allocate(strict_.carry_bytes(signature, kRows));
  for (int round = 0; round < kRounds; ++round) {
    got_.expect_near(want_);  // Only the last round writes results.
    attention_on(strict_, got_.problem_of(round), nth(round, carry));
  }
  carry = strict_.memory().allocate(query_sums_bytes(strict_, {kSamples, kRows, kHeads, head_dim}));
  for (int round = 0; round < kRounds; ++round)
    attention_backward_on(strict_, got_.problem_of(round), got_.gradients_of(round), nth(round, carry));
  want_.run_on_the_cpu();
  got_.expect_near(want_);
}

INSTANTIATE_TEST_SUITE_P(, EachLayout,
                         testing::Values(Layout{16, 16}, Layout{16, 16, 1}, Layout{7, 7}, Layout{20, 12, 4},
                                         Layout{8, 43}, Layout{42, 8}, Layout{8, 40}),
                         testing::PrintToStringParamName());

TEST(Core, CopiesNothingThatTheKernelCanAddress) {
  Example example({16, 24, 4});
  example.add_queries(5);
  example.add_keys(7);
  test::StrictBackend backend;
  example.run_on(backend);
  EXPECT_EQ(backend.memory().allocations(), 1);  // The sums for q.
  EXPECT_EQ(backend.clears, 0);
  EXPECT_EQ(backend.rewrites, 0);
}

TEST(Core, RefusesDerivativesOfAMaskThatItCannotGive) {
  Example example({8, 8});
  example.add_queries(5);
  example.add_keys(7);
  const MutableView mask = example.tensor({1, kHeads, 5, 7});
  test::StrictBackend backend;
  const auto backward = [&] { attention_backward_on(backend, example.problem, example.gradients); };
  const AttentionTangents tangents{{{.out = example.like_values(5, kHeads)}}, {{}}, mask};
  EXPECT_THROW(attention_jvp_on(backend, example.problem, tangents), InvalidArgument);

  example.gradients.dense_mask = example.tensor({1, kHeads, 5, 7}, 1);
  EXPECT_THROW(backward(), InvalidArgument);  // There is no mask.
  example.problem.dense_mask = mask;
  EXPECT_THROW(backward(), InvalidArgument);  // Its rows have gaps.
  example.gradients.dense_mask = example.tensor({1, kHeads, 5, 7});
  example.gradients.deterministic = true;
  EXPECT_THROW(backward(), Unsupported);  // The samples share it.
}

TEST(Core, TransformsAndPadsAllInputsInOnePass) {
  Example example({20, 24});
  for (const int rows : {5, 9}) {
    example.add_queries(rows).transform = example.transform(rows);
    example.add_keys(rows).transform = example.transform(rows);
  }
  test::StrictBackend backend;
  attention_on(backend, example.problem);
  EXPECT_EQ(backend.memory().allocations(), 1);
  EXPECT_EQ(backend.clears, 1);
  EXPECT_EQ(backend.rewrites, 1);
}

}  // namespace
}  // namespace braid
