// Batch norm's backward pass: one kernel sums the gradients of weight and bias, and a second, which
// needs those sums, writes dx. A fused residual comes with its mask, and a fused pool with its
// choices.

#include "backend/cuda/batch_norm.cuh"

namespace lockstep::cuda {
namespace {

// Empty unless the norm adds a residual.
struct ResidualArrays {
  Array<uint8_t> mask;
  AnyArray second_dy;  // may be empty even then
  AnyArray masked_dy;
};

template <class Access>
KERNEL sum_norm_gradients(Tiling tiling, NormOperands norm, AnyArray dy, AnyArray x,
                          ResidualArrays residual, Array<Pair> partials, WeightAndBias finish) {
  struct Fetched {
    typename Access::Stored x;
    typename Access::Stored dy;
    typename Access::Stored second_dy;
    unsigned mask;
  };
  const Slice slice(tiling);
  const NormCoefficients<Access::width> channels(norm, slice.column);
  const auto fetch = [&](int64_t at) {
    Fetched row = {Access::fetch(x, at), Access::fetch(dy, at)};
    if (residual.second_dy.data != nullptr) {
      row.second_dy = Access::fetch(residual.second_dy, at);
    }
    if (norm.op.adds_residual) {
      row.mask = residual.mask[at / Access::width];
    }
    return row;
  };
  ChannelSums<Access::width> sums;
  for_each_map_row<2>(slice, fetch, [&](int64_t at, const Fetched& row) {
    const auto values = Access::widen(row.x);
    auto gradients = Access::widen(row.dy) + Access::widen(row.second_dy);
    for (int i = 0; i < Access::width; ++i) {
      const bool passes = norm.op.adds_residual ? (row.mask >> i & 1) != 0
                                                : norm.passes(channels.output(i, values[i]));
      gradients[i] = passes ? gradients[i] : 0.0F;
      sums.first[i] += gradients[i] * channels.standardised(i, values[i]);
      sums.second[i] += gradients[i];
    }
    if (norm.op.adds_residual) {
      Access::put(residual.masked_dy, at, gradients);
    }
  });
  reduce_channel_sums(tiling, slice, sums, partials, finish);
}

struct SummedGradients {
  AnyArray dweight;
  AnyArray dbias;
};

// dx = scale * (dy - mean of dy - standardised x * mean of (dy * standardised x))
template <int Width>
struct NormInputGradient {
  NormCoefficients<Width> channels;
  Pack<Width> slope;
  Pack<Width> offset;

  __device__ NormInputGradient(const NormOperands& norm, const SummedGradients& sums, int64_t first,
                               int64_t rows)
      : channels(norm, first),
        slope(load<Width>(sums.dweight, first)),
        offset(load<Width>(sums.dbias, first)) {
    const float share = 1 / static_cast<float>(rows);
    for (int i = 0; i < Width; ++i) {
      slope[i] *= share;
      offset[i] *= share;
    }
  }

