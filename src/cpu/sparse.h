// The stages of sparse attention on the CPU. ir/backend.h says what each does.
#pragma once

#include "cpu/panel.h"
#include "ir/sparse.h"

namespace braid::cpu {

void regroup(const sparse::Sample& sample, const PanelKernel& kernel, int threads);

void weigh_blocks(const sparse::Sample& sample, const PanelKernel& kernel, int threads);
void find_threshold(const sparse::Sample& sample);
void fit_summaries(const sparse::Sample& sample, const sparse::QueryBatch& batch, const PanelKernel& kernel,
                   int threads);

void summarize(const sparse::Sample& sample, const sparse::KeyBatch& batch, int threads);
void gather_queries(const sparse::Sample& sample, const sparse::QueryBatch& batch, int threads);
void combine(const sparse::Sample& sample, const sparse::QueryBatch& batch, int threads);

}  // namespace braid::cpu
