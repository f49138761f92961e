#include "cpu/backward.h"

#include <omp.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <thread>
#include <vector>

#include "cpu/buffer.h"
#include "cpu/mask_gradient.h"
#include "cpu/rowwise.h"
#include "cpu/stage.h"
#include "cpu/tile.h"
#include "plan/dq_semaphore.h"

namespace braid::cpu {
namespace {

constexpr int kStepQueries = kStepKeys;

struct HostAtomics {
  static int read(int* flag, int old) {
    for (;; std::this_thread::yield()) {
      if (const int value = std::atomic_ref(*flag).load(std::memory_order_acquire); value != old)
        return value;
    }
  }

  static void write(int* flag, int value) { std::atomic_ref(*flag).store(value, std::memory_order_release); }
};

/// The state that all threads share.
struct Job {
  const Backward& problem;
  const plan::Plan& plan;
  Input seen_keys;
  const PanelKernel& kernel;
  int query_count;
  std::vector<QueryTerms> terms{};  ///< [B,H,Sq]
  std::vector<int> semaphores{};

  [[nodiscard]] std::ptrdiff_t first_term(int sample, int head) const {
    return (std::ptrdiff_t{sample} * problem.forward.signature.heads + head) * query_count;
  }
};

QueryTerms measure_query(const Job& job, std::size_t index, Site site) {
  const Backward& problem = job.problem;
  const QueryOperand& piece = problem.forward.queries[index];
  const ResultGradients& gradients = problem.results[index];
  const float* lse = piece.lse.at<float>(site);
  const int channels = problem.forward.signature.value_dim;
  Row out;
  Row gradient;
  load_row(piece.out.as_input(), site, channels, out.data());
  load_row(gradients.out, site, channels, gradient.data());
  float delta = job.kernel.dot(out.data(), gradient.data(), channels);
  if (gradients.lse.present()) delta -= *gradients.lse.at<float>(site);
  return QueryTerms::of(lse, problem.forward.keeps_remainders, delta);
}

/// Computes each query's QueryTerms, and zeroes the dQ accumulator in the first round.
void prepare_queries(Job& job, int threads) {
  const Forward& forward = job.problem.forward;
  job.terms.resize(job.first_term(forward.signature.samples, 0));
  int first_query = 0;
  for (std::size_t index = 0; index < forward.queries.size(); ++index) {
    const Extent& extent = forward.queries[index].extent;
    for_each_position(extent, threads, [&](Site site) {
      for (; site.head < extent.heads; ++site.head) {
        job.terms[job.first_term(site.sample, site.head) + first_query + site.row] =
            measure_query(job, index, site);
        if (forward.round.is_first)
          std::fill_n(job.problem.query_sums.from_row(first_query).at<float>(site), extent.channels, 0.0F);
      }
    });
    first_query += extent.rows;
  }
}

/// One thread's buffers, and its mainloop over a key tile.
class KeyWorker {
 public:
  explicit KeyWorker(Job& job)
      : stepper_(job.plan, job.kernel.width),
        job_(job),
        forward_(job.problem.forward),
        layout_{job.kernel.width, forward_.signature.head_dim},
        value_layout_{job.kernel.width, forward_.signature.value_dim},
        padded_channels_(round_up(layout_.channels, layout_.width)),
        keys_(kTileRows * layout_.channels),
        values_(kTileRows * value_layout_.channels),
        key_rows_(kTileRows * padded_channels_),
        ceilings_(kTileRows),
        key_gradients_(kTileRows * layout_.channels),
        value_gradients_(kTileRows * value_layout_.channels),
        stage_(job.kernel, forward_.signature, forward_.scale),
        query_gradients_(kStepQueries, padded_channels_),
        logit_gradients_(kStepQueries, kTileRows),
        weights_(kStepQueries * layout_.width) {}

