// The probes' pass over the keys, which measures what each part weighs and how unevenly each block's keys do,
// and the threshold.
#include <cfloat>
#include <numbers>

#include "cuda/runtime/launch.cuh"
#include "cuda/sparse/sparse.h"
#include "cuda/sparse/tiles.cuh"
#include "cuda/tile/thread_group.cuh"
#include "plan/choose.h"

namespace braid::cuda {
namespace {

/// The keys are permuted as they are gathered, so that each lane of a quad gets the scores of one part. There
/// is one buffer for them, which is filled again while those scores are exponentiated.
template <typename Element>
class ProbePass {
 public:
  /// Two accumulators halve the loads of keys from shared memory. In fp32 their probes would not fit in it.
  static constexpr int kAccumulators = sizeof(Element) == 2 ? 2 : 1;
  static constexpr int kProbes = kAccumulators * kSparseTileRows;
  static constexpr int kKeyBlocks = 16;

  using Work = ProbeWork<kProbes, kKeyBlocks>;

  /// No GPU before Hopper has the shared memory for three, so there the kernel may use more registers.
  static constexpr int kBlocksPerSm = sizeof(Element) == 2 && ptx::kHasHopperInstructions ? 3 : 2;

  struct Shared {
    SparseTile<Element, kProbes> probes;
    SparseTile<Element, sparse::kBlockRows> keys;
  };

  __device__ __forceinline__ static void run(const sparse::Sample& sample, Shared& shared) {
    const int channels = sample.signature.head_dim;
    const int end_probe = sample.weighed.end_block();
    const Work work = Work::of_thread_block(sample.weighed.first_head, sample.weighed.first_block);
    const OrderedRows<Element> keys(sample.keys, work.head / sample.group_heads());
    const auto is_live = [&](int block) { return block * sparse::kBlockRows < keys.live(); };
    if (work.first_probe >= sample.queries.live_blocks() || !is_live(work.first_key_block)) return;

    const auto own_key = [&](int block) {
      return keys.row_at(block * sparse::kBlockRows + key_in_column<sparse::kPartRows>(Gather::own_row()));
    };
    Gather::start(shared.probes, sample.probes,
                  {.row = work.first_probe + Gather::own_row(), .head = work.head}, end_probe, channels);
    Gather::start(shared.keys, keys.locate(own_key(work.first_key_block)), channels);

#pragma unroll 1
    for (int block = work.first_key_block;; ++block) {
      const int next_key = own_key(block + 1);
      Scores scores[kAccumulators]{};
      sm80::await_fetches();
      add_scores(scores, shared.probes, first_row(), shared.keys);
      __syncthreads();
      const bool has_next = (block + 1) % kKeyBlocks != 0 && is_live(block + 1);
      if (has_next) Gather::start(shared.keys, keys.locate(next_key), channels);

      to_logits(scores, sample.scale, keys.live() - block * sparse::kBlockRows);
      PartWeights own[kRows];
#pragma unroll
      for (int row = 0; row < kRows; ++row) own[row] = weigh(scores[row / kLaneRows], row % kLaneRows);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        if (const int probe = work.first_probe + first_row() + warp_row(row); probe < end_probe) {
          sparse::BlockWeights& target = sample.weights_of(work.head, probe)[block];
          target.offsets[own_part()] = own[row].offset;
          if (own_part() == 0) target.deviation = own[row].deviation;
        }
      }
      if (!has_next) return;
    }
  }

 private:
  using Scores = Accumulator<sparse::kBlockRows>;
  static constexpr int kRows = kAccumulators * kLaneRows;  ///< Of each lane.
  static_assert(Scores::kPerRow == sparse::kPartRows);

  /// A lane's share of a BlockWeights.
  struct PartWeights {
    float deviation;
    std::int16_t offset;
  };

  // No register is free to keep these.
  __device__ static int first_row() {
    return static_cast<int>(ptx::fresh_thread_index() / kWarpSize) * kAccumulators * kWarpRows;
  }
  __device__ static int own_part() { return ptx::fresh_lane_index() % kQuadLanes; }

