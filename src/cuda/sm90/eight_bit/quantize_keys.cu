// The keys' pre-pass: norm, RoPE and quantisation in one trip through memory. Each key has a scale of its
// own, so a hidden one can harm no other.
#include "cuda/launch.cuh"
#include "cuda/ptx/bytes.cuh"
#include "cuda/rowwise/head_run.cuh"
#include "cuda/sm90/eight_bit/piece.cuh"

namespace braid::sm90::eight_bit {
namespace {

constexpr int kPiecesPerLaunch = 4;

struct Batch {
  cuda::RewriteBatch<kPiecesPerLaunch> pieces;
  int block_starts[kPiecesPerLaunch];
  Quantized target;
};

template <typename Config>
__device__ __forceinline__ void store_key(const Lane& lane, Row row, const Profile& profile, Block* block,
                                          int key, bool exists) {
  constexpr bool kIsPaired = Config::kAccess == cuda::Access::kPaired;
  const auto channels = [&](int slot) {
    return kIsPaired ? int2{2 * cuda::pair_of(slot), 2 * cuda::pair_of(slot) + 1} : lane.channels(slot);
  };
  float peak = 0;
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    auto& [x, y] = row.slots[slot];
    x -= profile.key_centres[channels(slot).x];
    y -= profile.key_centres[channels(slot).y];
    peak = ptx::max_or_nan(peak, ptx::max_or_nan(fabsf(x), fabsf(y)));
  }
  const float scale = warp_peak(peak) * (1 / kLargestInteger);
  Lane::scale(row, ptx::reciprocal(scale));
  const auto [low, high] = row.slots;
  const std::uint32_t codes = ptx::pack_integers<std::int8_t>({low.x, low.y, high.x, high.y});
  if (!exists) return;

#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    const auto pair = static_cast<std::uint16_t>(codes >> 16 * slot);
    if constexpr (kIsPaired) {
      reinterpret_cast<std::uint16_t&>(block->keys.at(key, channels(slot).x)) = pair;
    } else {
      block->keys.at(key, channels(slot).x) = static_cast<std::int8_t>(pair);
      block->keys.at(key, channels(slot).y) = static_cast<std::int8_t>(pair >> 8);
    }
  }
  if (cuda::lane_index() == 0) block->key_scales[slot_of(key)] = scale;
}

template <typename Config>
__global__ void __launch_bounds__(cuda::kRewriteWarps* cuda::kWarpSize, Config::kBlocksPerSm)
    quantize_keys_kernel(const __grid_constant__ Batch batch) {
  cuda::follow_previous_kernel();
  batch.pieces.with_own_run([&](int index, Site first, const Moments* moments) {
    const Quantized& target = batch.target;
    const Profile* profiles = &target.profile(first.sample, 0);
    Block* block = target.block(first.sample, first.head, batch.block_starts[index] + first.row / kBlockKeys);
    cuda::HeadRun<Config>(batch.pieces.jobs[index], first, moments)
        .run([&](const Lane& lane, Site site, const Row& row, int channels) {
          store_key<Config>(lane, row, profiles[site.head], block, first.row % kBlockKeys, channels > 0);
          block += target.block_count;
        });
  });
}

}  // namespace

void launch_quantize_keys(const Forward& problem, std::span<const Piece> pieces, const Quantized& target,
                          const cuda::Queue& queue) {
  for (std::size_t next = 0; next < pieces.size();) {
    Batch batch{.pieces = {}, .block_starts = {}, .target = target};
    for (; next < pieces.size() && batch.pieces.count < kPiecesPerLaunch; ++next) {
      const Piece& piece = pieces[next];
      batch.block_starts[batch.pieces.count] = piece.first_block;
      batch.pieces.add({problem.keys[next].extent, piece.k, piece.transform, {}}, piece.moments);
    }
    if (batch.pieces.blocks == 0) continue;
    batch.pieces.with_config([&]<typename Config>(Config) {
      if constexpr (sizeof(typename Config::Element) == 2 && Config::kSlots == kSlots) {
        cuda::launch_early(quantize_keys_kernel<Config>,
                           {dim3(batch.pieces.blocks), cuda::kRewriteWarps * cuda::kWarpSize}, queue, batch);
      }
    });
  }
}

}  // namespace braid::sm90::eight_bit
