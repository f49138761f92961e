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
template <typename Config, int kRows>
class QueryTransform {
 public:
  __device__ QueryTransform(const Params& params, Shared<Config>& shared, const plan::Work& work,
                            int first_row)
      : facts_(shared.query_facts),
        work_(work),
        lane_(facts_.transform, params.head_dim),
        weight_(lane_.load_weight(work.head)),
        bias_(lane_.load_bias(work.head)),
        row_(work.rows.begin + first_row) {
    Lane::scale(weight_, params.query_sign);
    Lane::scale(bias_, params.query_sign);
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      firsts_[slot] = &shared.queries.at(first_row, lane_.channels(slot).x);
      seconds_[slot] = &shared.queries.at(first_row, lane_.channels(slot).y);
    }
  }

  __device__ void run() {
    cuda::visit_table_type(facts_.transform.cos.dtype, [&]<typename Table>(Table) {
      cuda::AngleReader<Table, kSlots> reader(facts_.transform, {work_.sample, row_, work_.head},
                                              kSwizzleRows);
#pragma unroll 1
      for (; exists(0); advance()) transform_rows(reader);
    });
    ptx::fence_async_proxy();  // TMA writes here next.
  }

 private:
  static constexpr int kSlots = Config::kChannels / 64;
  static constexpr int kRowDistance = kSwizzleRows * kBoxChannels;
  using Element = typename Config::Element;
  using Lane = cuda::LaneTransform<kSlots>;
  using Row = cuda::Pairs<kSlots>;

  template <typename Reader>
  __device__ void transform_rows(Reader& reader) {
    // The angles come from furthest away, so they are asked for first.
    Row angles[kRows];
    Row rows[kRows];
#pragma unroll
    for (int index = 0; index < kRows; ++index) {
      angles[index] = reader.next(exists(index));
      rows[index] = load(index);
    }
    Moments moments[kRows];
    measure(rows, moments);
#pragma unroll
    for (int index = 0; index < kRows; ++index) {
      Lane::normalize(rows[index], moments[index], weight_, bias_);
      Lane::rotate(rows[index], angles[index]);
      store(index, rows[index]);
    }
  }

  __device__ void measure(const Row (&rows)[kRows], Moments (&moments)[kRows]) const {
    if (facts_.transform.scope == NormScope::kHead) {
      lane_.measure(rows, moments);
    } else if (facts_.transform.scope == NormScope::kAllHeads) {
#pragma unroll
      for (int index = 0; index < kRows; ++index) {
        if (exists(index)) moments[index] = facts_.moments[work_.sample * facts_.rows + row_at(index)];
      }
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

  __device__ void advance() {
    row_ = row_at(kRows);
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      firsts_[slot] += kRows * kRowDistance;
      seconds_[slot] += kRows * kRowDistance;
    }
  }

  [[nodiscard]] __device__ int row_at(int index) const { return row_ + index * kSwizzleRows; }
  [[nodiscard]] __device__ bool exists(int index) const { return row_at(index) < work_.rows.end; }

  const QueryFacts& facts_;
  const plan::Work& work_;
  Lane lane_;
  Row weight_;
  Row bias_;
  int row_;  ///< In the piece.
  Element* firsts_[kSlots];
  Element* seconds_[kSlots];
};

}  // namespace braid::sm90
