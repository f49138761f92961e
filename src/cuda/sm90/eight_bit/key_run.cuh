// A warp's run of keys in the pre-pass: norm, RoPE and quantisation, with shared memory between them.
#pragma once

#include "cuda/ptx/bytes.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/sm90/eight_bit/piece.cuh"

namespace braid::sm90::eight_bit {

template <typename Element>
class KeyRun {
 public:
  struct Shared {
    /// As they come, and then transformed and centred, in bf16.
    alignas(16) Element keys[kBlockKeys][kChannels];
    Moments moments[kBlockKeys];  ///< For a norm across heads.
    float peaks[kBlockKeys];      ///< 0 for a key that is not seen.
  };

  __device__ KeyRun(const PrepassParams& params, const Run& run, Shared& shared)
      : params_(params),
        run_(run),
        shared_(shared),
        transform_(run.piece.transform),
        lane_(transform_, params.signature.head_dim) {}

  /// All threads of the block call this.
  __device__ void quantize(Block& target) {
    fetch();
    const Row weight = lane_.load_weight(run_.site.head);
    const Row bias = lane_.load_bias(run_.site.head);
    const Row centre = lane_.gather(params_.target.profile(run_.site.sample, run_.site.head).key_centres, 1);
    cuda::visit_table_type(transform_.cos.dtype,
                           [&]<typename Table>(Table) { transform<Table>(weight, bias, centre); });
    __syncthreads();

    const int key = run_.first_key + cuda::lane_index() % kRunKeys;
    const float common = common_peak();
    const float scale = (common > 0 ? common : shared_.peaks[key]) * (1 / kLargestInteger);
    target.key_scales[slot_of(key)] = scale;
    if (threadIdx.x == 0) target.common_key_scale = common > 0 ? scale : 0;
    store(ptx::reciprocal(scale), target);
  }

 private:
  using Centred = cuda::ElementPair<__nv_bfloat16>;
  static constexpr int kChunk = sizeof(uint4) / sizeof(Element);
  static constexpr int kKeyLanes = kChannels / kChunk;  ///< So many move one key, by chunks.
  static constexpr int kKeysPerMove = cuda::kWarpSize / kKeyLanes;
  static constexpr int kKeysAtOnce = 2;

  /// Keys share a scale unless the largest is this many times a typical one. Of normal keys it is 1.5 times.
  static constexpr float kWidestSpread = 3;

  [[nodiscard]] __device__ Element* held(int key) const { return shared_.keys[run_.first_key + key]; }

  __device__ void fetch() const {
    const int channel = cuda::lane_index() % kKeyLanes * kChunk;
    const int first = cuda::lane_index() / kKeyLanes;
    const Input& k = run_.piece.k;
    const Element* source = k.at<Element>(run_.site) + first * k.row_stride + channel;
#pragma unroll
    for (int done = 0; done < kRunKeys; done += kKeysPerMove, source += kKeysPerMove * k.row_stride) {
      ptx::copy_or_clear_async(ptx::shared_address(held(first + done) + channel), source,
                               run_.sees(first + done) && channel < params_.signature.head_dim);
    }
    const Piece& piece = run_.piece;
    if (const int key = cuda::lane_index(); piece.moments != nullptr && run_.sees(key))
      shared_.moments[run_.first_key + key] =
          piece.moments[run_.site.sample * piece.rows + run_.site.row + key];
  }

  template <typename Table>
  __device__ __forceinline__ void transform(const Row& weight, const Row& bias, const Row& centre) const {
    cuda::AngleReader<Table, kSlots> reader(transform_, run_.site);
    const bool is_identity = transform_.is_identity();
    ptx::wait_for_copies();
    __syncwarp();

#pragma unroll 1
    for (int first = 0; first < kRunKeys; first += kKeysAtOnce) {
      Row keys[kKeysAtOnce];
#pragma unroll
      for (int index = 0; index < kKeysAtOnce; ++index) keys[index] = read(first + index);
      if (!is_identity) {
        Row angles[kKeysAtOnce];
#pragma unroll
        for (int index = 0; index < kKeysAtOnce; ++index)
          angles[index] = reader.next(run_.sees(first + index));
        normalize(keys, first, weight, bias);
#pragma unroll
        for (int index = 0; index < kKeysAtOnce; ++index) Lane::rotate(keys[index], angles[index]);
      }
#pragma unroll
      for (int index = 0; index < kKeysAtOnce; ++index) {
        const float peak = recentre(keys[index], centre);
        shared_.peaks[run_.first_key + first + index] = run_.sees(first + index) ? peak : 0;
        write(keys[index], first + index);
      }
    }
  }

