// Pools along two or three axes; PyTorch gives a sequence a second axis itself. Evenly spaced
// windows run on the kernels, a volume's first within its planes and then along its depth. Uneven
// ones are taken one axis at a time.

#include <algorithm>
#include <cmath>

#include "import/aten/layer_ops.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::aten {
namespace {

using namespace importing;

// The places of the input that one window covers along one axis.
struct PoolTaps {
  int64_t first;
  int64_t count;
  int64_t step;
};

struct PoolShape {
  Shape input;  // {N, C, ...}, also for PyTorch's unbatched form
  Shape output;
  std::vector<WindowDim> windows;  // none if they are uneven
  bool is_adaptive = false;

  int rank() const { return static_cast<int>(input.size()); }

  PoolTaps taps(int axis, int64_t place) const {
    if (is_adaptive) {
      const int64_t first = place * input[axis] / output[axis];
      return {first, ceil_div((place + 1) * input[axis], output[axis]) - first, 1};
    }
    const WindowDim& window = windows[axis - 2];
    const auto taps_below = [&](int64_t end) {
      const int64_t room = std::max<int64_t>(end - window.input_at(place, 0), 0);
      return std::min(ceil_div(room, window.dilation), window.size);
    };
    const int64_t skipped = taps_below(0);
    if (taps_below(input[axis]) == skipped) {
      refuse("one of its windows lies wholly in the padding");
    }
    return {window.input_at(place, skipped), taps_below(input[axis]) - skipped, window.dilation};
  }

  bool fits_max_kernel() const {
    return !windows.empty() && std::ranges::all_of(windows, [](const WindowDim& window) {
      return window.dilation == 1 || window.padding == 0;
    });
  }
};

// The arguments from `options` on are kernel_size, stride, padding and, for a maximum, dilation. An
// adaptive pool has none. The op's name tells which it is.
PoolShape read_pool(const Call& c, const Shape& input, const Shape& output, size_t options) {
  const std::string& op = c.node->op;
  const auto names = [&](const char* part) { return op.find(part) != std::string::npos; };
  const int axes = names("3d") ? 3 : 2;
  PoolShape pool = {input, output, {}, names("adaptive")};
  if (pool.rank() == axes + 1) {
    pool.input = batched(1, input);
    pool.output = batched(1, output);
  }
  const Axes spatial = axes_from(2, axes + 2);
  if (pool.rank() != axes + 2 || output.size() != input.size() || element_count(input) == 0 ||
      element_count(output) == 0 ||
      with_ones_at(pool.input, spatial) != with_ones_at(pool.output, spatial)) {
    refuse("it cannot pool {} to {}", shape_text(input), shape_text(output));
  }
  if (pool.is_adaptive) {
    for (const int axis : spatial) {
      if (pool.input[axis] % pool.output[axis] != 0) {
        pool.windows.clear();
        break;
      }
      const int64_t size = pool.input[axis] / pool.output[axis];
      pool.windows.push_back({size, size});
    }
    return pool;
  }
  const Ints sizes = per_spatial_axis(c, options, axes, 1);
  const bool has_strides = !c.ints(options + 1).empty();
  const Ints strides = has_strides ? per_spatial_axis(c, options + 1, axes, 1) : sizes;
  const Ints paddings = per_spatial_axis(c, options + 2, axes, 0);
  const Ints dilations = names("max") ? per_spatial_axis(c, options + 3, axes, 1) : Ints(axes, 1);
  for (int i = 0; i < axes; ++i) {
    const WindowDim window = {sizes[i], strides[i], paddings[i], dilations[i]};
    const int64_t outputs = pool.output[2 + i];
    if (2 * window.padding > reach_of(window) || outputs < window.outputs(pool.input[2 + i]) ||
        window.input_at(outputs - 1, 0) >= pool.input[2 + i]) {
      refuse("its windows do not take {} to {}", shape_text(input), shape_text(output));
    }
    pool.windows.push_back(window);
  }
  return pool;
}

// One call of a kernel.
struct PoolStage {
  Window window;
  Shape input;
  Shape output;

  // With room for the last windows of ceil_mode.
  Shape padded() const {
    Shape shape = input;
    for (const int axis : {2, 3}) {
      const WindowDim& dim = axis == 2 ? window.rows : window.columns;
      const int64_t end = dim.input_at(output[axis] - 1, dim.size - 1) + 1;
      shape[axis] = std::max(shape[axis], end - dim.padding);
    }
    check_shape(shape);
    return shape;
  }

