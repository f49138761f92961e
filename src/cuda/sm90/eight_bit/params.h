// The arguments of the 8-bit kernels.
//
// Three run in turn. The first looks at a sample of each head's keys and values, the second quantises them
// all, and the last attends.
#pragma once

#include <cstddef>

#include "cuda/sm90/forward/config.h"
#include "cuda/sm90/forward/schedule.h"

namespace braid::sm90::eight_bit {

/// Narrower heads are padded with zeros.
inline constexpr int kChannels = kMaxEightBitHeadDim;

/// Each piece is quantised in blocks of this many keys, and a step is one block.
inline constexpr int kBlockKeys = 128;

struct Block;

/// Its size, for the host, which cannot see into it.
inline constexpr int kBlockBytes = 2 * kBlockKeys * kChannels + 1024;

/// What is taken out of a head's keys and values before they are rounded, and put back exactly afterwards.
/// Any numbers would give the right result; typical ones give a precise one.
struct alignas(16) Profile {
  float key_centres[kChannels];

  // A value is 2 * (centre + unit * what is rounded). In halves, no difference can overflow.
  float value_centres[kChannels];
  float value_units[kChannels];  ///< Powers of two.
};

/// The scratch memory that the pre-pass fills. Heads are numbered through the samples.
struct Quantized {
  Profile* profiles = nullptr;
  std::byte* blocks = nullptr;
  int block_count = 0;  ///< Of one head.
  int key_heads = 0;

  [[nodiscard]] BRAID_HOST_DEVICE Profile& profile(int sample, int head) const {
    return profiles[sample * key_heads + head];
  }

  [[nodiscard]] BRAID_HOST_DEVICE Block* block(int sample, int head, int number) const {
    const std::int64_t index = std::int64_t{sample * key_heads + head} * block_count + number;
    return reinterpret_cast<Block*>(blocks + index * kBlockBytes);
  }
};

struct Piece {
  Input k{};
  Input v{};
  Input mask{};
  RowTransform transform{};
  const Moments* moments = nullptr;  ///< [B,S], for a norm across heads.
  int first_key = 0;                 ///< Numbered through all the pieces.
  int first_block = 0;
  int rows = 0;
  cuda::TwinLayout twin_layout = cuda::TwinLayout::kNone;
};

struct PrepassParams {
  Table<Piece> pieces{};
  Input seen_keys{};  ///< The census, if there is one.
  Signature signature{};
  int key_count = 0;
  Quantized target{};
};

struct Params : forward::QueryParams {
  Quantized keys;
  Table<int, 16> first_blocks;  ///< Of the pieces.
};

void launch_profile(const PrepassParams& params, const cuda::Queue& queue);
void launch_quantize(const PrepassParams& params, const cuda::Queue& queue);
void launch_kernel(const Params& params, DType dtype, int blocks, const cuda::Queue& queue);

}  // namespace braid::sm90::eight_bit
