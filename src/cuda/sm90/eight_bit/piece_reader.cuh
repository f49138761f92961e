// Reads one head of a piece, for a warp that holds a row at a time.
#pragma once

#include "cuda/rowwise/transform.cuh"
#include "cuda/sm90/eight_bit/params.h"

namespace braid::sm90::eight_bit {

inline constexpr int kSlots = kChannels / (2 * cuda::kWarpSize);
using Row = cuda::Pairs<kSlots>;
using Lane = cuda::LaneTransform<kSlots>;

/// Whether the row exists, and some query may see it.
__device__ __forceinline__ bool is_seen(const PrepassParams& params, const Piece& piece, Site site) {
  return site.row < piece.rows && is_live(piece.mask, site) &&
         is_live(params.seen_keys, {site.sample, piece.first_key + site.row, site.head});
}

/// Beyond the piece, its last row stands in.
__device__ __forceinline__ Site clamped(const Piece& piece, Site first, int rows_on) {
  return {first.sample, min(first.row + rows_on, piece.rows - 1), first.head};
}

/// A lane's `slot` is channels 2 * pair_of(slot) and the next.
template <typename Element>
__device__ __forceinline__ cuda::ElementPair<Element> read_values(const Piece& piece, Site site, int channels,
                                                                  int slot) {
  using Pair = cuda::ElementPair<Element>;
  const auto* pairs = reinterpret_cast<const Pair*>(piece.v.at<Element>(site));
  return 2 * cuda::pair_of(slot) < channels ? pairs[cuda::pair_of(slot)] : Pair{};
}

template <typename Element>
class KeyReader {
 public:
  __device__ KeyReader(const Piece& piece, int head_dim, int head)
      : piece_(piece),
        lane_(piece.transform, head_dim),
        weight_(lane_.load_weight(head)),
        bias_(lane_.load_bias(head)) {}

  [[nodiscard]] __device__ int2 channels(int slot) const { return lane_.channels(slot); }

  /// Neighbouring keys, after their norm and RoPE.
  template <int kRows>
  __device__ __forceinline__ void read(Row (&rows)[kRows], Site first) const {
    const RowTransform& transform = piece_.transform;
    if (transform.layout == RopeLayout::kInterleaved) {
#pragma unroll
      for (int index = 0; index < kRows; ++index) rows[index] = lane_.gather_pairs(head_at(first, index));
    } else {
#pragma unroll
      for (int index = 0; index < kRows; ++index) rows[index] = lane_.gather(head_at(first, index), 1);
    }
    if (transform.is_identity()) return;

    Row angles[kRows];
    cuda::visit_table_type(transform.cos.dtype, [&]<typename Table>(Table) {
      cuda::AngleReader<Table, kSlots> reader(transform, first);
#pragma unroll
      for (int index = 0; index < kRows; ++index)
        angles[index] = reader.next(first.row + index < piece_.rows);
    });
    Moments moments[kRows];
    if (transform.scope == NormScope::kHead) lane_.measure(rows, moments);
#pragma unroll
    for (int index = 0; index < kRows; ++index) {
      if (transform.scope == NormScope::kAllHeads)
        moments[index] = piece_.moments[first.sample * piece_.rows + clamped(piece_, first, index).row];
      Lane::normalize(rows[index], moments[index], weight_, bias_);
      Lane::rotate(rows[index], angles[index]);
    }
  }

 private:
  [[nodiscard]] __device__ const Element* head_at(Site first, int rows_on) const {
    return piece_.k.at<Element>(clamped(piece_, first, rows_on));
  }

  const Piece& piece_;
  Lane lane_;
  Row weight_;
  Row bias_;
};

}  // namespace braid::sm90::eight_bit
