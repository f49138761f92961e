// Every attention kernel that is compiled for a GPU, and the rule that chooses among them.
//
// Launchers instantiate their kernels from these rows, so a new shape is a new row.
#pragma once

#include <cstdint>
#include <iterator>

#include "cuda/runtime/forced_kernels.h"
#include "cuda/tile/tiling.h"
#include "ir/operands.h"

namespace braid::cuda {

/// The matrix instruction that a kernel is built on.
enum class Isa : std::uint8_t { kMma, kWgmma };

/// What a problem may need beyond masks, norm and RoPE. A kernel that has a feature pays for it in every
/// call, in registers or instruction fetches.
enum Feature : std::uint8_t {
  kNoFeatures = 0,
  kBias = 1,  ///< A dense mask that is additive or varies by query, or a scale that is applied first.
  kSoftcap = 2,
  kCarry = 4,  ///< The problem is one of several rounds.

  /// A head of any width, in slices of `channels`. Each slice of the results computes all the scores again.
  kSlices = 8,

  kSmallBlocks = 16,  ///< A block mask with blocks of 64 queries or keys.

  kTangents = 32,      ///< Forward-mode differentiation. `channels` counts the tangents too.
  kMaskGradient = 64,  ///< The gradient of an additive mask, and no other.
  kTwoPasses = 128,    ///< One kernel computes dQ from tiles of queries, and another dK and dV.
};

/// These features change what a kernel computes, so one that has them runs no other problem.
inline constexpr int kExclusive = kTangents | kMaskGradient | kTwoPasses;

struct KernelSpec {
  Pass pass;
  Isa isa;
  int element_bytes;  ///< Of q, k and v: 2 for bf16 and fp16.
  int channels;       ///< Narrower heads are padded with zeros.
  int tile_rows;      ///< Queries, or in the backward pass, keys.
  int step_rows;      ///< Keys, or in the backward pass, queries.
  int features;
  int warps = 0;                     ///< Of a thread block, where an mma.sync forward kernel has a choice.
  int shared_kb = kGeforceSharedKb;  ///< The least shared memory of an SM that this shape is for.

  /// The most that a thread block can have of that, since CUDA takes 1 KB.
  [[nodiscard]] constexpr std::size_t shared_bytes() const { return (shared_kb - 1) * std::size_t{1024}; }

  /// How many warps fit in that, if each thread block has these `bytes`, and the 1 KB that CUDA takes.
  [[nodiscard]] constexpr int resident_warps(std::size_t bytes) const {
    return warps * static_cast<int>(shared_kb * std::size_t{1024} / (bytes + 1024));
  }

  /// If a tile has too few rows for all warps, this many share each row, and split its channels.
  [[nodiscard]] constexpr int channel_warps() const { return max_of(warps * kWarpRows / tile_rows, 1); }

  /// What a row keeps of a slice between two rounds or chunks.
  [[nodiscard]] constexpr int carried_bytes() const {
    return channel_warps() * carried_row_bytes(channels / channel_warps());
  }

  /// How many channels of dK and dV a backward kernel's registers hold. A wider head takes a launch for each
  /// slice of that many.
  [[nodiscard]] constexpr int gradient_channels() const { return min_of(channels, 128); }

