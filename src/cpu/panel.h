// The SIMD core of CPU attention: one panel of queries takes in one step of keys.
//
// Queries lie along the vector lanes. The softmax then needs no work across lanes, and keys and values are
// only ever broadcast, so any head dim and any number of keys run at full width.
#pragma once

namespace braid::cpu {

/// Arrays marked [n][width] hold a panel's queries side by side, and are aligned to 64 bytes.
struct PanelStep {
  const float* queries;  ///< [head_dim][width], already scaled.
  const float* keys;     ///< [key_count][head_dim]
  const float* values;   ///< [key_count][head_dim]
  const float* bias;     ///< [key_count][width], added to the logits; -inf hides even a NaN. May be null.
  float* scores;         ///< [key_count][width], scratch.
  float* output;         ///< [head_dim][width], not yet divided by `sum`.
  float* max;            ///< [width], the largest logit so far.
  float* sum;            ///< [width], of the weights so far.
  int key_count;
  int head_dim;
  int peak_exponent;  ///< The largest logit weighs 2 to this power.
};

struct PanelKernel {
  const char* isa;
  int width;
  void (*step)(const PanelStep&);
};

// panel.cpp is compiled once for each of these. They are data, so reading one runs none of its instructions.
extern const PanelKernel kAvx512Kernel;
extern const PanelKernel kAvx2Kernel;
extern const PanelKernel kBaselineKernel;

}  // namespace braid::cpu