  Proxy enter(Call& c, const Proxy& x, double fill) const {
    Proxy maps = regroup_pixels(c, x, input);
    for (const int axis : {2, 3}) {
      maps = c.pad(maps, axis, 0, padded()[axis] - input[axis], scalar(fill));
    }
    return maps;
  }

  Proxy cropped(const Proxy& dx) const {
    return sliced(sliced(dx, 2, 0, input[2]), 3, 0, input[3]);
  }

  // An average is a depthwise convolution with weights of 1.
  Conv summing() const { return {window, input[1]}; }
  Proxy ones() const {
    return broadcast(scalar(1), {input[1], 1, window.rows.size, window.columns.size});
  }
};

std::vector<PoolStage> stages_of(const PoolShape& pool) {
  const Shape& x = pool.input;
  const Shape& y = pool.output;
  const std::vector<WindowDim>& windows = pool.windows;
  if (pool.rank() == 4) {
    return {{{windows[0], windows[1]}, x, y}};
  }
  const int64_t planes = x[0] * x[2];
  return {{{windows[1], windows[2]}, {planes, x[1], x[3], x[4]}, {planes, x[1], y[3], y[4]}},
          {{windows[0], {}}, {x[0], x[1], x[2], y[3] * y[4]}, {x[0], x[1], y[2], y[3] * y[4]}}};
}

// ---- Maxima

// The maxima of any windows, and their places within a channel. The last axis goes first, so that
// of equal values the first in row-major order wins.
Results gathered_maxima(Call& c, const PoolShape& pool, Proxy y) {
  Proxy places = scalar(0, DType::i64);
  int64_t stride = 1;
  for (int axis = pool.rank() - 1; axis >= 2; stride *= pool.input[axis--]) {
    const int64_t outputs = pool.output[axis];
    c.count_folded(outputs);
    int64_t most = 0;
    for (int64_t place = 0; place < outputs; ++place) {
      most = std::max(most, pool.taps(axis, place).count);
    }
    // A short window repeats its last tap.
    const Proxy table = c.tabulate(DType::i64, outputs * most, [&](int64_t i) {
      const PoolTaps taps = pool.taps(axis, i / most);
      return taps.first + std::min(i % most, taps.count - 1) * taps.step;
    });
    const int64_t inner = element_count({y.shape.begin() + axis + 1, y.shape.end()});
    const auto by_window = [&](const Proxy& x) {
      const Proxy lines = c.reshape(broadcast(x, y.shape), {-1, y.shape[axis], inner});
      return c.reshape(c.take(lines, 1, table), {-1, most, inner});
    };
    // Not as a constant, which would be folded to the size of the input.
    const Proxy steps = c.proxy(c.value(c.scale(c.arange(y.shape[axis]), double(stride))));
    const Shape column = with_extent(Shape(y.rank(), 1), axis, y.shape[axis]);
    const Proxy candidates = by_window(c.add(c.reshape(steps, column), places));
    const std::vector<ValueId> best = c.builder.add_node(Reduce{}, {c.value(by_window(y))});
    const Proxy taps = c.reshape(c.arange(most), {most, 1});
    const Proxy wins = c.equal(c.unsqueeze(c.proxy(best[1]), 1), taps);
    const Shape shape = with_extent(y.shape, axis, outputs);
    places = c.reshape(c.sum(c.keep_where(candidates, wins), {1}), shape);
    y = c.reshape(c.proxy(best[0]), shape);
  }
  return {y, places};
}

bool runs_max_kernel(const PoolShape& pool, const Proxy& x) {
  return pool.fits_max_kernel() && is_float(x.dtype);
}

// (self, options...) -> y, indices
Results pool_maxima(Call& c) {
  const PoolShape pool = read_pool(c, c.tensor(0).shape, c.shape(), 1);
  Proxy x = c.reshape(c.tensor(0), pool.input);
  const bool runs_kernel = runs_max_kernel(pool, x);
  Results results = !runs_kernel || c.wants(1) ? gathered_maxima(c, pool, x) : Results(2);
  if (runs_kernel) {
    for (const PoolStage& stage : stages_of(pool)) {
      x = c.apply(MaxPool{stage.window}, {stage.enter(c, x, -INFINITY)});
    }
    results[0] = regroup_pixels(c, x, pool.output);
  }
  return results;
}

// The gradient by the forward kernels' own choices, if they stand for these indices.
std::optional<Proxy> gradient_by_choices(Call& c, const Proxy& dy, const Reference& indices) {
  const Shape input = c.shape();
  const EarlierCall forward(c, indices);
  const std::string& op = c.node->op;
  const bool is_max_pool = op.starts_with("max_pool") || op.starts_with("adaptive_max_pool");
  if (!is_max_pool || indices.output != 1 || c.tensor(0).shape != input || c.shape() != dy.shape) {
    return std::nullopt;
  }
  const PoolShape pool = read_pool(c, input, dy.shape, 1);
  if (!runs_max_kernel(pool, c.tensor(0))) {
    return std::nullopt;
  }
  // The forward op's MaxPool nodes are the last ones up to its result.
  int64_t at = producer_index(c, c.resolve({Reference::Kind::node, indices.index, 0}));
  Proxy dx = c.reshape(dy, pool.output);
  const std::vector<PoolStage> stages = stages_of(pool);
  for (auto stage = stages.rbegin(); stage != stages.rend(); ++stage, --at) {
    while (at >= 0 && !is_one_of<MaxPool>(c.builder.graph.nodes[at].op)) {
      --at;
    }
    if (at < 0 || c.builder.shape(c.builder.graph.nodes[at].outputs[1]) != stage->output) {
      return std::nullopt;
    }
    const Proxy choice = c.proxy(c.builder.graph.nodes[at].outputs[1]);
    const Proxy maps = regroup_pixels(c, dx, stage->output);
    dx = stage->cropped(c.apply(MaxPoolGrad{stage->window, stage->padded()}, {maps, choice}));
  }
  return regroup_pixels(c, dx, pool.input);
}

// (grad_output, self, options..., indices)
Results pool_maxima_backward(Call& c) {
  const Proxy dy = c.operand(0);
  const size_t last = c.node->arguments.size() - 1;
  const std::optional<Reference> source = source_of_argument(c, last);
  if (const auto dx = source ? gradient_by_choices(c, dy, *source) : std::nullopt) {
    return *dx;
  }
  const PoolShape pool = read_pool(c, c.shape(), dy.shape, 2);
  const int64_t maps = pool.input[0] * pool.input[1];
  const int64_t size = element_count(pool.input);
  const int64_t pixels = size / maps;
  const Proxy places = c.reshape(c.cast(c.tensor(last), DType::i64), {maps, -1});
  const Proxy starts = c.reshape(c.scale(c.arange(maps), double(pixels)), {maps, 1});
  const Proxy is_inside = c.less(places, scalar(double(pixels), DType::i64));
  const Proxy is_valid = c.keep_where(is_inside, c.is_zero(c.is_negative(places)));
  const Proxy flat = c.where(is_valid, c.add(places, starts), scalar(-1, DType::i64));
  const Proxy rows = c.proxy(c.index_value(flat, size));
  const Proxy zeros = broadcast(scalar(0), {size, 1});
  return c.apply(ScatterAdd{}, {zeros, rows, c.reshape(dy, {-1, 1})});
}

// ---- Averages

// 1 / what each window's sum is divided by, for feature maps. The arguments from `options` + 4 on
// are count_include_pad and divisor_override.
Proxy window_factors(Call& c, const PoolShape& pool, size_t options) {
  if (!pool.is_adaptive && c.has(options + 5)) {
    return scalar(1 / c.number(options + 5));
  }
  const bool counts_padding = !pool.is_adaptive && c.flag(options + 4);
  Proxy counts = scalar(1);
  for (int axis = 2; axis < pool.rank(); ++axis) {
    const Proxy own = c.tabulate(DType::f32, pool.output[axis], [&](int64_t place) {
      if (!counts_padding) {
        return pool.taps(axis, place).count;
      }
      const WindowDim& window = pool.windows[axis - 2];
      return std::min(window.size, pool.input[axis] + window.padding - window.input_at(place, 0));
    });
    counts = c.multiply(c.unsqueeze(counts, counts.rank()), own);
  }
  return c.reshape(c.divide(scalar(1), counts), {-1, pool.output.back()});
}

bool is_global_pool(const PoolShape& pool) {
  bool is_global = element_count(pool.output) == pool.input[0] * pool.input[1];
  for (int axis = 2; is_global && axis < pool.rank(); ++axis) {
    is_global = pool.taps(axis, 0).count == pool.input[axis];
  }
  return is_global;
}

// Uneven windows' sums, as a product with a matrix of 0 and 1 along each axis; or their gradient.
Proxy summed_by_products(Call& c, const PoolShape& pool, Proxy x, bool backward) {
  for (int axis = pool.rank() - 1; axis >= 2; --axis) {
    const int64_t inputs = pool.input[axis];
    const Proxy covers = c.tabulate(DType::f32, pool.output[axis] * inputs, [&](int64_t i) {
      const PoolTaps taps = pool.taps(axis, i / inputs);
      return taps.first <= i % inputs && i % inputs < taps.first + taps.count;
    });
    const Proxy matrix = c.reshape(covers, {-1, inputs});
    const Proxy lines = movedim(x, axis, -1);
    x = movedim(c.matmul(lines, backward ? matrix : movedim(matrix, 0, 1)), -1, axis);
  }
  return x;
}

Proxy times_factors(Call& c, const Proxy& y, const Proxy& factors) {
  if (y.rank() == 4) {
    return c.multiply(y, factors);
  }
  const Proxy pixels = channels_to_end(c, y);
  const Proxy full = broadcast(factors, {y.shape[2] * y.shape[3], y.shape[4]});
  return movedim(c.multiply(pixels, c.reshape(full, {y.shape[2], y.shape[3], -1, 1})), -1, 1);
}

// (self, options...)
Results pool_averages(Call& c) {
  const PoolShape pool = read_pool(c, c.tensor(0).shape, c.shape(), 1);
  if (!is_float(c.dtype())) {
    refuse("it averages integers; cast them to floats first");
  }
  Proxy x = c.reshape(c.operand(0), pool.input);
  if (is_global_pool(pool)) {
    x = c.reshape(c.sum(as_feature_maps(c, x), {2, 3}), pool.output);
  } else if (pool.windows.empty()) {
    x = summed_by_products(c, pool, x, false);
  } else {
    for (const PoolStage& stage : stages_of(pool)) {
      const Proxy maps = stage.enter(c, x, 0);
      x = c.apply(stage.summing(), {maps, stage.ones()});
    }
    x = regroup_pixels(c, x, pool.output);
  }
  return times_factors(c, x, window_factors(c, pool, 1));
}

// (grad_output, self, options...)
Results pool_averages_backward(Call& c) {
  const PoolShape pool = read_pool(c, c.shape(), c.tensor(0).shape, 2);
  const Proxy dy = c.reshape(c.operand(0), pool.output);
  Proxy dx = times_factors(c, dy, window_factors(c, pool, 2));
  if (is_global_pool(pool)) {
    // At full size, as the fusions of the batch norm before it expect.
    return c.proxy(c.value(broadcast(dx, pool.input)));
  }
  if (pool.windows.empty()) {
    return summed_by_products(c, pool, dx, true);
  }
  const std::vector<PoolStage> stages = stages_of(pool);
  for (auto stage = stages.rbegin(); stage != stages.rend(); ++stage) {
    const Proxy maps = regroup_pixels(c, dx, stage->output);
    const ConvInputGrad op = {stage->summing(), stage->padded()};
    dx = stage->cropped(c.apply(op, {maps, stage->ones()}));
  }
  return regroup_pixels(c, dx, pool.input);
}

}  // namespace

Lowerings pool_lowerings() {
  Lowerings all;
  for (const std::string axes : {"2d", "3d"}) {
    for (const std::string& op :
         {"max_pool" + axes + "_with_indices", "adaptive_max_pool" + axes}) {
      all[op + ".default"] = pool_maxima;
      all[op + "_backward.default"] = pool_maxima_backward;
    }
    for (const std::string& op : {"avg_pool" + axes, "_adaptive_avg_pool" + axes}) {
      all[op + ".default"] = pool_averages;
      all[op + "_backward.default"] = pool_averages_backward;
    }
  }
  return all;
}

}  // namespace lockstep::aten
