// The mainloop of the 8-bit mma.sync kernel. Each of eight warps has 16 of a tile's queries.
//
// Both products are in int8, which GeForce cards run at four times the rate of bf16 with fp32 sums. The next
// key block is loaded during a step.
#pragma once

#include "cuda/attention/forward/epilogue.cuh"
#include "cuda/attention/forward/query_preparation.cuh"
#include "cuda/attention/forward/warp_scratch.cuh"
#include "cuda/quant/queries.cuh"
#include "cuda/quant/softmax.cuh"
#include "cuda/sm80/eight_bit/params.h"
#include "cuda/sm80/fetch.cuh"
#include "cuda/sm80/product.cuh"
#include "cuda/sm80/shared_iterator.cuh"

namespace braid::sm80::eight_bit {

using quant::kBlockKeys;
using quant::kChannels;

inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * cuda::kWarpSize;
inline constexpr int kTileRows = kWarps * cuda::kWarpRows;

/// The first half of the warps lead the others by part of a step, and load the key blocks. The last warp
/// posts the steps, as the leading ones have no time to spare.
inline constexpr int kLeadThreads = kThreads / 2;

/// The named barriers. Number 0 belongs to __syncthreads.
enum StepBarrier : std::uint8_t { kBlockLanded = 1, kStageFree, kOthersMayBegin };

/// While one step runs and the next is loaded, a third is posted.
inline constexpr int kSlots = 3;

/// The start of a StoredBlock.
struct Stage {
  quant::Block block;
  quant::RowScales row_scales;
};

template <typename Element>
struct Shared {
  using QueryTile = cuda::SwizzledTile<Element, kTileRows, kChannels>;

  Stage stages[2];
  union {
    quant::QueryResiduals residuals;
    cuda::WarpScratch<Element> scratch;
  } warps[kWarps];
  SharedIterator<std::byte, plan::Side::kQueries, kTileRows, kBlockKeys, kSlots, plan::StepEnd::kOnGrid>
      shared_iterator;
  cuda::QueryWorkTile work;
  cuda::RowSource query_rows;

  /// Q is in registers before the second key block is loaded.
  __device__ QueryTile& queries() {
    static_assert(sizeof(QueryTile) <= sizeof(Stage));
    return reinterpret_cast<QueryTile&>(stages[1]);
  }
};

/// The MMAs skip the channels from kWidth on.
template <typename Element, int kWidth>
class Mainloop {
 public:
  __device__ Mainloop(const Params& params, Shared<Element>& shared)
      : params_(params), shared_(shared), warp_(cuda::warp_index()) {}

  __device__ __forceinline__ void run() {
    if (warp_ == 0) take_tile(params_.plan.work(static_cast<int>(blockIdx.x)));
    __syncthreads();
    if (!cuda::any_lane(work().live.any())) return;
    softmax_.reset();
    for (int shift_group = 0; shift_group < params_.plan.shift_groups.size(); ++shift_group) {
      begin_shift_group(shift_group);
      bool goes_on = shared_.shared_iterator.step(0).exists();
      for (int slot = 0, stage = 0; goes_on; slot = next(slot), stage ^= 1) goes_on = step(slot, stage);
      __syncthreads();
    }
    store_tile();
  }

 private:
  static constexpr int kTopWeight = UINT8_MAX - 1;  ///< It may be rounded up.
  static constexpr int kDepth = quant::Queries::kDepth;

  /// Integer sums start from the bits of this float. Any within +-2^22 is then that float plus the sum, and
  /// needs no conversion, which some GPUs run at an eighth of the rate of an FMA.
  static constexpr float kOrigin = 0x1.8p23F;
  static_assert(kBlockKeys * UINT8_MAX * -INT8_MIN < 1 << 22);

  /// The largest logit for one unit of an integer score that `uniform_step` takes. It subtracts kOrigin times
  /// that, whose rounding error changes the weights by up to 0.15%.
  static constexpr float kLargestUnit = 0x1p-9F;

  /// The columns that are multiplied side by side, so that no MMA waits for the one before it.
  static constexpr int kKeysAtOnce = 32;
  static constexpr int kChannelsAtOnce = 32;

  using Softmax = quant::Softmax<kTopWeight>;
  using Logits = cuda::Accumulator<kBlockKeys>;
  using Weights = cuda::Operand<std::uint8_t, kBlockKeys>;

  __device__ static int next(int slot) { return slot + 1 == kSlots ? 0 : slot + 1; }

  __device__ void await_block() const {
    if (leads()) {
      ptx::wait_for_copies();
      ptx::sync_threads<kLeadThreads>(kBlockLanded);
    } else {
      ptx::arrive_with_threads<kThreads>(kStageFree);
      ptx::sync_threads<kThreads>(kOthersMayBegin);
    }
  }

