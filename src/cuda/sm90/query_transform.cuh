// Norm and RoPE of the queries in shared memory, in place.
#pragma once

#include "cuda/rowwise/transform.cuh"
#include "cuda/sm90/shared.cuh"

namespace braid::sm90 {

template <typename Config>
__device__ bool queries_need_transform(const Params& params, const Shared<Config>& shared) {
  return !shared.query_facts.transform.is_identity() || params.query_sign != 1;
}

/// A warp transforms every eighth row of `work` from `first_row` on, kRows at a time. Those rows share a
/// swizzle, so a lane finds its channels at the same place in each.
template <int kRows, typename Config>
__device__ void transform_queries(const Params& params, Shared<Config>& shared, const plan::Work& work,
                                  int first_row) {
  using Element = typename Config::Element;
  constexpr int kSlots = Config::kChannels / 64;
  constexpr int kRowDistance = kSwizzleRows * kBoxChannels;
  using Row = cuda::Pairs<kSlots>;

  const QueryFacts& facts = shared.query_facts;
  const RowTransform& transform = facts.transform;
  const cuda::LaneTransform<kSlots> lane(transform, params.head_dim);
  Row weight = lane.load_weight(work.head);
  Row bias = lane.load_bias(work.head);
  lane.scale(weight, params.query_sign);
  lane.scale(bias, params.query_sign);

  Element* firsts[kSlots];
  Element* seconds[kSlots];
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    firsts[slot] = &shared.queries.at(first_row, lane.channels(slot).x);
    seconds[slot] = &shared.queries.at(first_row, lane.channels(slot).y);
  }

  cuda::visit_table_type(transform.cos.dtype, [&]<typename Table>(Table) {
    Site site{work.sample, work.rows.begin + first_row, work.head};
    cuda::AngleReader<Table, kSlots> reader(transform, site, kSwizzleRows);
#pragma unroll 1
    for (; site.row < work.rows.end; site.row += kRows * kSwizzleRows) {
      const auto exists = [&](int row) { return site.row + row * kSwizzleRows < work.rows.end; };

      // The angles come from furthest away, so they are asked for first.
      Row angles[kRows];
      Row rows[kRows];
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        angles[row] = reader.next(exists(row));
#pragma unroll
        for (int slot = 0; slot < kSlots; ++slot) {
          rows[row].slots[slot] = {static_cast<float>(firsts[slot][row * kRowDistance]),
                                   static_cast<float>(seconds[slot][row * kRowDistance])};
        }
      }

      Moments moments[kRows];
      if (transform.scope == NormScope::kHead) {
        lane.measure(rows, moments);
      } else if (transform.scope == NormScope::kAllHeads) {
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          if (exists(row)) moments[row] = facts.moments[work.sample * facts.rows + site.row + row * kSwizzleRows];
        }
      }

#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        lane.normalize(rows[row], moments[row], weight, bias);
        lane.rotate(rows[row], angles[row]);
      }
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
#pragma unroll
        for (int row = 0; row < kRows; ++row, firsts[slot] += kRowDistance, seconds[slot] += kRowDistance) {
          *firsts[slot] = Element(rows[row].slots[slot].x);
          *seconds[slot] = Element(rows[row].slots[slot].y);
        }
      }
    }
  });
  ptx::fence_async_proxy();  // TMA writes here next.
}

}  // namespace braid::sm90
