// The arguments and the compile-time configurations of the two kernels.
#pragma once

#include "cuda/sm90/backward/params.h"
#include "cuda/sm90/forward/config.h"
#include "cuda/sm90/forward/params.h"

namespace braid::sm90::two_pass {

/// To the key loader, the dQ kernel is a forward kernel whose keys are V and whose values are K. It therefore
/// keeps K for one more step, and zeroes its hidden rows, as dQ += dS K requires.
template <typename Element, cuda::KernelSpec kKernel>
struct QueryConfig : forward::Config<Element, kKernel> {
  static constexpr int kKeyStages = 3;
  static constexpr int kValueStages = 4;

  /// There is no room for a second list's K and V, so a block of 64 queries leaves half a tile empty.
  static constexpr int kLists = 1;

  /// Rounds add to the sums of dQ, and need no carry.
  static constexpr bool kIsForRounds = false;
};

struct QueryKernelParams : forward::QueryParams {
  Table<forward::KeySource, 2> keys;
  Table<CUtensorMap, 2> out_gradients;  ///< For each piece of queries.
  const QueryTerms* terms = nullptr;    ///< [B,H,Sq]
  Output sums{};                        ///< See `Backward::query_sums`.
  int query_count = 0;
  float scale_log2 = 1;
};

static_assert(sizeof(QueryKernelParams) <= 4096, "larger arguments launch slowly");

template <typename ElementType, cuda::KernelSpec kKernel>
struct KeyConfig {
  using Element = ElementType;
  static constexpr int kChannels = kKernel.channels;
  static constexpr int kStepQueries = kKernel.step_rows;
  static constexpr bool kComputesQueries = false;

  /// Q and dO are kept for one more step than in the one-pass kernel.
  static constexpr int kStepStages = 4;

  // The kernel is launched with 168 registers per thread, which setmaxnreg then redistributes.
  static constexpr int kProducerRegisters = 40;
  static constexpr int kMathRegisters = (3 * 168 - kProducerRegisters) / 2;
};

void launch_query_kernel(const cuda::KernelSpec& kernel, const QueryKernelParams& params, DType dtype,
                         int blocks, const cuda::Queue& queue);

void launch_key_kernel(const cuda::KernelSpec& kernel, const backward::Params& params, DType dtype,
                       int blocks, const cuda::Queue& queue);

}  // namespace braid::sm90::two_pass