  /// The leading warps call this midway through a step. It lets the others begin that step.
  __device__ __forceinline__ void fetch_next(int slot, int stage) {
    ptx::sync_threads<kThreads>(kStageFree);
    ptx::arrive_with_threads<kThreads>(kOthersMayBegin);
    fetch_block(next(slot), stage ^ 1);
  }

  /// What `uniform_step` needs of a lane's two rows.
  struct Peaks {
    float products[cuda::kLaneRows];  ///< The largest, with its origin.
    float units[cuda::kLaneRows];     ///< The logit of a product of 1.
    float logits[cuda::kLaneRows];    ///< The largest, with the row's bias and the log of the values' scale.
  };

  /// Returns whether another step follows. ptxas interleaves the MMAs with other work only within a basic
  /// block, so all that can go wrong shares one branch, between the two products.
  __device__ __forceinline__ bool step(int slot, int number) {
    await_block();
    const Step& step = shared_.shared_iterator.step(slot);
    Stage& stage = shared_.stages[number];
    const quant::Block& block = stage.block;
    // NOLINTBEGIN(readability-implicit-bool-conversion): && and || would branch.
    const bool is_masked = step.dense | (step.mask != Step::kNoMask);
    Logits products = multiply_keys(stage);
    const Peaks peaks = find_peaks(products, stage);
    const bool is_uniform = (block.common_key_scale > 0) & (block.common_value_scale > 0) &
                            (peaks.units[0] + peaks.units[1] <= kLargestUnit);
    const bool is_rare = cuda::any_lane(is_masked | !is_uniform | softmax_.must_rebase(peaks.logits));
    // NOLINTEND(readability-implicit-bool-conversion)
    if (leads()) fetch_next(slot, number);
    if (warp_ == kWarps - 1) shared_.shared_iterator.post(next(next(slot)));
    const bool goes_on = shared_.shared_iterator.step(next(slot)).remaining > 0;
    if (is_rare) [[unlikely]] {
      general_step(products, step, stage);
    } else {
      uniform_step(products, peaks, stage);
    }
    return cuda::any_lane(goes_on);
  }

  /// Q K^T, plus kOrigin.
  [[nodiscard]] __device__ __forceinline__ Logits multiply_keys(Stage& stage) const {
    const auto keys = operand<Side::kRight, Depth::kChannels>(stage.block.keys);
    Logits products;
#pragma unroll
    for (int first = 0; first < kBlockKeys; first += kKeysAtOnce) {
      multiply<kKeysAtOnce, kWidth>(queries_.codes, keys, first).for_each([&](float sum, int row, int index) {
        products.at(row, first / cuda::kQuadLanes + index) = sum;
      });
    }
    return products;
  }

  /// Positive floats order like their bits, and Hopper has a maximum of three integers.
  [[nodiscard]] __device__ __forceinline__ Peaks find_peaks(Logits& products, const Stage& stage) const {
    int highest[cuda::kLaneRows] = {};
    products.for_each([&](float product, int row, int /*index*/) {
      highest[row] = max(highest[row], __float_as_int(product));
    });
    Peaks peaks;
#pragma unroll
    for (int row = 0; row < cuda::kLaneRows; ++row) {
      peaks.products[row] = cuda::lane_max<cuda::kQuadLanes>(__int_as_float(highest[row]));
      peaks.units[row] = queries_.terms.factors[row] * stage.block.common_key_scale;
      peaks.logits[row] = fmaf(peaks.products[row] - kOrigin, peaks.units[row],
                               stage.row_scales.logs[0] + queries_.terms.biases[row]);
    }
    return peaks;
  }

  /// For a block whose keys share a scale, as do its values, and that has no mask. One FMA takes each
  /// product, with its origin, to the exponent of its weight.
  __device__ __forceinline__ void uniform_step(Logits& products, const Peaks& peaks, Stage& stage) {
    const cuda::RowFactors factors = softmax_.factors_of(peaks.logits);
    products.for_each([&](float& product, int row, int /*index*/) {
      const float slope = peaks.units[row] * std::numbers::log2e_v<float>;
      product = ptx::exp2(fmaf(product, slope, fmaf(-peaks.products[row], slope, log2f(kTopWeight))));
    });
    const Weights weights = to_codes(products);
    add_values(weights, stage.block, factors);
    softmax_.add_sums(sum_rows(weights, stage.row_scales.inverses[0]), factors);
  }

