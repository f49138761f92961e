// Prepares the queries in shared memory, in place. A warp takes every eighth row, from `first_row` on.
#pragma once

#include "cuda/rowwise/transform.cuh"
#include "cuda/sm90/shared.cuh"

namespace braid::sm90 {

/// A lane's channels in its warp's rows. Those rows share a swizzle, so the channels are at the same place in
/// each.
template <typename Config>
class QueryRows {
 public:
  static constexpr int kSlots = Config::kChannels / 64;
  using Lane = cuda::LaneTransform<kSlots>;
  using Row = cuda::Pairs<kSlots>;

  __device__ QueryRows(Shared<Config>& shared, const Lane& lane, int first_row) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      firsts_[slot] = &shared.queries.at(first_row, lane.channels(slot).x);
      seconds_[slot] = &shared.queries.at(first_row, lane.channels(slot).y);
    }
  }

  [[nodiscard]] __device__ Row load(int index) const {
    Row row;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      row.slots[slot] = {static_cast<float>(firsts_[slot][index * kRowDistance]),
                         static_cast<float>(seconds_[slot][index * kRowDistance])};
    }
    return row;
  }

  __device__ void store(int index, const Row& row) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      firsts_[slot][index * kRowDistance] = Element(row.slots[slot].x);
      seconds_[slot][index * kRowDistance] = Element(row.slots[slot].y);
    }
  }

  __device__ void advance(int rows) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      firsts_[slot] += rows * kRowDistance;
      seconds_[slot] += rows * kRowDistance;
    }
  }

 private:
  static constexpr int kRowDistance = kSwizzleRows * kBoxChannels;
  using Element = typename Config::Element;

  Element* firsts_[kSlots];
  Element* seconds_[kSlots];
};

/// The piece's norm and RoPE, kRows rows at a time.
template <typename Config, int kRows>
class QueryTransform {
 public:
  __device__ QueryTransform(const Params& params, Shared<Config>& shared, const Assignment& assignment,
                            int first_row)
      : facts_(assignment.facts),
        tile_(assignment.tile),
        lane_(facts_.transform, params.head_dim),
        weight_(lane_.load_weight(tile_.head)),
        bias_(lane_.load_bias(tile_.head)),
        row_(tile_.rows.begin + first_row),
        rows_(shared, lane_, first_row) {
    Lane::scale(weight_, params.query_sign);
    Lane::scale(bias_, params.query_sign);
  }

  __device__ void run() {
    cuda::visit_table_type(facts_.transform.cos.dtype, [&]<typename Table>(Table) {
      cuda::AngleReader<Table, Rows::kSlots> reader(facts_.transform, {tile_.sample, row_, tile_.head},
                                                    kSwizzleRows);
#pragma unroll 1
      for (; exists(0); row_ = row_at(kRows), rows_.advance(kRows)) transform_rows(reader);
    });
  }

 private:
  using Rows = QueryRows<Config>;
  using Lane = typename Rows::Lane;
  using Row = typename Rows::Row;

  template <typename Reader>
  __device__ void transform_rows(Reader& reader) {
    // The angles come from furthest away, so they are asked for first.
    Row angles[kRows];
    Row rows[kRows];
#pragma unroll
    for (int index = 0; index < kRows; ++index) {
      angles[index] = reader.next(exists(index));
      rows[index] = rows_.load(index);
    }
    Moments moments[kRows];
    measure(rows, moments);
#pragma unroll
    for (int index = 0; index < kRows; ++index) {
      Lane::normalize(rows[index], moments[index], weight_, bias_);
      Lane::rotate(rows[index], angles[index]);
      rows_.store(index, rows[index]);
    }
  }

  __device__ void measure(const Row (&rows)[kRows], Moments (&moments)[kRows]) const {
    if (facts_.transform.scope == NormScope::kHead) {
      lane_.measure(rows, moments);
    } else if (facts_.transform.scope == NormScope::kAllHeads) {
#pragma unroll
      for (int index = 0; index < kRows; ++index) {
        if (exists(index)) moments[index] = facts_.moments[tile_.sample * facts_.rows + row_at(index)];
      }
    }
  }

  [[nodiscard]] __device__ int row_at(int index) const { return row_ + index * kSwizzleRows; }
  [[nodiscard]] __device__ bool exists(int index) const { return row_at(index) < tile_.rows.end; }

  const QueryFacts& facts_;
  const plan::Tile& tile_;
  Lane lane_;
  Row weight_;
  Row bias_;
  int row_;  ///< In the piece.
  Rows rows_;
};

/// Turns the queries back by the shift of their leg. This is a pass of its own, since the shift may pair the
/// channels otherwise than the piece's RoPE does.
template <typename Config>
__device__ void undo_shift(const Params& params, Shared<Config>& shared, const Assignment& assignment,
                           int first_row) {
  using Rows = QueryRows<Config>;
  constexpr int kRows = 4;
  const typename Rows::Lane lane(params.plan.legs[assignment.leg].shift, params.head_dim);
  typename Rows::Row angles = lane.load_angles({assignment.tile.sample, 0, assignment.key_head});
#pragma unroll
  for (float2& angle : angles.slots) angle.y = -angle.y;

  Rows rows(shared, lane, first_row);
#pragma unroll 1
  for (int done = 0; done < kTileRows / kSwizzleRows; done += kRows, rows.advance(kRows)) {
    typename Rows::Row loaded[kRows];
#pragma unroll
    for (int index = 0; index < kRows; ++index) loaded[index] = rows.load(index);
#pragma unroll
    for (int index = 0; index < kRows; ++index) {
      Rows::Lane::rotate(loaded[index], angles);
      rows.store(index, loaded[index]);
    }
  }
}

__device__ __forceinline__ bool need_transform(const Params& params, const QueryFacts& facts) {
  return cuda::any_lane(!facts.transform.is_identity()) || params.query_sign != 1;
}

__device__ __forceinline__ bool is_shifted(const Params& params, const Assignment& assignment) {
  return cuda::any_lane(!params.plan.legs[assignment.leg].shift.is_identity());
}

__device__ __forceinline__ bool queries_need_preparing(const Params& params, const Assignment& assignment) {
  return need_transform(params, assignment.facts) || is_shifted(params, assignment) ||
         cuda::any_lane((plan::Bits::first(kTileRows) - assignment.live).any());
}

template <int kRows, typename Config>
__device__ void prepare_queries(const Params& params, Shared<Config>& shared, const Assignment& assignment,
                                int first_row) {
  if (need_transform(params, assignment.facts)) {
    QueryTransform<Config, kRows>(params, shared, assignment, first_row).run();
  }
  __syncwarp();
  if (is_shifted(params, assignment)) undo_shift(params, shared, assignment, first_row);
  __syncwarp();

  // A warp's rows move their references together, so what a hidden row held could change how others round.
  const plan::Bits own = plan::Bits::generate([&](int /*word*/) { return 0x01010101U << first_row; });
  shared.queries.clear_rows(own - assignment.live);
}

}  // namespace braid::sm90