  void run(const plan::Tile& tile) {
    tile_ = tile;
    std::fill_n(key_gradients_.data(), padded_rows() * layout_.channels, 0.0F);
    std::fill_n(value_gradients_.data(), padded_rows() * value_layout_.channels, 0.0F);
    const bool any_live = load_keys();
    plan::DqSemaphore<HostAtomics> semaphore(job_.semaphores.data(), job_.plan, tile);
    const int group = forward_.signature.heads / forward_.signature.key_heads;
    for (int member = 0; any_live && member < group; ++member) {
      plan::Tile of_head = tile;
      of_head.head = head_ = tile.head * group + member;
      const auto is_live = [&](int row) { return row_is_live(row); };
      const auto add_step = [&](const plan::StepRun& step, const plan::Bits& seen) {
        if (!take_step(step, seen)) return;
        const int position = member * job_.query_count + step.first_key;
        semaphore.enter(position, position + step.keys.size());
        add_query_gradients(step, seen);
        semaphore.leave(position + step.keys.size());
      };
      stepper_.for_each_step(of_head, job_.plan.shift_groups[0], is_live, add_step);
    }
    if (targets().k.present()) store_gradients();
    semaphore.finish();
  }

 private:
  [[nodiscard]] const KeyOperand& piece() const { return forward_.keys[tile_.rows.piece]; }
  [[nodiscard]] const KeyValueGradients& targets() const { return job_.problem.keys[tile_.rows.piece]; }
  [[nodiscard]] int padded_rows() const { return round_up(tile_.rows.size(), layout_.width); }
  [[nodiscard]] Site site_of(int row) const { return {tile_.sample, tile_.rows.begin + row, tile_.head}; }
  [[nodiscard]] bool row_is_live(int row) const {
    return row < tile_.rows.size() && is_live(piece().mask, site_of(row)) &&
           is_live(job_.seen_keys, {tile_.sample, tile_.first_query + row, tile_.head});
  }

  /// Dead keys are zeroed, since P = 0 would not cancel a NaN. Returns whether any key is live.
  bool load_keys() {
    const auto [width, channels] = layout_;
    bool any_live = false;
    for (int row = 0; row < padded_rows(); ++row) {
      const bool live = row_is_live(row);
      any_live |= live;
      ceilings_.data()[row] = live ? 0 : -kInfinity;
      Row key;
      Row value;
      std::fill_n(key.data(), padded_channels_, 0.0F);
      if (!live) std::fill_n(value.data(), value_layout_.channels, 0.0F);
      if (live) {
        load_row(piece().k, site_of(row), channels, key.data());
        load_row(piece().v, site_of(row), value_layout_.channels, value.data());
      }
      layout_.scatter(key.data(), keys_.data(), row);
      value_layout_.scatter(value.data(), values_.data(), row);
      for (int first = 0; first < channels; first += width)
        std::copy_n(&key[first], width, key_rows_.data() + first * kTileRows + row * width);
    }
    return any_live;
  }

  /// Queries that see none of the keys are zeroed, for the same reason.
  void load_queries(const plan::StepRun& step, const plan::Bits& seen) {
    const QueryOperand& source = forward_.queries[step.keys.piece];
    stage_.load({{source.q, job_.problem.results[step.keys.piece].out}, source.extent.rows}, tile_.sample,
                head_, step.keys);
    const QueryTerms* terms = &job_.terms[job_.first_term(tile_.sample, head_) + step.first_key];
    for (int index = 0; index < step.keys.size(); ++index) {
      terms_[index] = seen.has(index) ? terms[index] : QueryTerms{};
      if (terms_[index].lse == kInfinity) stage_.clear(index);
    }
  }

