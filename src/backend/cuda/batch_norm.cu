// Batch norm on {rows, channels}, with the ReLU and the residual that the passes fuse into it.

#include "backend/cuda/accumulate.cuh"
#include "backend/cuda/columns.cuh"
#include "lockstep/backend/op_math.hpp"

namespace lockstep::cuda {
namespace {

// The sums are of the distances from the first row, so a large mean cannot swamp the variance.
struct WriteMoments {
  int64_t rows;
  AnyArray first_row;
  AnyArray mean;
  AnyArray variance;
  AddMoments add;
  AddAtomically totals;  // null without an AddMoments epilogue

  __device__ void operator()(int64_t channel, Pair sums) const {
    const double shift = sums.first / static_cast<double>(rows);
    const double spread = sums.second / static_cast<double>(rows) - shift * shift;
    const auto own_mean = static_cast<float>(load_one(first_row, channel) + shift);
    const auto own_variance = static_cast<float>(spread < 0 ? 0 : spread);
    store_one(mean, channel, own_mean);
    store_one(variance, channel, own_variance);
    if (totals.words != nullptr) {
      add_moments(add.first_total, add.count, channel, own_mean, own_variance, totals);
    }
  }
};

template <int Width>
KERNEL sum_moments(Tiling tiling, AnyArray x, Array<Pair> partials, WriteMoments finish) {
  const Slice slice(tiling);
  const Pack<Width> origin = load<Width>(x, slice.column);
  Pairs<Width> sums = {};
  for (int64_t at = slice.first; at < slice.end; at += slice.step) {
    const Pack<Width> values = load<Width>(x, at);
    for (int i = 0; i < Width; ++i) {
      const double distance = static_cast<double>(values[i]) - origin[i];
      sums.of[i] = sums.of[i] + Pair{distance, distance * distance};
    }
  }
  reduce_tile(tiling, slice, sums, partials, finish);
}

struct Norm {
  BatchNorm op;
  AnyArray weight;
  AnyArray bias;
  AnyArray mean;
  AnyArray variance;
};

// The coefficients of a thread's channels, loaded once for all its rows.
template <int Width>
struct Channels {
  Pack<Width> mean;
  Pack<Width> bias;
  Pack<Width> inverse;
  Pack<Width> scale;

  __device__ Channels(const Norm& norm, int64_t first)
      : mean(load<Width>(norm.mean, first)),
        bias(load<Width>(norm.bias, first)),
        inverse(load<Width>(norm.variance, first)),
        scale(load<Width>(norm.weight, first)) {
    for (int i = 0; i < Width; ++i) {
      inverse[i] = inverse_deviation(inverse[i], norm.op.epsilon);
      scale[i] *= inverse[i];
    }
  }

  __device__ float standardised(int i, float x) const { return (x - mean[i]) * inverse[i]; }

