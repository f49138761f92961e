#include "core/verify.h"

#include <algorithm>
#include <vector>

#include "core/check.h"
#include "core/device.h"

namespace braid::verify {
namespace {

/// With leading axes of length 1, up to [B,S,H,D].
template <typename Void>
BasicView<Void> with_four_axes(const BasicView<Void>& view, const Argument& argument) {
  check_view(view, argument);
  BasicView<Void> full{view.data, view.dtype, kMaxRank, {1, 1, 1, 1}};
  std::copy_n(view.shape.begin(), view.rank, full.shape.end() - view.rank);
  std::copy_n(view.strides.begin(), view.rank, full.strides.end() - view.rank);
  const auto [samples, rows, heads, channels] = full.shape;
  if (std::max({samples, rows, heads, channels}) > kMaxSites || samples * rows > kMaxSites ||
      samples * rows * heads > kMaxSites) {
    throw wrong_shape(argument, view, "the last axis, and all others together, may have at most ", kMaxSites,
                      " entries");
  }
  return full;
}

CheckedResult lower_result(const MutableView& result) {
  check_floating(result, {"result"});
  const MutableView full = with_four_axes(result, {"result"});
  return {strided(full), extent_of(full)};
}

Input lower_list(const TensorView& list) {
  return {.data = list.data, .dtype = list.dtype, .row_stride = list.strides[0]};
}

}  // namespace

void require(const Requirement* requirement, const TensorView& verdicts, const TensorView& values,
             const MutableView& result, const Context& context) {
  const Argument argument{requirement->argument};
  const int count = extent_of(with_four_axes(values, argument)).channels;
  check_index(values, argument);
  check_matches(values, argument, values.dtype, {count});
  check_matches(verdicts, argument, DType::kBool, {count});
  const ValueCheck check{.requirement = requirement,
                         .values = lower_list(values),
                         .extent = list_extent(count),
                         .verdicts = lower_list(verdicts)};
  const CheckedResult target = lower_result(result);
  const auto backend = open_backend(context);
  backend->check_before({&check, 1});
  backend->check_after({&check, 1}, {&target, 1});
}

void fill_nan_if(const TensorView& condition, std::span<const MutableView> results, const Context& context) {
  check_matches(with_four_axes(condition, {"condition"}), {"condition"}, DType::kBool, {1, 1, 1, 1});
  const ValueCheck check{.values = lower_list(condition), .extent = list_extent(1), .highest = 0};
  std::vector<CheckedResult> targets(results.size());
  std::ranges::transform(results, targets.begin(), lower_result);
  open_backend(context)->check_after({&check, 1}, targets);
}

void digest(std::span<const TensorView> tensors, const MutableView& sums, const Context& context) {
  check_matches(sums, {"sums"}, DType::kInt64, {std::ssize(tensors)});
  if (tensors.empty()) return;
  std::vector<Digest> jobs;
  for (const TensorView& tensor : tensors) {
    if (tensor.dtype != DType::kBool) check_index(tensor, {"tensor"});
    const TensorView full = with_four_axes(tensor, {"tensor"});
    jobs.push_back({strided(full), extent_of(full), static_cast<std::uint64_t*>(sums.data) + jobs.size()});
  }
  const auto backend = open_backend(context);
  backend->clear(sums.data, jobs.size() * sizeof(std::uint64_t));
  backend->digest(jobs);
}

}  // namespace braid::verify