  [[nodiscard]] constexpr bool has(int wanted) const { return (features & wanted) == wanted; }
  [[nodiscard]] constexpr int exclusive_features() const { return features & kExclusive; }
  bool operator==(const KernelSpec&) const = default;
};

/// The features of every backward kernel and most mma.sync kernels.
inline constexpr int kGeneral = kBias | kCarry | kSmallBlocks;

/// Those that any problem with one round may need.
inline constexpr int kAnyProblem = kBias | kSoftcap | kSlices | kSmallBlocks;

/// The first row that fits a problem runs it. If none is wide enough, the widest with slices does.
// clang-format off
inline constexpr KernelSpec kKernels[] = {
    // pass           ISA          bytes  channels  tile  step  features, warps, shared KB
    {Pass::kForward,  Isa::kWgmma, 2,      64,      128,  128,  kNoFeatures},
    {Pass::kForward,  Isa::kWgmma, 2,      80,      128,  128,  kNoFeatures},
    {Pass::kForward,  Isa::kWgmma, 2,      96,      128,  128,  kNoFeatures},
    {Pass::kForward,  Isa::kWgmma, 2,     128,      128,  128,  kNoFeatures},
    {Pass::kForward,  Isa::kWgmma, 2,     256,      128,   64,  kNoFeatures},
    {Pass::kForward,  Isa::kWgmma, 2,      64,      128,  128,  kBias | kSoftcap},
    {Pass::kForward,  Isa::kWgmma, 2,     128,      128,  128,  kBias | kSoftcap},
    {Pass::kForward,  Isa::kWgmma, 2,      64,      128,  128,  kCarry},
    {Pass::kForward,  Isa::kWgmma, 2,     128,      128,  128,  kCarry},
    {Pass::kForward,  Isa::kWgmma, 2,      64,      128,   64,  kSmallBlocks},
    {Pass::kForward,  Isa::kWgmma, 2,     128,      128,   64,  kSmallBlocks},
    {Pass::kForward,  Isa::kMma,   2,      64,      128,   64,  kGeneral | kSoftcap, 4},
    {Pass::kForward,  Isa::kMma,   2,      96,      128,   64,  kGeneral | kSoftcap, 4, 164},
    {Pass::kForward,  Isa::kMma,   2,     128,      128,   64,  kGeneral | kSoftcap, 4, 164},
    {Pass::kForward,  Isa::kMma,   2,     128,      128,  128,  kBias | kCarry | kSoftcap, 8},
    {Pass::kForward,  Isa::kMma,   2,     128,      128,   64,  kGeneral | kSoftcap, 8},
    {Pass::kForward,  Isa::kMma,   2,     256,       64,   32,  kGeneral | kSoftcap, 4, 164},
    {Pass::kForward,  Isa::kMma,   2,     256,       64,   32,  kGeneral | kSoftcap | kSlices, 8},
    {Pass::kForward,  Isa::kMma,   2,     512,       64,   32,  kGeneral | kSoftcap, 8, 164},
    {Pass::kForward,  Isa::kMma,   4,      64,       64,   32,  kGeneral | kSoftcap, 4},
    {Pass::kForward,  Isa::kMma,   4,     128,       64,   32,  kGeneral | kSoftcap, 4, 164},
    {Pass::kForward,  Isa::kMma,   4,     128,       64,   32,  kGeneral | kSoftcap | kSlices, 8},
    {Pass::kForward,  Isa::kMma,   4,     256,       64,   32,  kGeneral | kSoftcap | kSlices, 8, 164},
    {Pass::kForward,  Isa::kMma,   4,     512,       32,   32,  kGeneral | kSoftcap, 8, 228},

    {Pass::kForward,  Isa::kWgmma, 2,     128,      128,   64,  kTangents | kSmallBlocks},
    {Pass::kForward,  Isa::kWgmma, 2,     256,      128,   64,  kTangents | kSmallBlocks},
    {Pass::kForward,  Isa::kMma,   2,     256,       64,   32,  kTangents | kAnyProblem, 4},
    {Pass::kForward,  Isa::kMma,   4,     128,       64,   32,  kTangents | kAnyProblem, 4},

    {Pass::kEightBit, Isa::kWgmma, 2,      64,      128,  128,  kBias | kCarry},
    {Pass::kEightBit, Isa::kWgmma, 2,     128,      128,  128,  kBias | kCarry},
    {Pass::kEightBit, Isa::kMma,   2,      64,      128,  128,  kBias | kCarry, 8},
    {Pass::kEightBit, Isa::kMma,   2,     128,      128,  128,  kBias | kCarry, 8},

    {Pass::kBackward, Isa::kWgmma, 2,      64,      128,   64,  kGeneral},
    {Pass::kBackward, Isa::kWgmma, 2,      96,      128,   64,  kGeneral},
    {Pass::kBackward, Isa::kWgmma, 2,     128,      128,   64,  kGeneral},
    {Pass::kBackward, Isa::kWgmma, 2,     256,      128,   32,  kGeneral},
    {Pass::kBackward, Isa::kMma,   2,      64,      128,   64,  kGeneral},
    {Pass::kBackward, Isa::kMma,   2,      96,      128,   64,  kGeneral},
    {Pass::kBackward, Isa::kMma,   2,     128,      128,   64,  kGeneral, 0, 164},
    {Pass::kBackward, Isa::kMma,   2,     128,      128,   64,  kGeneral},
    {Pass::kBackward, Isa::kMma,   2,     128,      128,   32,  kGeneral | kSoftcap | kSlices},
    {Pass::kBackward, Isa::kMma,   4,      64,      128,   32,  kGeneral | kSoftcap | kSlices},
    {Pass::kBackward, Isa::kMma,   4,     128,      128,   32,  kGeneral | kSoftcap | kSlices, 0, 228},

    {Pass::kBackward, Isa::kWgmma, 2,      64,      128,   64,  kTwoPasses | kCarry | kSmallBlocks},
    {Pass::kBackward, Isa::kWgmma, 2,      96,      128,   64,  kTwoPasses | kCarry | kSmallBlocks},
    {Pass::kBackward, Isa::kWgmma, 2,     128,      128,   64,  kTwoPasses | kCarry | kSmallBlocks},

    {Pass::kBackward, Isa::kMma,   2,     128,      128,   64,  kMaskGradient | kAnyProblem},
    {Pass::kBackward, Isa::kMma,   4,      64,      128,   32,  kMaskGradient | kAnyProblem},
};
// clang-format on

/// What a GPU offers.
struct Target {
  Isa newest;  ///< It has all instructions up to these.
  int shared_kb;
};

/// Null if no row fits, which happens only in 8 bits and for kTwoPasses.
constexpr const KernelSpec* choose_kernel(Target target, Pass pass, const Signature& signature,
                                          int features) {
  const KernelSpec* sliced = nullptr;
  for (const KernelSpec& kernel : kKernels) {
    const bool fits = kernel.pass == pass && kernel.isa <= target.newest &&
                      kernel.shared_kb <= target.shared_kb &&
                      kernel.element_bytes == size_of(signature.dtype) && kernel.has(features) &&
                      kernel.exclusive_features() == (features & kExclusive);
    if (!fits) continue;
    if (signature.widest_dim() <= kernel.channels) return &kernel;
    if (kernel.has(kSlices) && (sliced == nullptr || kernel.channels > sliced->channels)) sliced = &kernel;
  }
  return sliced;
}

/// Calls `visit.operator()<kernel>()`, which is instantiated for every row of that pass, ISA and exclusive
/// feature.
template <Pass kPass, Isa kIsa, Feature kFeature = kNoFeatures, std::size_t kRow = 0, typename Visit>
void visit_kernel(const KernelSpec& kernel, Visit visit) {
  if constexpr (kRow < std::size(kKernels)) {
    constexpr KernelSpec kKernel = kKernels[kRow];
    if constexpr (kKernel.pass == kPass && kKernel.isa == kIsa && kKernel.exclusive_features() == kFeature) {
      if (kernel == kKernel) return visit.template operator()<kKernel>();
    }
    visit_kernel<kPass, kIsa, kFeature, kRow + 1>(kernel, visit);
  }
}

}  // namespace braid::cuda
