// Softmax and cross-entropy.

#include "backend/cuda/kernel.hpp"
#include "backend/cuda/rows.cuh"

namespace lockstep::cuda {
namespace {

template <int Width>
KERNEL softmax(Rows rows, bool logarithm, AnyArray x, AnyArray y) {
  const Row row(rows);
  const auto values = [&](int64_t c) { return load<Width>(x, row.start + c); };
  const Normaliser normaliser = normaliser_of<Width>(row, row.end, values);
  const float log_sum = logf(normaliser.sum);
  for (int64_t c = row.first; c < row.end; c += row.step) {
    Pack<Width> pack = values(c);
    for (int i = 0; i < Width; ++i) {
      const float shifted = pack[i] - normaliser.largest;
      pack[i] = logarithm ? shifted - log_sum : expf(shifted) / normaliser.sum;
    }
    store(y, row.start + c, pack);
  }
}

template <int Width>
KERNEL softmax_grad(Rows rows, bool logarithm, AnyArray dy, AnyArray y, AnyArray dx) {
  const Row row(rows);
  float sum = 0;
  for (int64_t c = row.first; c < row.end; c += row.step) {
    const Pack<Width> gradients = load<Width>(dy, row.start + c);
    const Pack<Width> values = load<Width>(y, row.start + c);
    for (int i = 0; i < Width; ++i) {
      sum += logarithm ? gradients[i] : gradients[i] * values[i];
    }
  }
  sum = row.reduce(sum, Plus{});
  for (int64_t c = row.first; c < row.end; c += row.step) {
    Pack<Width> gradients = load<Width>(dy, row.start + c);
    const Pack<Width> values = load<Width>(y, row.start + c);
    for (int i = 0; i < Width; ++i) {
      gradients[i] =
          logarithm ? gradients[i] - expf(values[i]) * sum : values[i] * (gradients[i] - sum);
    }
    store(dx, row.start + c, gradients);
  }
}

struct LossOutputs {
  AnyArray loss;
  AnyArray correct;
  AnyArray counted;
  AnyArray plain_loss;
  AnyArray normaliser;
};

template <int Width>
KERNEL cross_entropy(Rows rows, float smoothing, AnyArray logits, Array<int32_t> labels,
                     LossOutputs outputs) {
  const Row row(rows);
  Peak peak = {-INFINITY, 0};
  for (int64_t c = row.first; c < row.end; c += row.step) {
    const Pack<Width> values = load<Width>(logits, row.start + c);
    for (int i = 0; i < Width; ++i) {
      peak = Higher{}(peak, {values[i], static_cast<int32_t>(c + i)});
    }
  }
  peak = row.reduce(peak, Higher{});
  Pack<2> sums = {};  // of the powers, and of the logits, less the peak
  for (int64_t c = row.first; c < row.end; c += row.step) {
    const Pack<Width> values = load<Width>(logits, row.start + c);
    for (int i = 0; i < Width; ++i) {
      sums = sums + Pack<2>{{expf(values[i] - peak.value), values[i] - peak.value}};
    }
  }
  sums = row.reduce(sums, Plus{});
  if (!row.leads()) {
    return;
  }
  const int32_t label = labels[row.index];
  const bool counts = label >= 0;
  const bool is_class = counts && label < rows.columns;
  const float own = is_class ? load_one(logits, row.start + label) - peak.value : NAN;
  const float spread = smoothing > 0 ? smoothing * sums[1] / static_cast<float>(rows.columns) : 0;
  const float log_sum = logf(sums[0]);
  store_one(outputs.loss, row.index, counts ? log_sum - (1 - smoothing) * own - spread : 0.0F);
  store_one(outputs.correct, row.index, peak.index == label ? 1.0F : 0.0F);
  store_one(outputs.counted, row.index, counts ? 1.0F : 0.0F);
  store_one(outputs.plain_loss, row.index, counts ? log_sum - own : 0.0F);
  store<2>(outputs.normaliser, 2 * row.index, {{peak.value, sums[0]}});
}

template <int Width>
KERNEL cross_entropy_grad(Rows rows, float smoothing, AnyArray dloss, AnyArray logits,
                          Array<int32_t> labels, AnyArray normalisers, AnyArray dlogits) {
  const Row row(rows);
  const int32_t label = labels[row.index];
  const float gradient = load_one(dloss, row.index);
  const Pack<2> normaliser = load<2>(normalisers, 2 * row.index);
  const float inverse_sum = 1 / normaliser[1];
  const float floor = smoothing / static_cast<float>(rows.columns);
  for (int64_t c = row.first; c < row.end; c += row.step) {
    Pack<Width> values = load<Width>(logits, row.start + c);
    for (int i = 0; i < Width; ++i) {
      const float probability = expf(values[i] - normaliser[0]) * inverse_sum;
      const float target = c + i == label ? 1 - smoothing + floor : floor;
      values[i] = label >= 0 ? gradient * (probability - target) : 0.0F;
    }
    store(dlogits, row.start + c, values);
  }
}

}  // namespace

template <>
Kernel make_kernel(const Softmax& op, Setup& setup) {
  const Rows rows = last_axis_rows(setup.in(0).shape);
  return {[=](const Context& ctx) {
    LAUNCH_ON(softmax, ctx.stream, rows, op.logarithm, ctx.in(0), ctx.out(0));
  }};
}

template <>
Kernel make_kernel(const SoftmaxGrad& op, Setup& setup) {
  const Rows rows = last_axis_rows(setup.in(0).shape);
  return {[=](const Context& ctx) {
    LAUNCH_ON(softmax_grad, ctx.stream, rows, op.logarithm, ctx.in(0), ctx.in(1), ctx.out(0));
  }};
}

template <>
Kernel make_kernel(const CrossEntropy& op, Setup& setup) {
  const Rows rows = last_axis_rows(setup.in(0).shape);
  return {[=](const Context& ctx) {
    const LossOutputs outputs = {ctx.out(0), ctx.out(1), ctx.out(2), ctx.out(3), ctx.out(4)};
    LAUNCH_ON(cross_entropy, ctx.stream, rows, op.smoothing, ctx.in(0), ctx.in(1).as<int32_t>(),
              outputs);
  }};
}

template <>
Kernel make_kernel(const CrossEntropyGrad& op, Setup& setup) {
  const Rows rows = last_axis_rows(setup.in(1).shape);
  return {[=](const Context& ctx) {
    LAUNCH_ON(cross_entropy_grad, ctx.stream, rows, op.smoothing, ctx.in(0), ctx.in(1),
              ctx.in(2).as<int32_t>(), ctx.in(3), ctx.out(0));
  }};
}

}  // namespace lockstep::cuda
