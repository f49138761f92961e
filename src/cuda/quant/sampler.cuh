// Draws a stratified sample of one head's visible keys, or of the queries that share it.
#pragma once

#include <functional>

#include "cuda/quant/piece.cuh"
#include "cuda/tile/thread_group.cuh"

namespace braid::quant {

/// A whole thread block of kWarps shares one of these, and calls `draw` together.
template <int kWarps, int kDraws>
class Sampler {
 public:
  /// Returns whether any row is visible.
  __device__ bool draw(const Rows& rows, Site head) {
    const int run_rows = ceil_div(rows.count, kThreads);
    const auto thread = static_cast<int>(threadIdx.x);
    const int own = count_seen(rows, head, thread * run_rows, min((thread + 1) * run_rows, rows.count));
    int seen = 0;
    seen_before_[thread] = cuda::WholeBlock<kThreads>::scan(own, seen, std::plus());
    __syncthreads();
    if (thread < kDraws && seen > 0)
      drawn_[thread] = row_of_rank(rows, head, run_rows, rank_to_draw(thread, seen));
    __syncthreads();
    return seen > 0;
  }

  /// Counted across all pieces.
  [[nodiscard]] __device__ int operator[](int index) const { return drawn_[index]; }

 private:
  static constexpr int kThreads = kWarps * cuda::kWarpSize;

  __device__ static int count_seen(const Rows& rows, Site head, int row, int end) {
    int count = 0;
    while (row < end) {
      const Piece& piece = rows.piece_of(row);
      const int stop = min(end, piece.first_row + piece.rows);
      if (!piece.mask.present() && !rows.seen.present()) {
        count += stop - row;
        row = stop;
      }
      for (; row < stop; ++row)
        count += is_seen(rows, piece, {head.sample, row - piece.first_row, head.head}) ? 1 : 0;
    }
    return count;
  }

  /// Picks a rank in each of kDraws strata. Golden-ratio offsets keep the picks out of one image column.
  __device__ static int rank_to_draw(int index, int seen) {
    constexpr std::uint32_t kGolden = 0x9E3779B9;
    return static_cast<int>((std::int64_t{index} * seen + __umulhi(index * kGolden, seen)) / kDraws);
  }

  /// Returns the visible row that has `rank` visible rows before it.
  [[nodiscard]] __device__ int row_of_rank(const Rows& rows, Site head, int run_rows, int rank) const {
    const int run = last_where(kThreads, [&](int at) { return seen_before_[at] <= rank; });
    int row = run * run_rows;
    for (int wanted = rank + 1 - seen_before_[run]; wanted > 0;) {
      const int end = row + wanted;
      wanted -= count_seen(rows, head, row, end);
      row = end;
    }
    return row - 1;
  }

  int seen_before_[kThreads];  ///< The visible rows before each thread's run of rows.
  int drawn_[kDraws];
};

}  // namespace braid::quant
