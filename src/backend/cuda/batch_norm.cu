// Batch norm on {rows, channels}, with the ReLU and the residual that lower() folds in.

#include "backend/cuda/columns.cuh"
#include "backend/cuda/sinks.cuh"
#include "lockstep/backend/op_math.hpp"

namespace lockstep::cuda {
namespace {

// The sums are of the distances from the first row, so a large mean cannot swamp the variance.
struct WriteMoments {
  int64_t rows;
  Floats first_row;
  Floats mean;
  Floats variance;
  AddMoments pooled;
  AddAtomically totals;  // null unless the moments are to be pooled

  __device__ void operator()(int64_t channel, Pair sums) const {
    const double shift = sums.first / static_cast<double>(rows);
    const double spread = sums.second / static_cast<double>(rows) - shift * shift;
    const auto own_mean = static_cast<float>(load_one(first_row, channel) + shift);
    const auto own_variance = static_cast<float>(spread < 0 ? 0 : spread);
    store_one(mean, channel, own_mean);
    store_one(variance, channel, own_variance);
    if (totals.words != nullptr) {
      add_moments(pooled.first_total, pooled.count, channel, own_mean, own_variance, totals);
    }
  }
};

template <int Width>
KERNEL sum_moments(Tiling tiling, Floats x, Array<Pair> partials, WriteMoments finish) {
  const Share share(tiling);
  const Pack<Width> origin = load<Width>(x, share.column);
  Pairs<Width> sums = {};
  for (int64_t at = share.first; at < share.end; at += share.step) {
    const Pack<Width> values = load<Width>(x, at);
    for (int i = 0; i < Width; ++i) {
      const double distance = static_cast<double>(values[i]) - origin[i];
      sums.of[i] = sums.of[i] + Pair{distance, distance * distance};
    }
  }
  deliver(tiling, share, sums, partials, finish);
}

struct Norm {
  BatchNorm op;
  Floats weight;
  Floats bias;
  Floats mean;
  Floats variance;
};

// What a thread keeps of its channels while it walks down the rows.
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
KERNEL normalise(Tiling tiling, Norm norm, Floats x, Floats residual, Floats y) {
  const Share share(tiling);
  const Channels<Width> channels(norm, share.column);
  for (int64_t at = share.first; at < share.end; at += share.step) {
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
  Floats y;
  Floats second_dy;  // may be empty
  Floats masked_dy;
};

template <int Width>
KERNEL sum_norm_gradients(Tiling tiling, Norm norm, Floats dy, Floats x, ResidualArrays residual,
                          Array<Pair> partials, GainAndBias finish) {
  const Share share(tiling);
  const Channels<Width> channels(norm, share.column);
  Pairs<Width> sums = {};
  for (int64_t at = share.first; at < share.end; at += share.step) {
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
  deliver(tiling, share, sums, partials, finish);
}

// dx = scale * (dy - mean of dy - standardised x * mean of (dy * standardised x))
template <int Width>
KERNEL norm_input_gradient(Tiling tiling, Norm norm, Floats dweight, Floats dbias, Floats dy,
                           Floats x, Floats dx) {
  const Share share(tiling);
  const Channels<Width> channels(norm, share.column);
  Pack<Width> slope = load<Width>(dweight, share.column);
  Pack<Width> offset = load<Width>(dbias, share.column);
  for (int i = 0; i < Width; ++i) {
    slope[i] /= static_cast<float>(tiling.rows);
    offset[i] /= static_cast<float>(tiling.rows);
  }
  for (int64_t at = share.first; at < share.end; at += share.step) {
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
Task prepare(const BatchNorm& op, Preparation& at) {
  const Tiling tiling = tile_channels(at.in(0));
  const std::optional<AddMoments> pooled = at.epilogue<AddMoments>(1);
  return {[=, scratch = tiling.take_partials(at)](const Call& call) {
    const Array<Pair> partials = call.floats(scratch).as<Pair>();
    const WriteMoments finish = {.rows = tiling.rows,
                                 .first_row = call.in(0).part(0, tiling.columns),
                                 .mean = call.out(1),
                                 .variance = call.out(2),
                                 .pooled = pooled.value_or(AddMoments{}),
                                 .totals = {pooled ? call.shared.totals : nullptr}};
    const Norm norm = {op, call.in(1), call.in(2), finish.mean, finish.variance};
    launch_blocks(FOR_WIDTH(sum_moments, tiling.width), call.stream, tiling.blocks(), tiling,
                  call.in(0), partials, finish);
    finish_chunks(call.stream, tiling, partials, finish);
    launch_blocks(FOR_WIDTH(normalise, tiling.width), call.stream, tiling.blocks(), tiling, norm,
                  call.in(0), call.in(3), call.out(0));
  }};
}

template <>
Task prepare(const BatchNormGrad& op, Preparation& at) {
  const Tiling tiling = tile_channels(at.in(1));
  const std::optional<AddGradient> add_gain = at.epilogue<AddGradient>(1);
  const std::optional<AddGradient> add_bias = at.epilogue<AddGradient>(2);
  return {[=, scratch = tiling.take_partials(at)](const Call& call) {
    const Array<Pair> partials = call.floats(scratch).as<Pair>();
    Norm norm = {op.norm, call.in(2), call.in(3), call.in(4), call.in(5)};
    const ResidualArrays residual = {call.in(6), call.in(7), call.out(3)};
    const GainAndBias finish = {{call, 1, add_gain}, {call, 2, add_bias}};
    launch_blocks(FOR_WIDTH(sum_norm_gradients, tiling.width), call.stream, tiling.blocks(), tiling,
                  norm, call.in(0), call.in(1), residual, partials, finish);
    finish_chunks(call.stream, tiling, partials, finish);
    const bool is_masked = op.norm.adds_residual;
    norm.op.relu = norm.op.relu && !is_masked;
    launch_blocks(FOR_WIDTH(norm_input_gradient, tiling.width), call.stream, tiling.blocks(),
                  tiling, norm, call.out(1), call.out(2),
                  is_masked ? residual.masked_dy : call.in(0), call.in(1), call.out(0));
  }};
}

}  // namespace lockstep::cuda
