// The arguments of the 8-bit kernels.
//
// Three run in turn. The first looks at a sample of each head's keys and values, the second quantises them
// all, and the third attends.
#pragma once

#include <cstddef>

#include "cuda/sm90/forward/config.h"
#include "cuda/sm90/forward/schedule.h"

namespace braid::sm90::eight_bit {

/// Narrower heads are padded with zeros.
inline constexpr int kChannels = kMaxEightBitHeadDim;

/// Each piece is quantised in blocks of this many keys, and a step is one block.
inline constexpr int kBlockKeys = 128;

/// Of a block in global memory. block.cuh says what they are.
inline constexpr int kBlockBytes = 2 * kBlockKeys * kChannels + 640;

/// What is taken out of a head's keys and values before they are rounded, and put back exactly afterwards.
/// Any numbers would give the right result; typical ones give a precise one.
struct alignas(16) Profile {
  float key_centres[kChannels];

  // A value is 2 * (centre + unit * what is rounded). In halves, no difference can overflow.
  float value_centres[kChannels];
  float value_units[kChannels];  ///< Powers of two.
};

/// The scratch memory that the first two kernels fill. Heads are numbered through the samples.
struct Quantized {
  Profile* profiles = nullptr;
  std::byte* blocks = nullptr;
  Table<int, 16>
      block_starts{};  ///< How many of a head's blocks come before each piece, and then all of them.
  int key_heads = 0;

  [[nodiscard]] BRAID_HOST_DEVICE int block_count() const { return block_starts[block_starts.size() - 1]; }

  [[nodiscard]] BRAID_HOST_DEVICE Profile& profile(int sample, int head) const {
    return profiles[sample * key_heads + head];
  }

  [[nodiscard]] BRAID_HOST_DEVICE std::byte* block(int sample, int head, int number) const {
    return blocks + (std::int64_t{sample * key_heads + head} * block_count() + number) * kBlockBytes;
  }
};

struct Piece {
  Input k{};
  Input v{};
  Input mask{};
  RowTransform transform{};
  const Moments* moments = nullptr;  ///< [B,S], for a norm across heads.
  int first_key = 0;                 ///< Numbered through all the pieces.
  int rows = 0;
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
};

void launch_profile(const PrepassParams& params, const cuda::Queue& queue);
void launch_quantize(const PrepassParams& params, int head_blocks, const cuda::Queue& queue);
void launch_kernel(const Params& params, DType dtype, int blocks, const cuda::Queue& queue);

}  // namespace braid::sm90::eight_bit
