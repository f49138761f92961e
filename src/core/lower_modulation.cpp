#include <algorithm>

#include "base/message.h"
#include "core/lower.h"

namespace braid {
namespace {

template <typename Void>
BasicStrided<Void> strided_rows(const BasicView<Void>& view) {
  return {view.data, view.dtype, stride_of(view, 0), stride_of(view, 1), 0, view.strides[2]};
}

/// Checks the operands of one modulation against its first, which is [B,S,C].
class Lowering {
 public:
  Lowering(const TensorView& first, const Argument& argument, const std::optional<TensorView>& index)
      : first_(first) {
    check_activation_dtype(first, argument);
    if (first.rank != 3) throw wrong_shape(argument, first, "expected [B, S, C]");
    if (std::max({samples(), rows(), channels()}) > kMaxRows || samples() * rows() > kMaxRows ||
        channels() > kMaxChannels) {
      throw wrong_shape(argument, first, "B * S may be at most ", kMaxRows, ", and C at most ", kMaxChannels);
    }
    job.extent = {static_cast<int>(samples()), static_cast<int>(rows()), 1, static_cast<int>(channels())};
    if (index) lower_index(*index);
  }

  template <typename Void>
  [[nodiscard]] BasicStrided<Void> like_first(const BasicView<Void>& view, const Argument& argument) const {
    check_matches(view, argument, first_);
    return strided_rows(view);
  }

  [[nodiscard]] Input like_first(const std::optional<TensorView>& view, const Argument& argument) const {
    return view ? like_first(*view, argument) : Input{};
  }

  /// As `like_first`, in any dtype.
  template <typename Void>
  [[nodiscard]] BasicStrided<Void> rows_of(const BasicView<Void>& view, const Argument& argument) const {
    check_activation_dtype(view, argument);
    check_matches(view, argument, view.dtype, {samples(), rows(), channels()});
    return strided_rows(view);
  }

  /// Also narrows the index's valid range to the table's rows.
  [[nodiscard]] RowTable table_of(const std::optional<TensorView>& given, const Argument& argument) {
    if (!given) return {};
    const TensorView& table = *given;
    check_activation_dtype(table, argument);
    const auto broadcasts = [&](int axis, std::int64_t size) {
      return table.shape[axis] == 1 || table.shape[axis] == size;
    };
    const bool has_channels = table.rank > 0 && table.shape[table.rank - 1] == channels();
    if (indexed_) {
      const bool has_entries =
          table.shape[0] <= kMaxRows && (table.shape[0] > 0 || job.extent.positions() == 0);
      if (table.rank != 2 || !has_channels || !has_entries) {
        throw wrong_shape(argument, table, "with an index, expected [T, ", channels(), "], where T is 1 to ",
                          kMaxRows);
      }
      job.index.lowest = std::max(job.index.lowest, -table.shape[0]);
      job.index.highest = std::min(job.index.highest, table.shape[0] - 1);
      return {{table.data, table.dtype, 0, stride_of(table, 0), 0, table.strides[1]},
              static_cast<int>(table.shape[0])};
    }
    if (has_channels && broadcasts(0, samples())) {
      if (table.rank == 2) return {{table.data, table.dtype, stride_of(table, 0), 0, 0, table.strides[1]}};
      if (table.rank == 3 && broadcasts(1, rows())) return {strided_rows(table)};
    }
    throw wrong_shape(argument, table, "without an index, expected [B, C] or [B, S, C] for ",
                      shape_text(first_), ", where B and S may be 1");
  }