  /// This lane's part of each row's sum, times `factor`.
  __device__ __forceinline__ static Softmax::Sums sum_rows(const Weights& weights, float factor) {
    unsigned sums[cuda::kLaneRows] = {};
#pragma unroll
    for (const ptx::Fragment& fragment : weights.fragments) {
#pragma unroll
      for (int part = 0; part < 4; ++part)
        sums[part % 2] = __dp4a(fragment.registers[part], 0x01010101U, sums[part % 2]);
    }
    return {{static_cast<float>(sums[0]) * factor, static_cast<float>(sums[1]) * factor}};
  }

  /// Every key may have its own scales. The logits include the logs of the values', but not the rows' biases.
  __device__ __forceinline__ void general_step(Logits& logits, const Step& step, Stage& stage) {
    quant::for_each_score(logits, stage.block.key_scales,
                          [](float& logit, int /*row*/, int /*index*/, float scale) {
                            logit = fmaf(logit, scale, -kOrigin * scale);
                          });
    quant::for_each_score(logits, stage.row_scales.logs,
                          [&](float& logit, int row, int /*index*/, float log) {
                            logit = fmaf(logit, queries_.terms.factors[row], log);
                          });
    queries_.refine(logits, stage.block, residuals());
    if (step.is_dense()) add_dense_mask(logits, step);
    if (step.is_masked()) cuda::hide_scores(logits, shared_.shared_iterator.mask_of(step, first_row()));

    const float peaks[] = {cuda::lane_max<cuda::kQuadLanes>(logits.row_max(0)),
                           cuda::lane_max<cuda::kQuadLanes>(logits.row_max(1))};
    const auto [upper, lower] = queries_.terms.biases;
    const cuda::RowFactors factors = softmax_.step_factors({peaks[0] + upper, peaks[1] + lower}, output_);
    softmax_.add_sums(Softmax::exponentiate(logits, peaks, stage.row_scales.inverses), factors);
    const Weights weights = to_codes(logits);
    ptx::keep_order();  // Overlapped with the exponentials, P V would spill here.
    add_values(weights, stage.block, factors);
  }

  /// Byte 1 of the result is floor(weight + u), where u is spread evenly over (0, 1) by the bit-reversed
  /// `index`. Rounding to nearest would drop all weights under 1/2, which together can be 1% of a row, and
  /// bias it.
  __device__ __forceinline__ static std::uint32_t dithered(float weight, int index) {
    const float u = (static_cast<float>(__brev(index) >> 27) + 0.5F) / Logits::kPerRow;
    return __float_as_uint(weight + (0x1.8p15F + u));
  }

  __device__ __forceinline__ static Weights to_codes(const Logits& weights) {
    Weights codes;
#pragma unroll
    for (int index = 0; index < Logits::kPerRow; index += 4) {
#pragma unroll
      for (int row = 0; row < cuda::kLaneRows; ++row) {
        const auto two = [&](int first) {
          return __byte_perm(dithered(weights.at(row, first), first),
                             dithered(weights.at(row, first + 1), first + 1), 0x51);
        };
        codes.set_four(row, index, __byte_perm(two(index), two(index + 2), 0x5410));
      }
    }
    return codes;
  }

  /// left * right^T for kColumns from `first` on, over the first kEnd of the depth. Each sum has kOrigin
  /// added.
  template <int kColumns, int kEnd, typename Byte, int kExtent, typename Right>
  __device__ __forceinline__ static cuda::Accumulator<kColumns> multiply(
      const cuda::Operand<Byte, kExtent>& left, const Right& right, int first) {
    const int origin = __float_as_int(kOrigin);
    int4 sums[kColumns / 8];
    for (int4& four : sums) four = {origin, origin, origin, origin};
#pragma unroll
    for (int depth = 0; depth < kEnd; depth += kDepth) {
#pragma unroll
      for (int column = 0; column < kColumns; column += 16) {
        const ptx::Fragment columns = right(first + column, depth);
#pragma unroll
        for (int half = 0; half < 2; ++half)
          ptx::mma_bytes<Byte>(sums[column / 8 + half], left.fragments[depth / kDepth],
                               half_of(columns, half));
      }
    }
    cuda::Accumulator<kColumns> floats{};
#pragma unroll
    for (int index = 0; index < kColumns / 8; ++index) {
      const int4 own = sums[index];
      floats.with_four(index, [&](float4& four) {
        four = {__int_as_float(own.x), __int_as_float(own.y), __int_as_float(own.z), __int_as_float(own.w)};
      });
    }
    return floats;
  }

  /// The mask passes through the memory that holds the residuals.
  __device__ __forceinline__ void add_dense_mask(Logits& logits, const Step& step) const {
    const quant::QueryCodes kept{{residuals()[0], residuals()[1], residuals()[2], residuals()[3]}};
    __syncwarp();
    const Input& mask = params_.plan.dense_mask;
    scratch().slab.add_to(
        logits, mask,
        cuda::DenseBlock::of(mask, work().tile, first_row(), step.first, min(step.remaining, kBlockKeys)));
    residuals().store(kept);
  }