  __device__ Pack<Width> output(Pack<Width> x) const {
    for (int i = 0; i < Width; ++i) {
      x[i] = normalised(x[i], mean[i], scale[i], bias[i]);
    }
    return x;
  }
};

template <int Width>
__device__ Pack<Width> through_relu(const BatchNorm& op, Pack<Width> dy, const Pack<Width>& y) {
  for (int i = 0; i < Width; ++i) {
    dy[i] = op.relu && (y[i] <= 0 || y[i] >= op.ceiling) ? 0.0F : dy[i];
  }
  return dy;
}

template <int Width>
KERNEL normalise(Tiling tiling, Norm norm, AnyArray x, AnyArray residual, AnyArray y) {
  const Slice slice(tiling);
  const Channels<Width> channels(norm, slice.column);
  for (int64_t at = slice.first; at < slice.end; at += slice.step) {
    Pack<Width> values = channels.output(load<Width>(x, at));
    if (norm.op.adds_residual) {
      values = values + load<Width>(residual, at);
    }
    for (int i = 0; i < Width; ++i) {
      values[i] = norm.op.relu ? Clip{0, norm.op.ceiling}(values[i]) : values[i];
    }
    store(y, at, values);
  }
}

// Only for a norm that adds a residual.
struct ResidualArrays {
  AnyArray y;
  AnyArray second_dy;  // may be empty
  AnyArray masked_dy;
};

template <int Width>
KERNEL sum_norm_gradients(Tiling tiling, Norm norm, AnyArray dy, AnyArray x,
                          ResidualArrays residual, Array<Pair> partials, WeightAndBias finish) {
  const Slice slice(tiling);
  const Channels<Width> channels(norm, slice.column);
  Pairs<Width> sums = {};
  for (int64_t at = slice.first; at < slice.end; at += slice.step) {
    const Pack<Width> values = load<Width>(x, at);
    Pack<Width> gradients = load<Width>(dy, at);
    if (residual.second_dy.data != nullptr) {
      gradients = gradients + load<Width>(residual.second_dy, at);
    }
    if (norm.op.adds_residual) {
      gradients = through_relu(norm.op, gradients, load<Width>(residual.y, at));
      store(residual.masked_dy, at, gradients);
    } else {
      gradients = through_relu(norm.op, gradients, channels.output(values));
    }
    for (int i = 0; i < Width; ++i) {
      const double gradient = gradients[i];
      sums.of[i] = sums.of[i] + Pair{gradient * channels.standardised(i, values[i]), gradient};
    }
  }
  reduce_tile(tiling, slice, sums, partials, finish);
}

// dx = scale * (dy - mean of dy - standardised x * mean of (dy * standardised x))
template <int Width>
KERNEL norm_input_gradient(Tiling tiling, Norm norm, AnyArray dweight, AnyArray dbias, AnyArray dy,
                           AnyArray x, AnyArray dx) {
  const Slice slice(tiling);
  const Channels<Width> channels(norm, slice.column);
  Pack<Width> slope = load<Width>(dweight, slice.column);
  Pack<Width> offset = load<Width>(dbias, slice.column);
  for (int i = 0; i < Width; ++i) {
    slope[i] /= static_cast<float>(tiling.rows);
    offset[i] /= static_cast<float>(tiling.rows);
  }
  for (int64_t at = slice.first; at < slice.end; at += slice.step) {
    const Pack<Width> values = load<Width>(x, at);
    Pack<Width> gradients = through_relu(norm.op, load<Width>(dy, at), channels.output(values));
    for (int i = 0; i < Width; ++i) {
      const float explained = offset[i] + slope[i] * channels.standardised(i, values[i]);
      gradients[i] = channels.scale[i] * (gradients[i] - explained);
    }
    store(dx, at, gradients);
  }
}

Tiling tile_channels(const Operand& x) {
  return tile_columns(1, x.size() / x.shape[1], x.shape[1]);
}

}  // namespace

template <>
Kernel make_kernel(const BatchNorm& op, Setup& setup) {
  const Tiling tiling = tile_channels(setup.in(0));
  const std::optional<AddMoments> add = setup.epilogue<AddMoments>(1);
  return {[=, scratch = tiling.take_partials(setup)](const Context& ctx) {
    const Array<Pair> partials = ctx.array(scratch).as<Pair>();
    const WriteMoments finish = {.rows = tiling.rows,
                                 .first_row = ctx.in(0).part(0, tiling.columns),
                                 .mean = ctx.out(1),
                                 .variance = ctx.out(2),
                                 .add = add.value_or(AddMoments{}),
                                 .totals = {add ? ctx.shared.totals : nullptr}};
    const Norm norm = {op, ctx.in(1), ctx.in(2), finish.mean, finish.variance};
    LAUNCH_ON(sum_moments, ctx.stream, tiling, ctx.in(0), partials, finish);
    finish_chunks(ctx.stream, tiling, partials, finish);
    LAUNCH_ON(normalise, ctx.stream, tiling, norm, ctx.in(0), ctx.in(3), ctx.out(0));
  }};
}

template <>
Kernel make_kernel(const BatchNormGrad& op, Setup& setup) {
  const Tiling tiling = tile_channels(setup.in(1));
  const std::optional<AddGradient> add_weight = setup.epilogue<AddGradient>(1);
  const std::optional<AddGradient> add_bias = setup.epilogue<AddGradient>(2);
  return {[=, scratch = tiling.take_partials(setup)](const Context& ctx) {
    const Array<Pair> partials = ctx.array(scratch).as<Pair>();
    Norm norm = {op.norm, ctx.in(2), ctx.in(3), ctx.in(4), ctx.in(5)};
    const ResidualArrays residual = {ctx.in(6), ctx.in(7), ctx.out(3)};
    const WeightAndBias finish = {{ctx, 1, add_weight}, {ctx, 2, add_bias}};
    LAUNCH_ON(sum_norm_gradients, ctx.stream, tiling, norm, ctx.in(0), ctx.in(1), residual,
              partials, finish);
    finish_chunks(ctx.stream, tiling, partials, finish);
    const bool is_masked = op.norm.adds_residual;
    norm.op.relu = norm.op.relu && !is_masked;
    LAUNCH_ON(norm_input_gradient, ctx.stream, tiling, norm, ctx.out(1), ctx.out(2),
              is_masked ? residual.masked_dy : ctx.in(0), ctx.in(1), ctx.out(0));
  }};
}

}  // namespace lockstep::cuda
