#include "core/shard.h"

#include <algorithm>
#include <array>

#include "base/message.h"
#include "core/attention.h"
#include "core/device.h"
#include "core/lower.h"
#include "core/precision.h"

namespace braid::shard {
namespace {

void check_round(const Problem& problem, const Round& round) {
  if (!round.is_only() &&
      (problem.queries.size() != 1 || problem.dense_mask || problem.segments || problem.softcap > 0))
    throw Unsupported("round: takes one piece of queries, and no dense mask, segments or softcap");
}

bool hides_nothing(const Ranges& mask) {
  if (mask.query_count() == 0 || mask.key_count() == 0) return true;
  return mask.bands().size() == 2 &&
         std::ranges::equal(mask.ranges(), std::array{Range{0, mask.key_count()}});
}

/// Each tensor is its rewrite's source if `is_packing`, and otherwise its target.
std::vector<PackJob> lower_requests(std::span<const PackRequest> requests, bool is_packing) {
  std::vector<PackJob> jobs;
  for (const auto& [tensor, transform, coding, routes] : requests) {
    const Extent extent = check_activations(tensor, {"tensor"});
    check_like(tensor, {"tensor"}, requests[0].tensor.dtype, extent);
    if (extent.elements() == 0) continue;
    if (routes.empty() || routes.front().first_head != 0 || routes.back().end_head != extent.heads)
      throw InvalidArgument(message("routes: must cover all ", extent.heads, " heads"));
    jobs.push_back({{.extent = extent,
                     .source = is_packing ? strided(tensor).as_input() : Input{},
                     .transform = lower_transform(transform, extent, "norm", {"tensor"}),
                     .target = is_packing ? Output{} : strided(tensor)},
                    HeadFormat::of(coding, tensor.dtype, extent.channels),
                    routes});
  }
  return jobs;
}

}  // namespace

void check(const Problem& problem, const Context& context) {
  const auto backend = open_backend(context);
  const Forward forward = lower_problem(problem).forward;
  check_precision(*backend, forward);
  backend->check_before(value_checks(forward));
}

void localize_masks(Problem& problem, const Placement& placement) {
  if (problem.block_mask) return;
  std::vector<Ranges> masks;
  masks.reserve(problem.ranges.size());
  for (const RangeMask& mask : problem.ranges)
    masks.push_back(decode_mask(mask, placement.query_count, placement.key_count));
  if (masks.empty()) {
    masks.emplace_back(placement.key_count)
        .append(placement.query_count, std::array{Range{0, placement.key_count}});
  }
  for (Ranges& mask : masks) mask = plan::slice(mask, problem.causal, placement.queries, placement.keys);

  problem.causal = false;
  problem.ranges.clear();
  if (std::ranges::all_of(masks, hides_nothing)) return;
  for (const Ranges& mask : masks) problem.ranges.push_back(RangeMask::from_table(mask.encode()));
}

std::size_t carry_bytes(const TensorView& q, const TensorView& v, Precision precision,
                        const Context& context) {
  const Extent queries = extent_of(q);
  const Extent values = extent_of(v);
  const Signature signature{.dtype = q.dtype,
                            .samples = queries.samples,
                            .heads = queries.heads,
                            .key_heads = values.heads,
                            .head_dim = queries.channels,
                            .value_dim = values.channels,
                            .precision = precision};
  return open_backend(context)->carry_bytes(signature, queries.rows);
}

std::size_t backward_carry_bytes(const TensorView& q, const Context& context) {
  return query_sums_bytes(*open_backend(context), extent_of(q));
}

void attend(const Problem& problem, const Round& round, const Context& context) {
  check_round(problem, round);
  attention_on(*open_backend(context), problem, round);
}

void attend_backward(const Problem& problem, const AttentionGradients& gradients, const Round& round,
                     const Context& context) {
  check_round(problem, round);
  attention_backward_on(*open_backend(context), problem, gradients, round);
}

void pack(std::span<const PackRequest> requests, const Context& context) {
  open_backend(context)->pack(lower_requests(requests, true));
}

void unpack(std::span<const PackRequest> requests, const Context& context) {
  open_backend(context)->unpack(lower_requests(requests, false));
}

}  // namespace braid::shard
