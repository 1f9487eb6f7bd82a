// Softmax and cross-entropy, a row at a time. row_sum() fixes the order of each sum.

#include <algorithm>
#include <cmath>

#include "backend/cpu/kernel.hpp"
#include "backend/cpu/lanes.hpp"
#include "lockstep/core/elementary.hpp"
#include "lockstep/graph/ops/math.hpp"

namespace lockstep::cpu {
namespace {

struct Normaliser {
  float largest;
  float sum;  // of exp(logit - largest); NaN if a logit is
};

Normaliser normaliser_of(const float* logits, int64_t classes) {
  Normaliser result = {};
  with_simd([=, &result]<class V>() {
    const float largest = row_maximum<V>(logits, classes);
    const auto powers = [&](auto columns) LOCKSTEP_INLINE_LAMBDA {
      return softmax_exp(columns.of(logits) - largest);
    };
    result = {largest, row_sum<V>(classes, powers)};
  });
  return result;
}

// The sum of x - origin.
float sum_from(float origin, const float* x, int64_t count) {
  float sum = 0;
  with_simd([=, &sum]<class V>() {
    sum = row_sum<V>(count,
                     [&](auto columns) LOCKSTEP_INLINE_LAMBDA { return columns.of(x) - origin; });
  });
  return sum;
}

// y = factor * exp(x - origin) + shift
template <bool is_gradient>
void write_exp(const float* x, float origin, float factor, float shift, float* y, int64_t count) {
  with_simd([=]<class V>() {
    for_columns<V>(0, count, [&](auto columns) LOCKSTEP_INLINE_LAMBDA {
      const V exponents = columns.of(x) - origin;
      const V powers = is_gradient ? weight_exp(exponents) : softmax_exp(exponents);
      columns.set(y, mul_add(factor, powers, splat<V>(shift)));
    });
  });
}

void softmax_row(const Softmax& op, const float* x, float* y, int64_t width) {
  const Normaliser normaliser = normaliser_of(x, width);
  if (!op.logarithm) {
    return write_exp<false>(x, normaliser.largest, 1 / normaliser.sum, 0, y, width);
  }
  const float log_sum = elementary::log(normaliser.sum);
  std::transform(x, x + width, y,
                 [=](float logit) { return logit - normaliser.largest - log_sum; });
}

void softmax_gradient_row(bool logarithm, const float* dy, const float* y, float* dx,
                          int64_t width) {
  with_simd([=]<class V>() {
    if (logarithm) {
      const float sum =
          row_sum<V>(width, [&](auto columns) LOCKSTEP_INLINE_LAMBDA { return columns.of(dy); });
      for_columns<V>(0, width, [&](auto columns) LOCKSTEP_INLINE_LAMBDA {
        columns.set(dx, mul_add(-sum, softmax_exp(columns.of(y)), columns.of(dy)));
      });
      return;
    }
    const float sum = row_sum<V>(
        width, [&](auto columns) LOCKSTEP_INLINE_LAMBDA { return columns.of(dy) * columns.of(y); });
    for_columns<V>(0, width, [&](auto columns) LOCKSTEP_INLINE_LAMBDA {
      columns.set(dx, columns.of(y) * (columns.of(dy) - sum));
    });
  });
}

struct RowLoss {
  float smoothed = 0;
  float plain = 0;
  bool correct = false;
};

RowLoss loss_of(const float* logits, int64_t classes, int64_t label, Normaliser normaliser,
                double smoothing) {
  if (label < 0) {
    return {};
  }
  if (label >= classes) {
    return {NAN, NAN};
  }
  const float* target = logits + label;
  const double log_sum = elementary::log(normaliser.sum);
  const double gap = double{normaliser.largest} - *target;
  const double mean_gap =
      smoothing == 0 ? 0 : -sum_from(normaliser.largest, logits, classes) / double(classes);
  return {static_cast<float>(log_sum + (1 - smoothing) * gap + smoothing * mean_gap),
          static_cast<float>(log_sum + gap),
          gap == 0 && std::find(logits, target, *target) == target};
}

void loss_gradient_row(const float* logits, int64_t classes, int64_t label, Normaliser normaliser,
                       double smoothing, float seed, float* gradient) {
  if (label < 0 || label >= classes) {
    std::fill_n(gradient, classes, label < 0 ? 0 : NAN);
    return;
  }
  const double spread = smoothing / double(classes);
  write_exp<true>(logits, normaliser.largest, seed / normaliser.sum,
                  static_cast<float>(-seed * spread), gradient, classes);
  // In double, because a good prediction and its target cancel.
  const double probability =
      double{exponential(logits[label] - normaliser.largest)} / normaliser.sum;
  gradient[label] = static_cast<float>(seed * (probability - spread - (1 - smoothing)));
}

template <class Body>
void for_each_softmax_row(const Context& ctx, const Operand& rows, Body body) {
  const int64_t width = rows.shape.back();
  ctx.share(rows.size() / width, 4 * width + 64, [&](Piece piece) {
    for (int64_t row = piece.first; row < piece.end; ++row) {
      body(row);
    }
  });
}

}  // namespace

template <>
Kernel make_kernel(const Softmax& op, const Instruction& instruction) {
  return {[&op, &x = instruction.inputs[0], &y = instruction.outputs[0]](const Context& ctx) {
    const int64_t width = x.shape.back();
    for_each_softmax_row(ctx, x, [&](int64_t row) {
      softmax_row(op, ctx.at(x) + row * width, ctx.at(y) + row * width, width);
    });
  }};
}

template <>
Kernel make_kernel(const SoftmaxGrad& op, const Instruction& instruction) {
  return {[&op, &in = instruction.inputs, &dx = instruction.outputs[0]](const Context& ctx) {
    const int64_t width = dx.shape.back();
    for_each_softmax_row(ctx, dx, [&](int64_t row) {
      const int64_t first = row * width;
      softmax_gradient_row(op.logarithm, ctx.at(in[0]) + first, ctx.at(in[1]) + first,
                           ctx.at(dx) + first, width);
    });
  }};
}

template <>
Kernel make_kernel(const CrossEntropy& op, const Instruction& instruction) {
  return {[&op, &in = instruction.inputs, &out = instruction.outputs](const Context& ctx) {
    const int64_t classes = in[0].shape[1];
    for_each_softmax_row(ctx, in[0], [&](int64_t n) {
      const float* logits = ctx.at(in[0]) + n * classes;
      const int32_t label = ctx.at<int32_t>(in[1])[n];
      const Normaliser normaliser = normaliser_of(logits, classes);
      const RowLoss loss = loss_of(logits, classes, label, normaliser, op.smoothing);
      ctx.at(out[0])[n] = loss.smoothed;
      ctx.at(out[1])[n] = loss.correct ? 1 : 0;
      ctx.at(out[2])[n] = label >= 0 ? 1 : 0;
      ctx.at(out[3])[n] = loss.plain;
      ctx.at(out[4])[2 * n] = normaliser.largest;
      ctx.at(out[4])[2 * n + 1] = normaliser.sum;
    });
  }};
}

template <>
Kernel make_kernel(const CrossEntropyGrad& op, const Instruction& instruction) {
  return {[&op, &in = instruction.inputs, &out = instruction.outputs](const Context& ctx) {
    const int64_t classes = in[1].shape[1];
    for_each_softmax_row(ctx, in[1], [&](int64_t n) {
      const Normaliser normaliser = {ctx.at(in[3])[2 * n], ctx.at(in[3])[2 * n + 1]};
      loss_gradient_row(ctx.at(in[1]) + n * classes, classes, ctx.at<int32_t>(in[2])[n], normaliser,
                        op.smoothing, ctx.at(in[0])[n], ctx.at(out[0]) + n * classes);
    });
  }};
}

template <>
Kernel make_kernel(const LossSeed& /*op*/, const Instruction& instruction) {
  return {[&seed = instruction.outputs[0]](const Context& ctx) {
    std::fill_n(ctx.at(seed), seed.size(), ctx.constants->loss_seed);
  }};
}

}  // namespace lockstep::cpu
