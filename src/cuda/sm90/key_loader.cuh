// The warp that walks the plan, and turns it into a stream of steps for the math warps.
#pragma once

#include "cuda/sm90/shared.cuh"
#include "cuda/team.cuh"

namespace braid::sm90 {

template <typename Config>
class KeyLoader {
 public:
  __device__ KeyLoader(const Params& params, Shared<Config>& shared) : params_(params), shared_(shared) {}

  __device__ void run() {
    if (params_.keys.is_uploaded()) acquire_maps();
    for (std::uint32_t turn = 0;; ++turn) {
      shared_.assignment_posted.wait(turn % 2);
      const Assignment& assignment = shared_.assignment(turn);
      if (assignment.ends_work()) return;
      Cursor<1> cursor = query_cursor(turn);
      shared_.query_ring.release(cursor);

      Walk walk(params_.plan, assignment.tile, params_.plan.legs[assignment.leg], shared_.row_cursors,
                [&](int row) { return assignment.live.has(row); });
      if (walk.done()) send_empty_step(assignment);
      while (!walk.done()) send_step(assignment, walk);
    }
  }

 private:
  using Walk = plan::Walk<cuda::WarpTeam, kTileRows, kStepKeys>;

  __device__ void acquire_maps() const {
    for (int piece = 0; piece < params_.keys.size(); ++piece) {
      ptx::acquire_tensor_map(params_.keys[piece].k);
      ptx::acquire_tensor_map(params_.keys[piece].v);
    }
  }

  /// The rows are asked for first. Their masks and the next step are worked out while they travel.
  __device__ void send_step(const Assignment& assignment, Walk& walk) {
    const plan::Step step = walk.step();
    ptx::Barrier& values_filled = shared_.value_ring.acquire(value_cursor_);
    ptx::Barrier& keys_filled = shared_.key_ring.acquire(key_cursor_);
    auto& values = shared_.values[value_cursor_.stage];
    if (ptx::elect_one()) {
      // The maps end where the piece does, so a short last step brings zeros and not what lies beyond.
      const KeySource& source = params_.keys[step.keys.piece];
      const Site site{assignment.tile.sample, step.keys.begin, assignment.key_head};
      ptx::Barrier& values_landed = step.hides ? shared_.values_landed : values_filled;
      shared_.keys[key_cursor_.stage].load(source.k, site, keys_filled);
      values.load(source.v, site, values_landed);
      values_landed.arrive();
    }
    if (step.dense) prefetch_dense_mask(assignment.tile, step);

    StepNote note{{params_.is_additive ? StepFlags::kScaled : 0U}, step.first_key, step.keys.size()};
    plan::Bits unseen{};
    if (step.hides || step.keys.size() < kStepKeys) {
      note.flags.bits |= StepFlags::kMasked;
      unseen = plan::Bits::first(step.keys.size()) - walk.describe(shared_.visible[key_cursor_.stage]);
    }
    if (step.dense) note.flags.bits |= StepFlags::kDense;
    walk.advance();
    if (walk.done()) note.flags.bits |= closing_flags(assignment);
    post(note, keys_filled);

    // A weight of 0 does not cancel a NaN, so values that no query sees are cleared before the math has them.
    if (step.hides) {
      shared_.values_landed.wait(landings_);
      landings_ ^= 1;
      values.clear_rows(unseen);
      arrive_as_warp(values_filled);
    }
    value_cursor_.advance();
  }

  /// A leg with no keys takes one step with every score hidden, so a tile with none gets 0 and -inf like any
  /// empty row. Stale keys do no harm.
  __device__ void send_empty_step(const Assignment& assignment) {
    ptx::Barrier& values_filled = shared_.value_ring.acquire(value_cursor_);
    ptx::Barrier& keys_filled = shared_.key_ring.acquire(key_cursor_);
    for (int row = cuda::lane_index(); row < kTileRows; row += cuda::kWarpSize) {
      shared_.visible[key_cursor_.stage][row] = {};
    }
    post({{StepFlags::kMasked | closing_flags(assignment)}, 0, 0}, keys_filled);
    shared_.values[value_cursor_.stage].clear_rows(plan::Bits::first(kStepKeys));
    arrive_as_warp(values_filled);
    value_cursor_.advance();
  }

  __device__ void post(const StepNote& note, ptx::Barrier& keys_filled) {
    __syncwarp();
    if (ptx::elect_one()) {
      shared_.notes[key_cursor_.stage] = note;
      keys_filled.arrive();
    }
    key_cursor_.advance();
  }

  [[nodiscard]] __device__ std::uint32_t closing_flags(const Assignment& assignment) const {
    return StepFlags::kEndsLeg | (assignment.leg + 1 == params_.plan.legs.size() ? StepFlags::kEndsTile : 0U);
  }

  /// The math warps read the entries themselves, and should not have to go further than L2.
  __device__ void prefetch_dense_mask(const plan::Tile& tile, const plan::Step& step) const {
    constexpr int kLineBytes = 128;
    const Input& mask = params_.plan.dense_mask;
    if (mask.row_stride == 0 || mask.channel_stride != 1) return;
    const int size = size_of(mask.dtype);
    const int last = (step.keys.size() - 1) * size;
#pragma unroll 1
    for (int row = cuda::lane_index(); row < tile.rows.size(); row += cuda::kWarpSize) {
      const std::int64_t entry =
          mask.offset_of({tile.sample, tile.first_query + row, tile.head}) + step.first_key;
      const std::byte* first = static_cast<const std::byte*>(mask.data) + entry * size;
#pragma unroll 1
      for (int byte = 0; byte < last + kLineBytes; byte += kLineBytes) ptx::prefetch(first + min(byte, last));
    }
  }

  const Params& params_;
  Shared<Config>& shared_;
  Cursor<kKeyStages> key_cursor_;
  Cursor<kValueStages> value_cursor_;
  std::uint32_t landings_ = 0;  ///< At `values_landed`, modulo 2.
};

}  // namespace braid::sm90
