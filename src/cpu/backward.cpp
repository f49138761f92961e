#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <thread>
#include <vector>

#include "cpu/attention.h"
#include "cpu/parallel.h"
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
  const int channels = problem.forward.signature.value_dim;
  Row out;
  Row gradient;
  load_row(piece.out.as_input(), site, channels, out.data());
  load_row(gradients.out, site, channels, gradient.data());
  float delta = job.kernel.dot(out.data(), gradient.data(), channels);
  if (gradients.lse.present()) delta -= *gradients.lse.at<float>(site);
  return QueryTerms::of(*piece.lse.at<float>(site), gradients.refined_at(site), delta);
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
class KeyWorker : TileWorker {
 public:
  explicit KeyWorker(Job& job)
      : TileWorker(job.problem.forward, job.plan, job.kernel),
        job_(job),
        padded_channels_(round_up(layout_.channels, width_)),
        keys_(kTileRows * layout_.channels),
        values_(kTileRows * value_layout_.channels),
        key_rows_(kTileRows * padded_channels_),
        ceilings_(kTileRows),
        key_gradients_(kTileRows * layout_.channels),
        value_gradients_(kTileRows * value_layout_.channels),
        stage_(job.kernel, forward_.signature, forward_.scale),
        query_gradients_(kStepQueries, padded_channels_),
        logit_gradients_(kStepQueries, kTileRows),
        weights_(kStepQueries * width_) {}

  void run(const plan::Tile& tile) {
    const KeyOperand& piece = forward_.keys[tile.rows.piece];
    const bool any_live = take_tile(tile, piece.mask, job_.seen_keys);
    load_keys(piece);
    std::fill_n(key_gradients_.data(), padded_rows() * layout_.channels, 0.0F);
    std::fill_n(value_gradients_.data(), padded_rows() * value_layout_.channels, 0.0F);
    plan::DqSemaphore<HostAtomics> semaphore(plan::SemaphorePair::of(job_.semaphores.data(), plan_, tile));
    for (int member = 0; any_live && member < group_heads(); ++member) {
      const auto add_step = [&](const plan::StepRun& step, const plan::Bits& seen) {
        if (!take_step(step, seen)) return;
        const int position = member * job_.query_count + step.first_key;
        const int end = position + step.keys.size();
        semaphore.advance(position, end);
        add_query_gradients(step, seen);
        semaphore.advance(end, end);
      };
      for_each_step(tile.head * group_heads() + member, plan_.shift_groups[0], add_step);
    }
    if (targets().k.present()) store_gradients();
    semaphore.finish();
  }

 private:
  [[nodiscard]] const KeyValueGradients& targets() const { return job_.problem.keys[tile_.rows.piece]; }

  void load_keys(const KeyOperand& piece) {
    load_panels(piece.k, layout_, keys_);
    load_panels(piece.v, value_layout_, values_);
    for (int row = 0; row < padded_rows(); ++row) {
      ceilings_.data()[row] = is_live_[row] ? 0 : -kInfinity;
      Row key{};
      layout_.gather(keys_.data(), row, key.data());
      for (int first = 0; first < layout_.channels; first += width_)
        std::copy_n(&key[first], width_, key_rows_.data() + first * kTileRows + row * width_);
    }
  }

  /// Queries that see none of the keys are zeroed, as dead keys are.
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
    for_each_panel(step, [&](int first, const PanelMask& mask) {
      begin = std::min(begin, first);
      end = std::min(first + width_, tile_.rows.size());
      kernel_.step_back({.keys = keys_.data() + first * layout_.channels,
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
    });
    if (end == 0) return false;
    kernel_.query_gradients({.logit_gradients = logit_gradients_.channels(begin, end),
                             .keys = key_rows_.data() + begin * width_,
                             .group_stride = kTileRows * width_,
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
        if (!is_live_[row]) std::fill_n(gradient.data(), layout.channels, 0.0F);
        store_row(target, site_of(row), layout.channels, gradient.data());
      };
      store(layout_, key_gradients_, targets().k);
      store(value_layout_, value_gradients_, targets().v);
    }
  }

  Job& job_;
  int padded_channels_;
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

  const auto run = [&](KeyWorker& worker, int index) { worker.run(job.plan.work(index)); };
  run_tasks<KeyWorker>(work_count, threads, run, job);
}

}  // namespace braid::cpu
