// The plain layer norm. A row is read two or three times, but only once from memory: the cache
// holds it.

#include "backend/cuda/columns.cuh"
#include "backend/cuda/fused_layer_norm.hpp"
#include "backend/cuda/rows.cuh"
#include "lockstep/backend/op_math.hpp"

namespace lockstep::cuda {
namespace {

struct RowMoments {
  AnyArray mean;
  AnyArray inverse;  // 1 / standard deviation
};

template <int Width>
KERNEL layer_norm(Rows rows, float epsilon, AnyArray x, AnyArray weight, AnyArray bias, AnyArray y,
                  RowMoments moments) {
  const Row row(rows);
  const auto count = static_cast<float>(rows.columns);
  float sum = 0;
  for (int64_t c = row.first; c < row.end; c += row.step) {
    const Pack<Width> values = load<Width>(x, row.start + c);
    for (int i = 0; i < Width; ++i) {
      sum += values[i];
    }
  }
  const float mean = row.reduce(sum, Plus{}) / count;
  float squares = 0;
  for (int64_t c = row.first; c < row.end; c += row.step) {
    const Pack<Width> values = load<Width>(x, row.start + c);
    for (int i = 0; i < Width; ++i) {
      squares += (values[i] - mean) * (values[i] - mean);
    }
  }
  const float inverse = inverse_deviation(row.reduce(squares, Plus{}) / count, epsilon);
  for (int64_t c = row.first; c < row.end; c += row.step) {
    Pack<Width> values = load<Width>(x, row.start + c);
    const Pack<Width> weights = load<Width>(weight, c);
    const Pack<Width> biases = load<Width>(bias, c);
    for (int i = 0; i < Width; ++i) {
      values[i] = (values[i] - mean) * inverse * weights[i] + biases[i];
    }
    store(y, row.start + c, values);
  }
  if (row.leads()) {
    store_one(moments.mean, row.index, mean);
    store_one(moments.inverse, row.index, inverse);
  }
}

// With g = dy * weight: dx = inverse * (g - mean of g - unit x * mean of (g * unit x))
template <int Width>
KERNEL layer_norm_input_gradient(Rows rows, AnyArray dy, AnyArray x, AnyArray weight,
                                 RowMoments moments, AnyArray dx) {
  const Row row(rows);
  const float mean = load_one(moments.mean, row.index);
  const float inverse = load_one(moments.inverse, row.index);
  Pack<2> sums = {};
  for (int64_t c = row.first; c < row.end; c += row.step) {
    const Pack<Width> values = load<Width>(x, row.start + c);
    const Pack<Width> gradients = load<Width>(dy, row.start + c);
    const Pack<Width> weights = load<Width>(weight, c);
    for (int i = 0; i < Width; ++i) {
      sums[0] += gradients[i] * weights[i];
      sums[1] += gradients[i] * weights[i] * ((values[i] - mean) * inverse);
    }
  }
  sums = row.reduce(sums, Plus{});
  const float offset = sums[0] / static_cast<float>(rows.columns);
  const float slope = sums[1] / static_cast<float>(rows.columns);
  for (int64_t c = row.first; c < row.end; c += row.step) {
    Pack<Width> values = load<Width>(x, row.start + c);
    const Pack<Width> gradients = load<Width>(dy, row.start + c);
    const Pack<Width> weights = load<Width>(weight, c);
    for (int i = 0; i < Width; ++i) {
      const float explained = offset + slope * ((values[i] - mean) * inverse);
      values[i] = inverse * (gradients[i] * weights[i] - explained);
    }
    store(dx, row.start + c, values);
  }
}

template <int Width>
KERNEL sum_layer_norm_gradients(Tiling tiling, AnyArray dy, AnyArray x, RowMoments moments,
                                Array<Pair> partials, WeightAndBias finish) {
  const Slice slice(tiling);
  const int64_t row_step = slice.step / tiling.columns;
  int64_t row = slice.first / tiling.columns;
  Pairs<Width> sums = {};
  for (int64_t at = slice.first; at < slice.end; at += slice.step, row += row_step) {
    const float mean = load_one(moments.mean, row);
    const float inverse = load_one(moments.inverse, row);
    const Pack<Width> values = load<Width>(x, at);
    const Pack<Width> gradients = load<Width>(dy, at);
    for (int i = 0; i < Width; ++i) {
      sums.of[i] = sums.of[i] + Pair{gradients[i] * ((values[i] - mean) * inverse), gradients[i]};
    }
  }
  reduce_tile(tiling, slice, sums, partials, finish);
}

bool takes_fused_layer_norm(Setup& setup) {
  const int64_t columns = setup.out(0).shape.back();
  if (setup.paths.norms && !fits_registers(columns)) {
    setup.plans.push_back({"layer_norm " + std::to_string(columns), "plain",
                           "A fused layer norm takes rows of up to 4,096 values, or 1,024 if their "
                           "number is no multiple of 4."});
  }
  return setup.paths.norms && fits_registers(columns);
}

}  // namespace

template <>
Kernel make_kernel(const LayerNorm& op, Setup& setup) {
  if (takes_fused_layer_norm(setup)) {
    return fused_layer_norm(op, setup);
  }
  const Rows rows = last_axis_rows(setup.in(0).shape);
  return {[=](const Context& ctx) {
    LAUNCH_ON(layer_norm, ctx.stream, rows, op.epsilon, ctx.in(0), ctx.in(1), ctx.in(2), ctx.out(0),
              RowMoments{ctx.out(1), ctx.out(2)});
  }};
}

template <>
Kernel make_kernel(const LayerNormGrad& op, Setup& setup) {
  if (takes_fused_layer_norm(setup)) {
    return fused_layer_norm_grad(op, setup);
  }
  const Rows rows = last_axis_rows(setup.in(1).shape);
  const Tiling tiling = tile_columns(1, rows.rows, rows.columns);
  const std::optional<AddGradient> add_weight = setup.epilogue<AddGradient>(1);
  const std::optional<AddGradient> add_bias = setup.epilogue<AddGradient>(2);
  return {[=, scratch = tiling.take_partials(setup)](const Context& ctx) {
    const Array<Pair> partials = ctx.array(scratch).as<Pair>();
    const RowMoments moments = {ctx.in(3), ctx.in(4)};
    const WeightAndBias finish = {{ctx, 1, add_weight}, {ctx, 2, add_bias}};
    LAUNCH_ON(layer_norm_input_gradient, ctx.stream, rows, ctx.in(0), ctx.in(1), ctx.in(2), moments,
              ctx.out(0));
    LAUNCH_ON(sum_layer_norm_gradients, ctx.stream, tiling, ctx.in(0), ctx.in(1), moments, partials,
              finish);
    finish_chunks(ctx.stream, tiling, partials, finish);
  }};
}

}  // namespace lockstep::cuda
