// The arguments of the 8-bit pre-pass. Its first kernel calibrates each head from a sample of its rows,
// and its second quantises all the keys and values.
#pragma once

#include <cstddef>
#include <vector>

#include "base/table.h"
#include "cuda/norm_rope/two_row_layout.h"
#include "cuda/runtime/queue.h"
#include "ir/operands.h"

namespace braid::quant {

/// Narrower heads are padded with zeros.
inline constexpr int kChannels = kMaxEightBitHeadDim;

/// Each piece is quantised in key blocks of this many keys. A step is one key block.
inline constexpr int kBlockKeys = 128;

struct StoredBlock;

/// sizeof(StoredBlock), for host code, which cannot include its definition.
inline constexpr int kBlockBytes = 2 * kBlockKeys * kChannels + 6 * 1024;

enum class ValueFormat : std::uint8_t { kE4m3, kInt8 };

/// The centres and scales that are removed from a head's K and V before quantisation, and restored exactly
/// afterwards. They affect only the precision of the result.
struct alignas(16) Calibration {
  // k = centre + unit * x, where x is quantised. The queries take on the units.
  float key_centres[kChannels];
  float key_units[kChannels];  ///< The quantisation kernel derives these from the next two.

  // How many octaves each channel's size lies above the typical one.
  float key_excesses[kChannels];
  float query_excesses[kChannels];

  // v = 2 * (centre + unit * x), where x is quantised. Halving v keeps v / 2 - centre from overflowing.
  float value_centres[kChannels];
  float value_units[kChannels];
};

/// The scratch memory that the pre-pass fills, indexed by [sample][key head].
struct Quantized {
  Calibration* calibrations = nullptr;
  std::byte* blocks = nullptr;
  int block_count = 0;  ///< Key blocks per head.
  int key_heads = 0;

  [[nodiscard]] BRAID_HOST_DEVICE Calibration& calibration(int sample, int head) const {
    return calibrations[sample * key_heads + head];
  }

  [[nodiscard]] BRAID_HOST_DEVICE StoredBlock* block(int sample, int head, int number) const {
    const std::int64_t index = std::int64_t{sample * key_heads + head} * block_count + number;
    return reinterpret_cast<StoredBlock*>(blocks + index * kBlockBytes);
  }
};

/// A piece of the keys and their values, or of the queries.
struct Piece {
  Input x{};
  Input v{};
  Input mask{};
  RowTransform transform{};
  const Moments* moments = nullptr;  ///< [B,S], for the keys' norm across heads.
  int first_row = 0;                 ///< Counted across all pieces.
  int first_block = 0;
  int rows = 0;
  cuda::TwoRowLayout two_row_layout = cuda::TwoRowLayout::kNone;
};

/// All the keys, or all the queries.
struct Rows {
  Table<Piece> pieces{};
  Input seen{};  ///< The result of the dead-key scan, if there is one.
  int count = 0;

  [[nodiscard]] BRAID_HOST_DEVICE const Piece& piece_of(int row) const {
    const Piece* all = pieces.data();
    return all[last_where(pieces.size(), [&](int at) { return all[at].first_row <= row; })];
  }
};

struct PrepassParams {
  Rows keys{};
  Signature signature{};
  ValueFormat value_format = ValueFormat::kInt8;
  Quantized target{};
};

struct CalibrationParams {
  PrepassParams prepass{};
  Rows queries{};
};

static_assert(sizeof(CalibrationParams) <= 4096, "larger arguments launch slowly");

void launch_calibrate(const CalibrationParams& params, const cuda::Queue& queue);
void launch_quantize(const PrepassParams& params, const cuda::Queue& queue);

/// Each piece's first key block, and then the total for one head.
std::vector<int> number_blocks(const Forward& problem);

/// Queues both kernels.
Quantized quantize(const Forward& problem, const std::vector<int>& first_blocks, ValueFormat value_format,
                   cuda::Queue& queue);

}  // namespace braid::quant