  __device__ __forceinline__ void add_values(const Weights& weights, quant::Block& block,
                                             const cuda::RowFactors& factors) {
    const auto values = operand<Side::kRight, Depth::kChannels>(block.values);
#pragma unroll
    for (int channel = 0; channel < kWidth; channel += kChannelsAtOnce) {
      multiply<kChannelsAtOnce, kBlockKeys>(weights, values, channel)
          .for_each([&](float sum, int row, int index) {
            float& total = output_.at(row, channel / cuda::kQuadLanes + index);
            total = fmaf(sum - kOrigin, factors.values[row], total);
          });
    }
  }

  __device__ __forceinline__ void fetch_block(int slot, int stage) {
    const Step& step = shared_.shared_iterator.step(slot);
    if (!step.exists()) return;
    constexpr int kChunks = sizeof(Stage) / sizeof(uint4);
    const unsigned thread = ptx::fresh_thread_index();
    const auto* const source = reinterpret_cast<const uint4*>(step.sources[0].first) + thread;
    auto* const target = reinterpret_cast<uint4*>(&shared_.stages[stage]) + thread;
#pragma unroll
    for (int done = 0; done < kChunks; done += kLeadThreads) {
      if (done + kLeadThreads <= kChunks || done + thread < kChunks)
        ptx::copy_async(target + done, source + done);
    }
  }

  __device__ void take_tile(const plan::Tile& tile) {
    const forward::QuerySource& source = params_.queries[tile.rows.piece];
    shared_.work.template describe<Element>(params_, source.info, tile, 0);
    if (ptx::elect_one()) shared_.query_rows = cuda::RowSource::of<Element>(source.q, tile.first_site());
    __syncwarp();
    shared_.work.template hide_rows<Element, kChannels>(params_.value_dim);
  }

  __device__ __forceinline__ void begin_shift_group(int shift_group) {
    fetch<kWarps>(shared_.queries(), shared_.query_rows, work().live, {0, params_.head_dim});
    if (warp_ == 0) {
      const plan::Tile& tile = work().tile;
      if (ptx::elect_one()) shared_.work.shift_group = shift_group;
      shared_.shared_iterator.begin({&params_.plan, params_.keys.data(), tile.sample, work().key_head}, tile,
                                    params_.plan.shift_groups[shift_group], work().live);
      shared_.shared_iterator.post(1);
    }
    await_fetches();
    if (leads()) fetch_block(0, 0);
    if (const cuda::QueryPreparation preparation(params_, work(), shared_.queries());
        preparation.changes_rows()) {
      preparation.template run<2>({warp_, kWarps});
      __syncthreads();
    }
    residuals().store(queries_.take(shared_.queries(), first_row(), calibration(),
                                    params_.scales_first ? params_.logit_scale : params_.scale.natural));
  }

  __device__ __forceinline__ void store_tile() {
    softmax_.reduce_sums();
    cuda::RowStats row_stats[] = {softmax_.stats(0), softmax_.stats(1)};
    output_.scale_rows({softmax_.normalizer(0), softmax_.normalizer(1)});
    quant::restore_values(output_, row_stats, calibration());
    const cuda::Carry<kChannels> carry(params_.round,
                                       std::int64_t{params_.plan.index_of(work().tile)} * kWarps + warp_,
                                       scratch().shared_stats);
    carry.fetch_rows();
    constexpr cuda::SoftmaxScale kScale = Softmax::kScale;
    constexpr cuda::EpilogueConfig kEpilogue{.precision = Precision::kEightBit, .may_keep_remainders = false};
    cuda::epilogue<kEpilogue, Element>(params_, kScale,
                                       {work(), first_row(), params_.value_dim, carry, scratch().staging},
                                       output_, row_stats);
  }

  [[nodiscard]] __device__ const quant::Calibration& calibration() const {
    return params_.quantized.calibration(work().tile.sample, work().key_head);
  }

  [[nodiscard]] __device__ bool leads() const { return warp_ < kWarps / 2; }
  [[nodiscard]] __device__ int first_row() const { return warp_ * cuda::kWarpRows; }
  [[nodiscard]] __device__ const cuda::QueryWorkTile& work() const { return shared_.work; }
  [[nodiscard]] __device__ auto& scratch() const { return shared_.warps[warp_].scratch; }
  [[nodiscard]] __device__ auto& residuals() const { return shared_.warps[warp_].residuals; }

  const Params& params_;
  Shared<Element>& shared_;
  int warp_;
  quant::Queries queries_;
  Softmax softmax_;
  quant::Output output_{};
};

}  // namespace braid::sm80::eight_bit
