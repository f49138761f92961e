// A dense mask, read in the layout of a warp's transposed scores.
#pragma once

#include "cuda/mask.cuh"
#include "cuda/sm90/backward/shared.cuh"

namespace braid::sm90::backward {

/// Eight lanes read neighbouring keys. For a dead key, and beyond the step, nothing is read.
__device__ __forceinline__ void add_biases(Scores& scores, const Input& mask, const Assignment& assignment,
                                           int first_row, const StepNote& note) {
  const plan::Tile& tile = assignment.tile;
  visit_mask_type(mask.dtype, [&]<typename Entry>(Entry) {
#pragma unroll
    for (int row = 0; row < cuda::kLaneRows; ++row) {
      const int key = first_row + cuda::warp_row(row);
      const int first = Scores::first_column();
      const int queries = assignment.live.has(key) ? note.queries - first : 0;
      const Entry* next = mask.at<Entry>({tile.sample, tile.first_query + key, note.head}) +
                          (note.first_query + first) * mask.channel_stride;
#pragma unroll
      for (int index = 0; index < Scores::kPerRow; ++index) {
        const int offset = Scores::column_offset(index);
        scores.at(row, index) +=
            cuda::bias_of(Entry{offset < queries ? __ldg(&next->bits) : Entry::kNeutral});
        next += (Scores::column_offset(index + 1) - offset) * mask.channel_stride;
      }
    }
  });
}

}  // namespace braid::sm90::backward
