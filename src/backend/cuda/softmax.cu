// Softmax and its gradient.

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

}  // namespace lockstep::cuda