  /// Channels beyond the head are zeros, so these two need not look at its width.
  [[nodiscard]] __device__ Row read(int key) const {
    Row row;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const auto [first, second] = channels_[slot];
      row.slots[slot] = {static_cast<float>(held(key)[first]), static_cast<float>(held(key)[second])};
    }
    return row;
  }

  __device__ void write(const Row& row, int key) const {
    auto* const place = reinterpret_cast<__nv_bfloat16*>(held(key));
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const auto [first, second] = channels_[slot];
      const __nv_bfloat162 pair = __float22bfloat162_rn(row.slots[slot]);
      place[first] = pair.x;
      place[second] = pair.y;
    }
  }

  __device__ __forceinline__ void normalize(Row (&keys)[kKeysAtOnce], int first, const Row& weight,
                                            const Row& bias) const {
    Moments moments[kKeysAtOnce];
    if (transform_.scope == NormScope::kHead) lane_.measure(keys, moments);
    if (transform_.scope == NormScope::kAllHeads) {
#pragma unroll
      for (int index = 0; index < kKeysAtOnce; ++index)
        moments[index] = shared_.moments[run_.first_key + first + index];
    }
#pragma unroll
    for (int index = 0; index < kKeysAtOnce; ++index)
      Lane::normalize(keys[index], moments[index], weight, bias);
  }

  /// Returns the key's peak.
  __device__ static float recentre(Row& key, const Row& centre) {
    float peak = 0;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      auto& [x, y] = key.slots[slot];
      x -= centre.slots[slot].x;
      y -= centre.slots[slot].y;
      peak = ptx::max_or_nan(peak, ptx::max_or_nan(fabsf(x), fabsf(y)));
    }
    return warp_peak(peak);
  }

  /// Of the whole block, or 0 if its keys are too unlike. The mean of their bits is a geometric one, nearly.
  [[nodiscard]] __device__ float common_peak() const {
    float highest = 0;
    unsigned sum = 0;
    unsigned count = 0;
#pragma unroll
    for (int first = 0; first < kBlockKeys; first += cuda::kWarpSize) {
      const float peak = shared_.peaks[first + cuda::lane_index()];
      highest = ptx::max_or_nan(highest, peak);
      sum += __float_as_uint(peak) / kBlockKeys;
      count += peak == 0 ? 0 : 1;
    }
    highest = warp_peak(highest);
    sum = __reduce_add_sync(cuda::kAllLanes, sum);
    count = __reduce_add_sync(cuda::kAllLanes, count);
    return highest <= kWidestSpread * __uint_as_float(sum / max(count, 1U) * kBlockKeys) ? highest : 0;
  }

  /// Each of the first lanes gives the factor of one key.
  __device__ void store(float own_factor, Block& target) const {
    const int channel = cuda::lane_index() % kKeyLanes * kChunk;
    const int first = cuda::lane_index() / kKeyLanes;
#pragma unroll
    for (int done = 0; done < kRunKeys; done += kKeysPerMove) {
      const int key = first + done;
      const float factor = __shfl_sync(cuda::kAllLanes, own_factor, key);
      const auto codes = [&](std::uint32_t low, std::uint32_t high) {
        const auto [x, y] = Centred{low}.widened();
        const auto [z, w] = Centred{high}.widened();
        return ptx::pack_integers<std::int8_t>({x * factor, y * factor, z * factor, w * factor});
      };
      const auto chunk = *reinterpret_cast<const uint4*>(held(key) + channel);
      reinterpret_cast<uint2&>(target.keys.at(run_.first_key + key, channel)) = {codes(chunk.x, chunk.y),
                                                                                 codes(chunk.z, chunk.w)};
    }
  }

  const PrepassParams& params_;
  const Run& run_;
  Shared& shared_;
  const RowTransform& transform_;
  Lane lane_;
  int2 channels_[kSlots] = {lane_.channels(0), lane_.channels(1)};
};

}  // namespace braid::sm90::eight_bit
