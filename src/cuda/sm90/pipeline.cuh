// Multistage producer-consumer pipelines, and the ping-pong schedule of the consumer warpgroups.
#pragma once

#include <cstdint>

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/sm90/block.h"
#include "cuda/tile/element.cuh"

namespace braid::sm90 {

/// The named barriers of the consumer warps. Number 0 belongs to __syncthreads.
enum MathBarrier : std::uint8_t { kFirstQueries = 1, kFirstPingPong };

/// Counts the whole warp as one arrival, once all its lanes are done.
__device__ __forceinline__ void arrive_as_warp(ptx::Barrier& barrier) {
  __syncwarp();
  if (ptx::elect_one()) barrier.arrive();
}

/// A position in a pipeline. Each producer and each consumer keeps its own.
template <int kStages>
struct PipelineState {
  int stage = 0;
  std::uint32_t phase = 0;  ///< Modulo 2.

  /// The state after that many advances.
  __device__ static PipelineState after(std::uint32_t count) {
    return {static_cast<int>(count % kStages), count / kStages % 2};
  }

  __device__ void advance() {
    if (++stage == kStages) {
      stage = 0;
      phase ^= 1;
    }
  }

  [[nodiscard]] __device__ PipelineState next() const {
    PipelineState copy = *this;
    copy.advance();
    return copy;
  }
};

/// A pipeline's full and empty barriers. The buffers are declared separately because of their alignment.
template <int kStages>
class Pipeline {
 public:
  __device__ void init(int producers, int consumers) {
    for (ptx::Barrier& barrier : full_) barrier.init(producers);
    for (ptx::Barrier& barrier : empty_) barrier.init(consumers);
  }

  /// Waits until the stage is empty. Returns its full barrier, at which the producer must then arrive.
  __device__ ptx::Barrier& acquire(PipelineState<kStages> at) {
    empty_[at.stage].wait(at.phase ^ 1);
    return full_[at.stage];
  }

  __device__ void wait(PipelineState<kStages> at) { full_[at.stage].wait(at.phase); }

  /// Each consumer warp calls this to free the stage and advance its state.
  __device__ void release(PipelineState<kStages>& at) {
    arrive_as_warp(empty_[at.stage]);
    at.advance();
  }

 private:
  ptx::Barrier full_[kStages];
  ptx::Barrier empty_[kStages];
};

/// The two consumer warpgroups alternate at issuing S = Q K^T. Otherwise they can drift into lockstep, and
/// then both run their softmax while the tensor cores idle.
class PingPong {
 public:
  __device__ explicit PingPong(int group) : group_(group) {}

  __device__ void begin() const {
    if (group_ == 1) signal();
  }

  __device__ void wait() const { ptx::sync_threads<kThreads>(kFirstPingPong + group_); }
  __device__ void signal() const { ptx::arrive_with_threads<kThreads>(kFirstPingPong + 1 - group_); }

  /// Consumes the last signal, so that no arrival is pending at exit.
  __device__ void end() const {
    if (group_ == 0) wait();
  }

 private:
  static constexpr int kThreads = kMathWarps * cuda::kWarpSize;

  int group_;
};

}  // namespace braid::sm90
