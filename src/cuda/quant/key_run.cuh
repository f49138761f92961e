// Quantises a warp's run of keys: norm, RoPE, calibration and rounding to int8, staged through shared memory.
#pragma once

#include "cuda/norm_rope/two_row_transform.cuh"
#include "cuda/quant/piece.cuh"
#include "cuda/tile/thread_group.cuh"

namespace braid::quant {

/// Dividing a channel of K by a unit, and multiplying Q's, changes no logit. The error is least if the two
/// then have the same size, as in SmoothQuant. But a side is shrunk no further than to its typical size,
/// since the other may be small in the sample only. Sizes within an octave are equal as far as the sample can
/// tell.
__device__ __forceinline__ float key_unit(float key_excess, float query_excess) {
  if (fabsf(key_excess - query_excess) < 1) return 1;
  return ptx::exp2(clamp_to((key_excess - query_excess) / 2, -fmaxf(query_excess, 0), fmaxf(key_excess, 0)));
}

template <typename Element>
class KeyRun {
 public:
  struct Shared {
    /// First the input, and later the transformed keys.
    alignas(16) Element keys[kBlockKeys][kChannels];
    Moments moments[kBlockKeys];         ///< For a norm across heads.
    alignas(8) float peaks[kBlockKeys];  ///< Each key's absolute maximum, or 0 if no query sees it.
  };

  __device__ KeyRun(const PrepassParams& params, const Run& run, Shared& shared)
      : params_(params), run_(run), shared_(shared), transform_(run.piece.transform) {}

  /// All threads of the thread block call this.
  __device__ void quantize(StoredBlock& target) {
    fetch();
    if (!transform_.is_identity()) transform();
    const int channel = cuda::lane_index() % kKeyLanes * kChunk;
    const Normalizer<Element> halves[] = {normalizer(channel), normalizer(channel + kChunk / 2)};
    run_.find_peaks(shared_.keys, halves, kLeastPeak, shared_.peaks);
    __syncthreads();

    const int key = run_.first_key + cuda::lane_index() % kRunKeys;
    const float highest = block_peak(shared_.peaks);
    const float widest = kWidestSpread * typical_peak(shared_.peaks);
    const bool is_common = highest <= widest;
    const float scale = (is_common ? highest : shared_.peaks[key]) * (1 / kLargestInteger);
    const std::uint32_t refined = is_common ? 0 : find_groups_above(fmaxf(widest, highest / kWidestSpread));
    Block& block = target.block;
    block.key_scales[slot_of(key)] = fmaf(scale, 0, scale);  // NaN if it is infinite.
    if (threadIdx.x == 0) {
      block.common_key_scale = is_common ? scale : 0;
      block.refined_groups = refined;
      block.stored = &target;
    }
    store(ptx::reciprocal(scale), halves, refined, target);
  }

 private:
  using Key = cuda::TwoRowShare<kSlots>;

  [[nodiscard]] __device__ Element* held(int key) const { return shared_.keys[run_.first_key + key]; }

  __device__ void fetch() const {
    const Piece& piece = run_.piece;
    run_.fetch(piece.x, params_.signature.head_dim, shared_.keys);
    if (const int key = cuda::lane_index(); piece.moments != nullptr && run_.sees(key))
      shared_.moments[run_.first_key + key] =
          piece.moments[run_.site.sample * piece.rows + run_.site.row + key];
  }

  /// Applies the norm and RoPE in place.
  __device__ __forceinline__ void transform() const {
    if (run_.piece.two_row_layout != cuda::TwoRowLayout::kNone) return transform_two_rows();
    cuda::visit_table_type(transform_.cos.dtype, [&]<typename Table>(Table) { transform_one_row<Table>(); });
  }

  template <typename Table>
  __device__ __forceinline__ void transform_one_row() const {
    const Lane lane(transform_, params_.signature.head_dim);
    const Row weight = lane.load_weight(run_.site.head);
    const Row bias = lane.load_bias(run_.site.head);
    cuda::AngleReader<Table, kSlots> reader(transform_, run_.site);
    Run::wait();
#pragma unroll 2
    for (int key = 0; key < kRunKeys; ++key) {
      const Row angles = reader.next(run_.sees(key));
      Row rows[] = {lane.gather(held(key), 1)};
      Moments moments[1];
      if (transform_.scope == NormScope::kHead) lane.measure(rows, moments);
      if (transform_.scope == NormScope::kAllHeads) moments[0] = shared_.moments[run_.first_key + key];
      Lane::normalize(rows[0], moments[0], weight, bias);
      Lane::rotate(rows[0], angles);
      lane.scatter(rows[0], held(key), 1);
    }
  }