  /// `table` has been checked.
  [[nodiscard]] TableGradient gradient_of(const std::optional<TensorView>& table,
                                          const std::optional<MutableView>& gradient,
                                          const Argument& argument) const {
    using enum TableGradient::Entries;
    if (!gradient) return {};
    if (!table) throw InvalidArgument(message(argument, ": is asked for, but there is no such table"));
    check_matches(*gradient, argument, *table);
    const auto [data, dtype, rank, shape, strides] = *gradient;
    const int first_axis = static_cast<int>(shape[0]);
    if (indexed_) return {{data, dtype, 0, strides[0], 0, strides[1]}, kByIndex, first_axis};
    if (rank == 2 || shape[1] == 1)
      return {
          {data, dtype, strides[0], 0, 0, strides[rank - 1]}, first_axis == 1 ? kOne : kBySample, first_axis};
    return {strided_rows(*gradient), first_axis == samples() ? kByPosition : kByRow, job.extent.rows};
  }

  void lower_norm(const Norm& norm) {
    check_eps(norm.eps, {"norm"});
    if (channels() > kMaxNormChannels) {
      throw InvalidArgument(
          message("norm: spans ", channels(), " channels; at most ", kMaxNormChannels, " are accepted"));
    }
    job.norm = {.scope = NormScope::kHead,
                .kind = norm.kind,
                .eps = norm.eps,
                .weight = lower_affine(norm.weight, "norm's weight"),
                .bias = lower_affine(norm.bias, "norm's bias")};
  }

  Modulation job{};

 private:
  static constexpr std::int64_t kMaxChannels = 1 << 24;

  void lower_index(const TensorView& index) {
    check_index(index, {"index"});
    const bool by_sample = index.rank == 2 && (index.shape[0] == 1 || index.shape[0] == samples());
    if ((index.rank != 1 && !by_sample) || index.shape[index.rank - 1] != rows())
      throw wrong_shape({"index"}, index, "expected [", rows(), "] or [", samples(), ", ", rows(), "]");
    indexed_ = true;
    static constexpr Requirement kWithinTables{"index", "-T to T - 1, for tables of T rows"};
    job.index = {.requirement = &kWithinTables,
                 .values = {index.data, index.dtype, by_sample ? stride_of(index, 0) : 0,
                            index.strides[index.rank - 1]},
                 .extent = {job.extent.samples, job.extent.rows, 1, 1}};
  }

  [[nodiscard]] Input lower_affine(const std::optional<TensorView>& view, std::string_view name) const {
    if (!view) return {};
    check_activation_dtype(*view, {name});
    check_matches(*view, {name}, view->dtype, {channels()});
    return {.data = view->data, .dtype = view->dtype, .channel_stride = view->strides[0]};
  }

  [[nodiscard]] std::int64_t samples() const { return first_.shape[0]; }
  [[nodiscard]] std::int64_t rows() const { return first_.shape[1]; }
  [[nodiscard]] std::int64_t channels() const { return first_.shape[2]; }

