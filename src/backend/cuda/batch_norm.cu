// Batch norm's forward pass, with the residual, the ReLU and the pool that the passes fuse into it.

#include "backend/cuda/batch_norm.cuh"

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

template <class Access>
KERNEL sum_moments(Tiling tiling, AnyArray x, Array<Pair> partials, WriteMoments finish) {
  const Slice slice(tiling);
  const auto fetch = [&](int64_t at) { return Access::fetch(x, at); };
  const auto origin = Access::widen(fetch(slice.column));
  ChannelSums<Access::width> sums;
  for_each_map_row<4>(slice, fetch, [&](int64_t /*at*/, const typename Access::Stored& row) {
    const auto values = Access::widen(row);
    for (int i = 0; i < Access::width; ++i) {
      const float distance = values[i] - origin[i];
      sums.first[i] += distance;
      sums.second[i] += distance * distance;
    }
  });
  reduce_channel_sums(tiling, slice, sums, partials, finish);
}

// `residual` and `mask` may be empty.
template <class Access>
KERNEL normalise(Tiling tiling, NormOperands norm, AnyArray x, AnyArray residual, AnyArray y,
                 Array<uint8_t> mask) {
  struct Fetched {
    typename Access::Stored x;
    typename Access::Stored residual;
  };
  const Slice slice(tiling);
  const NormCoefficients<Access::width> channels(norm, slice.column);
  const auto fetch = [&](int64_t at) {
    Fetched row = {Access::fetch(x, at)};
    if (norm.op.adds_residual) {
      row.residual = Access::fetch(residual, at);
    }
    return row;
  };
  for_each_map_row<2>(slice, fetch, [&](int64_t at, const Fetched& row) {
    auto values = Access::widen(row.x);
    const auto added = Access::widen(row.residual);
    for (int i = 0; i < Access::width; ++i) {
      const float normed = channels.output(i, values[i]);
      values[i] = norm.activated(norm.op.adds_residual ? normed + added[i] : normed);
    }
    Access::put(y, at, values);
    if (mask.data != nullptr) {
      unsigned bits = 0;
      for (int i = 0; i < Access::width; ++i) {
        bits |= norm.passes(Access::rounded(y, values[i])) ? 1U << i : 0;
      }
      mask[at / Access::width] = static_cast<uint8_t>(bits);
    }
  });
}

struct PooledOutputs {
  AnyArray y;
  AnyArray winners;
  Array<uint8_t> choice;
};

// The tiling is of the output. Candidates are rounded before they are compared, so ties fall as in
// a separate MaxPool.
template <class Access>
KERNEL normalise_and_pool(Tiling tiling, NormOperands norm, PoolMaps input, PoolMaps output,
                          AnyArray x, PooledOutputs out) {
  constexpr int width = Access::width;
  const Slice slice(tiling);
  const NormCoefficients<width> channels(norm, slice.column);
  const auto size = static_cast<int>(norm.op.pool.size);
  const auto padding = static_cast<int>(norm.op.pool.padding);
  for (int64_t at = slice.first; at < slice.end; at += slice.step) {
    const PoolMaps::Place place = output.place_of(at);
    Pack<width> best = {};
    Pack<width> winners = {};
    Pack<width, uint8_t> choice = {};
    bool is_first = true;
    for (int r = 0; r < size; ++r) {
      typename Access::Stored taps[max_pool_taps] = {};
      bool is_inside[max_pool_taps];
#pragma unroll
      for (int s = 0; s < max_pool_taps; ++s) {
        const PoolMaps::Place tap = {place.sample, 2 * place.row - padding + r,
                                     2 * place.column - padding + s};
        is_inside[s] = s < size && input.contains(tap);
        if (is_inside[s]) {
          taps[s] = Access::fetch(x, input.index_of(tap, slice.column));
        }
      }
#pragma unroll
      for (int s = 0; s < max_pool_taps; ++s) {
        if (!is_inside[s]) {
          continue;
        }
        const Pack<width> values = Access::widen(taps[s]);
        for (int i = 0; i < width; ++i) {
          const float y = Access::rounded(out.y, norm.activated(channels.output(i, values[i])));
          const bool wins = is_first || beats(y, best[i]);
          best[i] = wins ? y : best[i];
          winners[i] = wins ? values[i] : winners[i];
          choice[i] = wins ? static_cast<uint8_t>(r * size + s) : choice[i];
        }
        is_first = false;
      }
    }
    Access::put(out.y, at, best);
    Access::put(out.winners, at, winners);
    store(out.choice, at, choice);
  }
}

template <class Access>
Kernel batch_norm_kernel(const BatchNorm& op, Setup& setup) {
  const Tiling tiling = tile_maps(setup.in(0).shape, Access::width);
  const Tiling of_y = tile_maps(setup.out(0).shape, Access::width);
  const std::optional<AddMoments> add = setup.epilogue<AddMoments>(1);
  return {[=, scratch = tiling.take_partials(setup)](const Context& ctx) {
    const Array<Pair> partials = ctx.array(scratch).as<Pair>();
    const WriteMoments finish = {.rows = tiling.rows,
                                 .first_row = ctx.in(0).part(0, tiling.columns),
                                 .mean = ctx.out(1),
                                 .variance = ctx.out(2),
                                 .add = add.value_or(AddMoments{}),
                                 .totals = {add ? ctx.shared.totals : nullptr}};
    launch_blocks(sum_moments<Access>, ctx.stream, tiling.blocks(), tiling, ctx.in(0), partials,
                  finish);
    finish_chunks(ctx.stream, tiling, partials, finish);
    const NormOperands norm = {op, ctx.in(1), ctx.in(2), finish.mean, finish.variance};
    if (op.pools) {
      launch_blocks(normalise_and_pool<Access>, ctx.stream, of_y.blocks(), of_y, norm,
                    PoolMaps(ctx.instruction.inputs[0].shape),
                    PoolMaps(ctx.instruction.outputs[0].shape), ctx.in(0),
                    PooledOutputs{ctx.out(0), ctx.out(3), ctx.out(4).as<uint8_t>()});
    } else {
      launch_blocks(normalise<Access>, ctx.stream, of_y.blocks(), of_y, norm, ctx.in(0), ctx.in(3),
                    ctx.out(0), ctx.out(3).as<uint8_t>());
    }
  }};
}

}  // namespace

template <>
Kernel make_kernel(const BatchNorm& op, Setup& setup) {
  return with_map_access(setup.instruction, [&](auto access) {
    return batch_norm_kernel<decltype(access)>(op, setup);
  });
}

}  // namespace lockstep::cuda
