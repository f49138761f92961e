// The SIMD microkernel of CPU attention: one panel of queries against one step of keys.
//
// Queries lie along the vector lanes. The softmax then needs no cross-lane reduction, and keys and values are
// only broadcast, so any head dim and any number of keys run at full width. The backward pass runs a panel of
// keys against a step of queries.
//
// Arrays marked [n][width] hold a panel's rows side by side, and are aligned to 64 bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "braid/tensor.h"
#include "ir/query_terms.h"

namespace braid::cpu {

/// No kernel's panels are wider.
inline constexpr int kMaxWidth = 64;

struct Rows {
  float* data;
  std::ptrdiff_t pitch;
  int channels;
};

/// Converts rows of two tensors to fp32. The matrix products interleave it with their work, a row at a time.
struct Transfer {
  struct Part {
    const std::byte* source;  ///< Its channels are contiguous.
    std::ptrdiff_t stride;    ///< In bytes.
    DType dtype;
    float factor;
    Rows target;
  };

  Part parts[2]{};
  int rows = 0;
  int done = 0;
};

/// A panel's mask for one step. Masked scores are replaced, so a NaN among them has no effect.
struct PanelMask {
  int begin = 0;  ///< Only the step's rows from here to `end` are touched.
  int end = 0;
  const std::uint32_t* visible = nullptr;  ///< [row / 32][width], with a bit for each row. May be null.
  const float* bias = nullptr;             ///< [row][width], added to the logits; -inf hides. May be null.
};

struct PanelStep {
  const float* queries;  ///< [head_dim][width], already scaled.
  Rows keys;
  Rows values;
  PanelMask mask;
  float* scores;      ///< [key][width], scratch.
  float* output;      ///< [value_dim][width], not yet divided by `sum`.
  float* max;         ///< [width], the largest logit so far.
  float* sum;         ///< [width], the running softmax denominator.
  int peak_exponent;  ///< The largest logit gets P = 2^peak_exponent.
  float softcap;
  Transfer* transfer;
};

struct PanelStepBack {
  const float* keys;      ///< [head_dim][width]
  const float* values;    ///< [value_dim][width]
  const float* ceilings;  ///< [width], the upper bound of log P: 0, or -inf for a dead key.
  Rows queries;           ///< Already scaled.
  Rows out_gradients;
  const QueryTerms* terms;  ///< [query]
  PanelMask mask;
  float* weights;          ///< [query][width], scratch.
  Rows logit_gradients;    ///< Receives dS, with a channel for each of the panel's keys.
  float* key_gradients;    ///< [head_dim][width], added to. If it is null, dV is skipped too.
  float* value_gradients;  ///< [value_dim][width], added to.
  float softcap;
  Transfer* transfer;
};

/// dQ = dS K, the one backward product that sums over keys, and so takes all of a tile's panels at once.
struct QueryGradientStep {
  Rows logit_gradients;         ///< With a channel for each key.
  const float* keys;            ///< [head_dim / width][key][width]: channels lie side by side.
  std::ptrdiff_t group_stride;  ///< Between those groups of channels.
  Rows query_gradients;         ///< Receives whole groups, without the softmax scale.
  int query_count;
};

struct PanelKernel {
  const char* isa;
  int width;
  void (*step)(const PanelStep&);
  void (*step_back)(const PanelStepBack&);
  void (*query_gradients)(const QueryGradientStep&);
  void (*complete)(Transfer&);

  /// Multiplies `count` rows by a panel of [channels][width], into [count][width].
  void (*score)(const Rows& rows, int count, const float* panel, float* scores);

  /// Rounds like the matrix products, so that dP - delta is exactly 0 if a row attends to a single key.
  float (*dot)(const float*, const float*, int count);
};

/// The kernels in this build, and those of them that this processor can run. The fastest comes first.
std::vector<PanelKernel> built_kernels();
std::vector<PanelKernel> supported_kernels();

}  // namespace braid::cpu