  /// They are in base 2, and -inf from key `live` on.
  __device__ __forceinline__ static void to_logits(Scores (&scores)[kAccumulators], float scale, int live) {
    const float factor = scale * std::numbers::log2e_v<float>;
    for (Scores& some : scores)
      some.for_each([&](float& score, int /*row*/, int /*index*/) { score = __fmul_rn(score, factor); });
    if (live >= sparse::kBlockRows) return;
    const int own_live = live - own_part() * sparse::kPartRows;
    for (Scores& some : scores) {
      some.for_each([&](float& score, int /*row*/, int index) {
        if (index >= own_live) score = -kInfinity;
      });
    }
  }

  __device__ __forceinline__ static PartWeights weigh(Scores& logits, int row) {
    const float own_max = fmaxf(logits.row_max(row), -FLT_MAX);
    float own_sum = 0;
#pragma unroll
    for (int index = 0; index < Scores::kPerRow; ++index)
      own_sum += logits.at(row, index) = ptx::exp2(logits.at(row, index) - own_max);

    const float highest = lane_max<kQuadLanes>(own_max);
    const float factor = ptx::exp2(own_max - highest);
    const float total = lane_sum<kQuadLanes>(own_sum * factor);
    float own_deviation = 0;
#pragma unroll
    for (int index = 0; index < Scores::kPerRow; ++index)
      own_deviation += fabsf(fmaf(logits.at(row, index), factor, total * (-1.0F / sparse::kBlockRows)));

    constexpr float kToNatural = std::numbers::ln2_v<float>;
    const float deviation =
        ptx::log2(fmaxf(lane_sum<kQuadLanes>(own_deviation), total * sparse::BlockWeights::kLeastDeviation));
    return {
        (highest + deviation) * kToNatural,
        sparse::BlockWeights::encode(((own_max - highest) + ptx::log2(own_sum) - deviation) * kToNatural)};
  }
};

template <typename Element>
__global__ void __launch_bounds__(kSparseThreads, ProbePass<Element>::kBlocksPerSm)
    weigh_blocks_kernel(const __grid_constant__ sparse::Sample sample) {
  follow_previous_kernel();
  ProbePass<Element>::run(sample,
                          dynamic_shared<typename ProbePass<Element>::Shared, sm80::kMostSharedBytes>());
}

constexpr int kRankingWarps = 8;

/// A warp for each probe.
__global__ void __launch_bounds__(kRankingWarps* kWarpSize)
    rank_probes_kernel(const __grid_constant__ sparse::Sample sample) {
  follow_previous_kernel();
  const int probe = static_cast<int>(blockIdx.x) * kRankingWarps + warp_index();
  if (probe < sample.weighed.heads * sample.weighed.blocks) plan::rank_probe<WholeWarp>(sample, probe);
}

constexpr int kThresholdThreads = 1024;

__global__ void __launch_bounds__(kThresholdThreads)
    threshold_kernel(const __grid_constant__ sparse::Sample sample) {
  __shared__ plan::RadixSelect select;
  follow_previous_kernel();
  plan::find_threshold<WholeBlock<kThresholdThreads>>(sample, select);
}

}  // namespace

void weigh_blocks(const sparse::Sample& sample, const Queue& queue) {
  const int heads = sample.weighed.heads;
  const int blocks = sample.weighed.blocks;
  visit_activation_type(sample.signature.dtype, [&]<typename Element>(Element) {
    using Pass = ProbePass<Element>;
    launch_early(weigh_blocks_kernel<Element>,
                 Pass::Work::template grid<typename Pass::Shared>(heads, blocks, sample.keys.blocks()), queue,
                 sample);
  });
  launch_early(rank_probes_kernel, {dim3(ceil_div(heads * blocks, kRankingWarps)), kRankingWarps * kWarpSize},
               queue, sample);
}

void find_threshold(const sparse::Sample& sample, const Queue& queue) {
  launch_early(threshold_kernel, {1, kThresholdThreads}, queue, sample);
}

}  // namespace braid::cuda