  __device__ Pack<Width> operator()(const NormOperands& norm, const Pack<Width>& dy,
                                    const Pack<Width>& x) const {
    Pack<Width> dx;
    for (int i = 0; i < Width; ++i) {
      const float passed = norm.passes(channels.output(i, x[i])) ? dy[i] : 0.0F;
      const float explained = offset[i] + slope[i] * channels.standardised(i, x[i]);
      dx[i] = channels.scale[i] * (passed - explained);
    }
    return dx;
  }
};

template <class Access>
KERNEL norm_input_gradient(Tiling tiling, NormOperands norm, SummedGradients sums, AnyArray dy,
                           AnyArray x, AnyArray dx) {
  struct Fetched {
    typename Access::Stored x;
    typename Access::Stored dy;
  };
  const Slice slice(tiling);
  const NormInputGradient<Access::width> gradient(norm, sums, slice.column, tiling.rows);
  const auto fetch = [&](int64_t at) {
    return Fetched{Access::fetch(x, at), Access::fetch(dy, at)};
  };
  for_each_map_row<2>(slice, fetch, [&](int64_t at, const Fetched& row) {
    Access::put(dx, at, gradient(norm, Access::widen(row.dy), Access::widen(row.x)));
  });
}

// Each x gathers dy from the windows that chose it, in their row-major order: no atomics. At most
// two windows along each axis span it.
template <class Access>
KERNEL unpool_input_gradient(Tiling tiling, NormOperands norm, SummedGradients sums, PoolMaps input,
                             PoolMaps output, AnyArray dy, Array<uint8_t> choice, AnyArray x,
                             AnyArray dx) {
  constexpr int width = Access::width;
  const Slice slice(tiling);
  const NormInputGradient<width> gradient(norm, sums, slice.column, tiling.rows);
  const auto size = static_cast<int>(norm.op.pool.size);
  const auto padding = static_cast<int>(norm.op.pool.padding);
  for (int64_t at = slice.first; at < slice.end; at += slice.step) {
    const typename Access::Stored stored_x = Access::fetch(x, at);
    const PoolMaps::Place place = input.place_of(at);
    const int row = place.row + padding;
    const int column = place.column + padding;
    Pack<width> sum = {};
#pragma unroll 1  // all four windows at once would spill registers in fp32
    for (int r = row % 2 + 2; r >= 0; r -= 2) {
      typename Access::Stored stored_dy[2] = {};  // 0 for a window that does not span this x
      Pack<width, uint8_t> choices[2] = {};
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        const PoolMaps::Place window = {place.sample, (row - r) / 2, column / 2 - 1 + k};
        if (r < size && column - 2 * window.column < size && output.contains(window)) {
          stored_dy[k] = Access::fetch(dy, output.index_of(window, slice.column));
          choices[k] = load<width>(choice, output.index_of(window, slice.column));
        }
      }
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        const int tap = r * size + column % 2 + 2 - 2 * k;
        const Pack<width> values = Access::widen(stored_dy[k]);
        for (int i = 0; i < width; ++i) {
          sum[i] += choices[k][i] == tap ? values[i] : 0.0F;
        }
      }
    }
    Access::put(dx, at, gradient(norm, sum, Access::widen(stored_x)));
  }
}

template <class Access>
Kernel batch_norm_grad_kernel(const BatchNorm& op, Setup& setup) {
  const Tiling of_dy = tile_maps(setup.in(0).shape, Access::width);
  const Tiling of_x = tile_maps(setup.in(1).shape, Access::width);
  const std::optional<AddGradient> add_weight = setup.epilogue<AddGradient>(1);
  const std::optional<AddGradient> add_bias = setup.epilogue<AddGradient>(2);
  return {[=, scratch = of_dy.take_partials(setup)](const Context& ctx) {
    const Array<Pair> partials = ctx.array(scratch).as<Pair>();
    NormOperands norm = {op, ctx.in(2), ctx.in(3), ctx.in(4), ctx.in(5)};
    ResidualArrays residual = {};
    if (op.adds_residual) {
      residual = {ctx.in(6).as<uint8_t>(), ctx.in(7), ctx.out(3)};
    }
    const WeightAndBias finish = {{ctx, 1, add_weight}, {ctx, 2, add_bias}};
    // Behind a pool only the windows' winners have a gradient, so the sums need no other x.
    launch_blocks(sum_norm_gradients<Access>, ctx.stream, of_dy.blocks(), of_dy, norm, ctx.in(0),
                  ctx.in(op.pools ? 6 : 1), residual, partials, finish);
    finish_chunks(ctx.stream, of_dy, partials, finish);

    const SummedGradients sums = {ctx.out(1), ctx.out(2)};
    if (op.pools) {
      launch_blocks(unpool_input_gradient<Access>, ctx.stream, of_x.blocks(), of_x, norm, sums,
                    PoolMaps(ctx.instruction.inputs[1].shape),
                    PoolMaps(ctx.instruction.inputs[0].shape), ctx.in(0), ctx.in(7).as<uint8_t>(),
                    ctx.in(1), ctx.out(0));
      return;
    }
    norm.op.relu = op.relu && !op.adds_residual;  // the residual's gradient is masked already
    launch_blocks(norm_input_gradient<Access>, ctx.stream, of_x.blocks(), of_x, norm, sums,
                  op.adds_residual ? residual.masked_dy : ctx.in(0), ctx.in(1), ctx.out(0));
  }};
}

}  // namespace

template <>
Kernel make_kernel(const BatchNormGrad& op, Setup& setup) {
  return with_map_access(setup.instruction, [&](auto access) {
    return batch_norm_grad_kernel<decltype(access)>(op.norm, setup);
  });
}

}  // namespace lockstep::cuda
