// The SIMD core of CPU attention: one panel of queries takes in one step of keys.
//
// Queries lie along the vector lanes. The softmax then needs no work across lanes, and keys and values are
// only ever broadcast, so any head dim and any number of keys run at full width. The backward pass has a
// panel of keys take in a step of queries.
#pragma once

#include "common/query_terms.h"

namespace braid::cpu {

/// Arrays marked [n][width] hold a panel's queries side by side, and are aligned to 64 bytes.
struct PanelStep {
  const float* queries;  ///< [head_dim][width], already scaled.
  const float* keys;     ///< [key_count][head_dim]
  const float* values;   ///< [key_count][value_dim]
  const float* bias;     ///< [key_count][width], added to the logits; -inf hides even a NaN. May be null.
  float* scores;         ///< [key_count][width], scratch.
  float* output;         ///< [value_dim][width], not yet divided by `sum`.
  float* max;            ///< [width], the largest logit so far.
  float* sum;            ///< [width], of the weights so far.
  int key_count;
  int head_dim;
  int value_dim;
  int peak_exponent;  ///< The largest logit weighs 2 to this power.
};

/// Arrays marked [n][width] hold a panel's keys side by side. P is the head dim, rounded up to the width.
struct PanelStepBack {
  const float* keys;           ///< [head_dim][width]
  const float* values;         ///< [value_dim][width]
  const float* key_rows;       ///< [P / width][key][width]: the keys again, with their channels side by side.
  const float* ceilings;       ///< [width], of the log of a weight: 0, or -inf for a dead key.
  const float* queries;        ///< [query_count][head_dim], already scaled.
  const float* out_gradients;  ///< [query_count][value_dim]
  const QueryTerms* terms;     ///< [query_count]
  const float* bias;           ///< [query_count][width], as in a PanelStep.
  float* weights;              ///< [query_count][width], scratch.
  float* logit_gradients;      ///< [query_count][width], scratch.
  float* key_gradients;        ///< [head_dim][width], added to. If it is null, the next is left alone too.
  float* value_gradients;      ///< [value_dim][width], added to.
  float* query_gradients;      ///< [query_count][P], added to, less the scale.
  int query_count;
  int head_dim;
  int value_dim;
};

struct PanelKernel {
  const char* isa;
  int width;
  void (*step)(const PanelStep&);
  void (*step_back)(const PanelStepBack&);
};

// panel.cpp is compiled once for each of these. They are data, so reading one runs none of its instructions.
extern const PanelKernel kAvx512Kernel;
extern const PanelKernel kAvx2Kernel;
extern const PanelKernel kBaselineKernel;

}  // namespace braid::cpu
