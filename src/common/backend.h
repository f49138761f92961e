// What the core hands to a back end: checked operands, with every optional shape spelled out as strides.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "braid/problem.h"
#include "common/strided.h"

namespace braid {

inline constexpr int kMaxHeadDim = 512;

enum class NormScope : std::uint8_t { kNone, kHead, kAllHeads };

struct RowTransform {
  NormScope scope = NormScope::kNone;
  NormKind kind = NormKind::kRms;
  RopeLayout layout = RopeLayout::kInterleaved;
  float eps = 0;
  int pairs = 0;  ///< 0 without RoPE.
  Input weight{};
  Input bias{};
  Input cos{};
  Input sin{};  ///< With the dtype and strides of `cos`.

  [[nodiscard]] BRAID_HOST_DEVICE bool is_identity() const { return scope == NormScope::kNone && pairs == 0; }
};

/// A norm turns x into (x - mean) * inverse_deviation.
struct alignas(8) Moments {
  float mean = 0;
  float inverse_deviation = 1;
};

/// Transform `source` into `target`. With the identity, this repacks it.
struct Rewrite {
  Extent extent{};
  Input source{};
  RowTransform transform{};
  Output target{};
};

struct QueryOperand {
  Extent extent{};
  Input q{};
  RowTransform transform{};
  Output out{};
  Output lse{};
};

/// Keys that have had their norm and RoPE, and their values.
struct KeyOperand {
  Extent extent{};
  Input k{};
  Input v{};
};

/// What all pieces of a problem have in common.
struct Signature {
  DType dtype = DType::kFloat32;
  int samples = 1;
  int heads = 1;
  int key_heads = 1;
  int head_dim = 0;
};

struct Forward {
  Signature signature{};
  float scale = 1;
  std::vector<QueryOperand> queries{};
  std::vector<KeyOperand> keys{};
};

struct MergePart {
  Input out{};
  Input lse{};
};

struct Merge {
  Extent extent{};
  std::vector<MergePart> parts{};
  Output out{};
  Output lse{};
};

/// A device, for the length of one call.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  /// Throws Unsupported unless `attend` can run problems like this.
  virtual void require_support(const Signature& signature) const = 0;
  [[nodiscard]] virtual std::string describe(const Signature& signature) const = 0;

  /// Whether `attend` can use a tensor of this layout where it lies.
  [[nodiscard]] virtual bool addresses_directly(const Input& tensor) const = 0;

  /// Scratch memory that lasts until the call's work is done.
  virtual void* allocate(std::size_t bytes) = 0;

  virtual void rewrite(std::span<const Rewrite> jobs) = 0;
  virtual void attend(const Forward& problem) = 0;
  virtual void merge(const Merge& job) = 0;
};

}  // namespace braid
