// A row is read two or three times, but only once from memory: the cache holds it.

#include "backend/cuda/columns.cuh"
#include "backend/cuda/rows.cuh"
#include "lockstep/backend/op_math.hpp"

namespace lockstep::cuda {
namespace {

struct RowMoments {
  Floats mean;
  Floats inverse;  // of the deviation
};

template <int Width>
KERNEL layer_norm(Rows rows, float epsilon, Floats x, Floats weight, Floats bias, Floats y,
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

// With g = dy * gain: dx = inverse * (g - mean of g - unit x * mean of (g * unit x))
template <int Width>
KERNEL layer_norm_input_gradient(Rows rows, Floats dy, Floats x, Floats weight, RowMoments moments,
                                 Floats dx) {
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
KERNEL sum_layer_norm_gradients(Tiling tiling, Floats dy, Floats x, RowMoments moments,
                                Array<Pair> partials, GainAndBias finish) {
  const Share share(tiling);
  const int64_t row_step = share.step / tiling.columns;
  int64_t row = share.first / tiling.columns;
  Pairs<Width> sums = {};
  for (int64_t at = share.first; at < share.end; at += share.step, row += row_step) {
    const float mean = load_one(moments.mean, row);
    const float inverse = load_one(moments.inverse, row);
    const Pack<Width> values = load<Width>(x, at);
    const Pack<Width> gradients = load<Width>(dy, at);
    for (int i = 0; i < Width; ++i) {
      sums.of[i] = sums.of[i] + Pair{gradients[i] * ((values[i] - mean) * inverse), gradients[i]};
    }
  }
  deliver(tiling, share, sums, partials, finish);
}

}  // namespace

template <>
Task prepare(const LayerNorm& op, Preparation& at) {
  const Rows rows = last_axis_rows(at.in(0).shape);
  return {[=](const Call& call) {
    launch_blocks(FOR_WIDTH(layer_norm, rows.width), call.stream, rows.blocks(), rows, op.epsilon,
                  call.in(0), call.in(1), call.in(2), call.out(0),
                  RowMoments{call.out(1), call.out(2)});
  }};
}

template <>
Task prepare(const LayerNormGrad& /*op*/, Preparation& at) {
  const Rows rows = last_axis_rows(at.in(1).shape);
  const Tiling tiling = tile_columns(1, rows.rows, rows.columns);
  const std::optional<AddGradient> add_gain = at.epilogue<AddGradient>(1);
  const std::optional<AddGradient> add_bias = at.epilogue<AddGradient>(2);
  return {[=, scratch = tiling.take_partials(at)](const Call& call) {
    const Array<Pair> partials = call.floats(scratch).as<Pair>();
    const RowMoments moments = {call.in(3), call.in(4)};
    const GainAndBias finish = {{call, 1, add_gain}, {call, 2, add_bias}};
    launch_blocks(FOR_WIDTH(layer_norm_input_gradient, rows.width), call.stream, rows.blocks(),
                  rows, call.in(0), call.in(1), call.in(2), moments, call.out(0));
    launch_blocks(FOR_WIDTH(sum_layer_norm_gradients, tiling.width), call.stream, tiling.blocks(),
                  tiling, call.in(0), call.in(1), moments, partials, finish);
    finish_chunks(call.stream, tiling, partials, finish);
  }};
}

}  // namespace lockstep::cuda