  TensorView first_;
  bool indexed_ = false;
};

Lowering lower_operands(const TensorView& x, const std::optional<TensorView>& shift,
                        const std::optional<TensorView>& scale, const std::optional<TensorView>& index,
                        const std::optional<Norm>& norm) {
  Lowering lowering(x, {"x"}, index);
  if (norm) lowering.lower_norm(*norm);
  lowering.job.source = strided_rows(x);
  lowering.job.factor = lowering.table_of(scale, {"scale"});
  lowering.job.addend = lowering.table_of(shift, {"shift"});
  return lowering;
}

void lower_update(const Update& update, Lowering& lowering) {
  if (update.norm) lowering.lower_norm(*update.norm);
  lowering.job.source = lowering.rows_of(update.rows, {"update"});
  lowering.job.factor = lowering.table_of(update.gate, {"gate"});
  if (update.gate) lowering.job.factor_offset = 0;
}

void lower_norm_gradients(const std::optional<Norm>& norm, const NormGradients& gradients,
                          ModulationBackward& job) {
  const Norm affine = norm.value_or(Norm{});
  job.tables[ModulationBackward::kWeight] = {
      lower_affine_gradient(gradients.weight, affine.weight, 0, {"gradient of the weight"})};
  job.tables[ModulationBackward::kBias] = {
      lower_affine_gradient(gradients.bias, affine.bias, 0, {"gradient of the bias"})};
}

}  // namespace

Modulation lower_modulate(const TensorView& x, const std::optional<TensorView>& shift,
                          const std::optional<TensorView>& scale, const std::optional<TensorView>& index,
                          const std::optional<Norm>& norm, const MutableView& out) {
  Lowering lowering = lower_operands(x, shift, scale, index, norm);
  lowering.job.out = lowering.rows_of(out, {"out"});
  return lowering.job;
}

Modulation lower_residual(const TensorView& residual, const Update& update,
                          const std::optional<TensorView>& index, const MutableView& out) {
  Lowering lowering(residual, {"residual"}, index);
  lowering.job.out = lowering.like_first(out, {"out"});
  lower_update(update, lowering);
  lowering.job.addend = {strided_rows(residual)};
  return lowering.job;
}

ModulationBackward lower_modulate_backward(const TensorView& x, const std::optional<TensorView>& shift,
                                           const std::optional<TensorView>& scale,
                                           const std::optional<TensorView>& index,
                                           const std::optional<Norm>& norm,
                                           const ModulateGradients& gradients) {
  const Lowering lowering = lower_operands(x, shift, scale, index, norm);
  if (gradients.bypass && !norm) throw InvalidArgument("bypass: is given without a norm; expected both");
  ModulationBackward job{
      .forward = lowering.job,
      .out_gradient = lowering.rows_of(gradients.out, {"gradient of out"}),
      .source_gradient = gradients.x ? lowering.like_first(*gradients.x, {"gradient of x"}) : Output{},
      .tables = {lowering.gradient_of(scale, gradients.scale, {"gradient of scale"}),
                 lowering.gradient_of(shift, gradients.shift, {"gradient of shift"})},
      .bypass_gradient = lowering.like_first(gradients.bypass, {"bypass"})};
  lower_norm_gradients(norm, gradients.norm, job);
  return job;
}

ModulationBackward lower_update_backward(const Update& update, const std::optional<TensorView>& index,
                                         const GatedResidualGradients& gradients) {
  Lowering lowering(update.rows, {"update"}, index);
  lower_update(update, lowering);
  ModulationBackward job{
      .forward = lowering.job,
      .out_gradient = lowering.rows_of(gradients.out, {"gradient of out"}),
      .source_gradient =
          gradients.update ? lowering.like_first(*gradients.update, {"gradient of update"}) : Output{},
      .tables = {lowering.gradient_of(update.gate, gradients.gate, {"gradient of gate"})}};
  lower_norm_gradients(update.norm, gradients.norm, job);
  return job;
}

Activate lower_activate(Activation function, const TensorView& x, const std::optional<TensorView>& factor,
                        const MutableView& out) {
  const Lowering lowering(x, {"x"}, std::nullopt);
  if (function > Activation::kSilu) throw InvalidArgument("function: is no member of Activation");
  return {.extent = lowering.job.extent,
          .function = function,
          .source = strided_rows(x),
          .factors = {lowering.like_first(factor, {"factor"})},
          .out = lowering.like_first(out, {"out"})};
}

std::vector<Activate> lower_activate_backward(Activation function, const TensorView& x,
                                              const std::optional<TensorView>& factor,
                                              const ActivateGradients& gradients) {
  const Input out_gradient = Lowering(x, {"x"}, std::nullopt).like_first(gradients.out, {"gradient of out"});
  std::vector<Activate> jobs;
  if (gradients.x) {
    Activate& job = jobs.emplace_back(lower_activate(function, x, factor, *gradients.x));
    job.form = Activate::Form::kDerivative;
    job.factors[1] = out_gradient;
  }
  if (gradients.factor) {
    if (!factor) throw InvalidArgument("gradient of factor: is asked for, but there is no factor");
    jobs.push_back(lower_activate(function, x, gradients.out, *gradients.factor));
  }
  return jobs;
}

}  // namespace braid
