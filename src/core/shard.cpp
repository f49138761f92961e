#include "core/shard.h"

#include <algorithm>
#include <array>

#include "common/message.h"
#include "core/attention.h"
#include "core/device.h"
#include "core/lower.h"

namespace braid::shard {
namespace {

void check_round(const Problem& problem, const Round& round) {
  if (!round.is_only() && (problem.queries.size() != 1 || problem.dense_mask || problem.segments))
    throw Unsupported("round: takes one piece of queries, and neither a dense mask nor segments");
}

bool hides_nothing(const plan::Ranges& mask) {
  if (mask.query_count() == 0 || mask.key_count() == 0) return true;
  return mask.bands().size() == 2 &&
         std::ranges::equal(mask.ranges(), std::array{plan::Range{0, mask.key_count()}});
}

/// `is_packing` says which end of each rewrite the tensor is.
std::vector<Parcel> lower_cargo(std::span<const Cargo> cargo, bool is_packing) {
  std::vector<Parcel> parcels;
  for (const auto& [tensor, transform, coding, routes] : cargo) {
    const Extent extent = check_activations(tensor, {"cargo"});
    check_like(tensor, {"cargo"}, cargo[0].tensor.dtype, extent);
    if (extent.elements() == 0) continue;
    if (routes.empty() || routes.front().first_head != 0 || routes.back().end_head != extent.heads)
      throw InvalidArgument(message("routes: must cover all ", extent.heads, " heads"));
    parcels.push_back({{.extent = extent,
                        .source = is_packing ? strided(tensor).as_input() : Input{},
                        .transform = lower_transform(transform, extent, "norm", {"cargo"}),
                        .target = is_packing ? Output{} : strided(tensor)},
                       HeadFormat::of(coding, tensor.dtype, extent.channels),
                       routes});
  }
  return parcels;
}

}  // namespace

void check(const Problem& problem, const Context& context) {
  const auto backend = open_backend(context);
  check_precision(*backend, lower_problem(problem).forward);
}

void localize_masks(Problem& problem, const Placement& placement) {
  std::vector<plan::Ranges> masks;
  masks.reserve(problem.ranges.size());
  for (const RangeMask& mask : problem.ranges)
    masks.push_back(decode_mask(mask, placement.query_count, placement.key_count));
  if (masks.empty()) {
    masks.emplace_back(placement.key_count)
        .append(placement.query_count, std::array{plan::Range{0, placement.key_count}});
  }
  for (plan::Ranges& mask : masks)
    mask = plan::excerpt(mask, problem.causal, placement.queries, placement.keys);

  problem.causal = false;
  problem.ranges.clear();
  if (std::ranges::all_of(masks, hides_nothing)) return;
  for (const plan::Ranges& mask : masks) problem.ranges.push_back(RangeMask::from_table(mask.encode()));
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

void pack(std::span<const Cargo> cargo, const Context& context) {
  open_backend(context)->pack(lower_cargo(cargo, true));
}

void unpack(std::span<const Cargo> cargo, const Context& context) {
  open_backend(context)->unpack(lower_cargo(cargo, false));
}

}  // namespace braid::shard