  /// Returns false if the whole step is masked.
  bool take_step(const plan::StepRun& step, const plan::Bits& seen) {
    load_queries(step, seen);
    if (step.hides || step.dense) {  // dS must be 0 wherever a panel skips the step.
      for (int index = 0; index < step.keys.size(); ++index) logit_gradients_.clear(index);
    }
    int begin = kTileRows;
    int end = 0;
    for (int first = 0; first < tile_.rows.size(); first += layout_.width) {
      const PanelMask mask = stepper_.mask_of(step, first);
      if (mask.begin == mask.end) continue;
      begin = std::min(begin, first);
      end = std::min(first + layout_.width, tile_.rows.size());
      job_.kernel.step_back({.keys = keys_.data() + first * layout_.channels,
                             .values = values_.data() + first * value_layout_.channels,
                             .ceilings = ceilings_.data() + first,
                             .queries = stage_.rows(0),
                             .out_gradients = stage_.rows(1),
                             .terms = terms_.data(),
                             .mask = mask,
                             .weights = weights_.data(),
                             .logit_gradients = logit_gradients_.channels(first, end),
                             .key_gradients = targets().k.present()
                                                  ? key_gradients_.data() + first * layout_.channels
                                                  : nullptr,
                             .value_gradients = value_gradients_.data() + first * value_layout_.channels,
                             .softcap = forward_.softcap,
                             .transfer = stage_.transfer()});
    }
    if (end == 0) return false;
    job_.kernel.query_gradients({.logit_gradients = logit_gradients_.channels(begin, end),
                                 .keys = key_rows_.data() + begin * layout_.width,
                                 .group_stride = kTileRows * layout_.width,
                                 .query_gradients = query_gradients_.all(),
                                 .query_count = step.keys.size()});
    return true;
  }

  void add_query_gradients(const plan::StepRun& step, const plan::Bits& seen) {
    for (int index = 0; index < step.keys.size(); ++index) {
      if (!seen.has(index)) continue;
      const float* gradient = query_gradients_[index];
      float* sum = job_.problem.query_sums.at<float>({tile_.sample, step.first_key + index, head_});
      for (int channel = 0; channel < layout_.channels; ++channel) sum[channel] += gradient[channel];
    }
  }

  void store_gradients() {
    for (int row = 0; row < tile_.rows.size(); ++row) {
      const auto store = [&](const PanelLayout& layout, Buffer& panels, const Output& target) {
        Row gradient;
        layout.gather(panels.data(), row, gradient.data());
        if (!row_is_live(row)) std::fill_n(gradient.data(), layout.channels, 0.0F);
        store_row(target, site_of(row), layout.channels, gradient.data());
      };
      store(layout_, key_gradients_, targets().k);
      store(value_layout_, value_gradients_, targets().v);
    }
  }

  Stepper stepper_;
  Job& job_;
  const Forward& forward_;
  PanelLayout layout_;
  PanelLayout value_layout_;
  int padded_channels_;
  plan::Tile tile_;
  int head_ = 0;  ///< The current query head.
  Buffer keys_;
  Buffer values_;
  Buffer key_rows_;
  Buffer ceilings_;
  Buffer key_gradients_;
  Buffer value_gradients_;
  Stage stage_;
  RowBuffer query_gradients_;
  RowBuffer logit_gradients_;
  Buffer weights_;
  std::array<QueryTerms, kStepQueries> terms_{};
};

}  // namespace

void run_backward(const Backward& problem, const plan::KeyPlan& plan, const PanelKernel& kernel,
                  int threads) {
  const int work_count = plan.prepass.plan.work_count();
  Job job{problem, plan.prepass.plan, plan.dead_keys.seen.as_input(), kernel,
          total_rows(problem.forward.queries)};
  job.semaphores.resize(work_count);
  prepare_queries(job, threads);
  if (work_count == 0) return;
  if (problem.mask_gradient.present()) add_mask_gradient(problem, job.plan, job.terms, kernel, threads);

  threads = std::min(threads, work_count);
  std::vector<KeyWorker> workers = make_workers<KeyWorker>(threads, job);
  std::atomic<int> tile_counter = 0;
#pragma omp parallel num_threads(threads)
  for (int index = tile_counter++; index < work_count; index = tile_counter++)
    workers[omp_get_thread_num()].run(job.plan.work(index));
}

}  // namespace braid::cpu