  /// The fast path for the usual norm and RoPE. Each half of the warp takes every second key.
  __device__ __forceinline__ void transform_two_rows() const {
    const Site site = run_.site;
    const cuda::TwoRowTransform<kSlots> two_rows(transform_, params_.signature.head_dim, site.head);
    cuda::visit_two_row_layout(run_.piece.two_row_layout, [&](auto stride) {
      cuda::TwoRowAngleReader<stride(), kSlots> reader(
          transform_, {site.sample, site.row + Key::own_row(), site.head}, 2);
      const bool has_moments = run_.piece.moments != nullptr;
      Key angles = reader.next(run_.sees(Key::own_row()));
      Run::wait();
#pragma unroll 1
      for (int first = 0; first < kRunKeys; first += 2) {
        const int number = first + Key::own_row();
        const auto chunk = [&](int slot) -> uint2& {
          return reinterpret_cast<uint2&>(held(number)[Key::first_channel(slot)]);
        };
        Key key;
#pragma unroll
        for (int slot = 0; slot < kSlots; ++slot) key.widen<Element>(slot, chunk(slot));
        two_rows.apply(key, angles,
                       has_moments ? shared_.moments[run_.first_key + number].inverse_deviation : 1);
        angles = reader.next(run_.sees(number + 2));
#pragma unroll
        for (int slot = 0; slot < kSlots; ++slot) chunk(slot) = key.rounded<Element>(slot);
      }
    });
  }

  /// A head's first run also stores the units, for the queries.
  [[nodiscard]] __device__ Normalizer<Element> normalizer(int first) const {
    Calibration& calibration = params_.target.calibration(run_.site.sample, run_.site.head);
    const float4 keys = four_from(calibration.key_excesses, first);
    const float4 queries = four_from(calibration.query_excesses, first);
    const float4 units{key_unit(keys.x, queries.x), key_unit(keys.y, queries.y), key_unit(keys.z, queries.z),
                       key_unit(keys.w, queries.w)};
    if (run_.piece.first_row + run_.site.row == 0)
      reinterpret_cast<float4&>(calibration.key_units[first]) = units;
    return {1, four_from(calibration.key_centres, first), units};
  }

  /// A bit for each of the first groups that have a peak above `limit`.
  [[nodiscard]] __device__ std::uint32_t find_groups_above(float limit) const {
    const int group = cuda::lane_index();
    bool is_above = false;
    for (int key = group * kGroupKeys; key < min((group + 1) * kGroupKeys, kBlockKeys); ++key)
      is_above = is_above || shared_.peaks[key] > limit;
    int total = 0;
    return cuda::ballot(cuda::WholeWarp::count_before(is_above, total) < kMostRefinedGroups && is_above);
  }

  /// Rounds the keys to int8 and stores them. Lane i passes the inverse scale of key i as `own_factor`.
  __device__ void store(float own_factor, const Normalizer<Element> (&normalizers)[2], std::uint32_t refined,
                        StoredBlock& target) const {
    const int channel = cuda::lane_index() % kKeyLanes * kChunk;
    const int first = cuda::lane_index() / kKeyLanes;
    const auto& [low, high] = normalizers;
#pragma unroll
    for (int done = 0; done < kRunKeys; done += kKeysPerMove) {
      const int key = first + done;
      const float factor = __shfl_sync(cuda::kAllLanes, own_factor, key);
      const auto chunk = *reinterpret_cast<const uint4*>(held(key) + channel);
      const Codes halves[] = {Codes::of(low({chunk.x, chunk.y}), factor),
                              Codes::of(high({chunk.z, chunk.w}), factor)};
      reinterpret_cast<uint2&>(target.block.keys.at(run_.first_key + key, channel)) = {halves[0].codes,
                                                                                       halves[1].codes};

      const std::uint32_t group = 1U << (run_.first_key + done) / kGroupKeys;
      if ((refined & group) == 0) continue;
      reinterpret_cast<uint2&>(
          target.key_residuals[__popc(refined & (group - 1))][key % kGroupKeys][channel]) = {
          halves[0].residuals, halves[1].residuals};
    }
  }

  const PrepassParams& params_;
  const Run& run_;
  Shared& shared_;
  const RowTransform& transform_;
};

}  // namespace braid::quant
