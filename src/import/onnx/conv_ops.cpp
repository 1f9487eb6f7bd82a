// Convolutions and pools. One-dimensional ones run on feature maps of one row.

#include <algorithm>
#include <array>
#include <cmath>

#include "import/onnx/node_context.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::importing {
namespace {

constexpr int64_t longest_window = int64_t{1} << 20;

// ONNX pads each end of an axis separately, while a WindowDim pads both alike.
struct WindowAxis {
  WindowDim window;  // without padding
  int64_t inputs = 1;
  int64_t before = 0;
  int64_t after = 0;
  int64_t outputs = 1;

  int64_t reach() const { return window.dilation * (window.size - 1) + 1; }
  int64_t span(int64_t steps) const { return (steps - 1) * window.stride + reach(); }
};

using WindowAxes = std::array<WindowAxis, 2>;

Proxy as_maps(NodeContext& ctx, const Proxy& x) {
  if (x.rank() != 3 && x.rank() != 4) {
    refuse("it takes one or two spatial axes, but has a value of shape {}", shape_text(x.shape));
  }
  return x.rank() == 3 ? ctx.unsqueeze(x, 2) : x;
}

Proxy like_input(NodeContext& ctx, const Proxy& maps) {
  const Shape& shape = maps.shape;
  return ctx.input(0).rank() == 3 ? ctx.reshape(maps, {shape[0], shape[1], shape[3]}) : maps;
}

// For rows and columns; and again for their other ends, if it has `ends` 2.
Ints spatial_list(const NodeContext& ctx, const std::string& name, int64_t neutral,
                  size_t ends = 1) {
  const size_t axes = ctx.input(0).rank() - 2;
  Ints list = ctx.get_ints(name, Ints(axes * ends, neutral));
  const auto is_in_range = [&](int64_t x) { return x >= neutral && x <= longest_window; };
  if (list.size() != axes * ends || !std::ranges::all_of(list, is_in_range)) {
    refuse("its {} should be {} numbers from {} to {}", name, axes * ends, neutral, longest_window);
  }
  for (size_t end = 0; axes == 1 && end < ends; ++end) {
    list.insert(list.begin() + static_cast<int64_t>(2 * end), neutral);
  }
  return list;
}

std::string automatic_padding(const NodeContext& ctx) {
  return ctx.get_choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"});
}

void split_padding(WindowAxis& dim, int64_t total, bool more_after) {
  const int64_t half = total >> 1;  // rounded down, for a negative total too
  dim.before = more_after ? half : total - half;
  dim.after = total - dim.before;
}

WindowAxes stated_axes(const NodeContext& ctx, const Proxy& maps, const Ints& sizes) {
  const Ints strides = spatial_list(ctx, "strides", 1);
  const Ints dilations = spatial_list(ctx, "dilations", 1);
  const Ints pads = spatial_list(ctx, "pads", 0, 2);
  const auto along = [&](int i) {
    return WindowAxis{
        {sizes[i], strides[i], 0, dilations[i]}, maps.shape[2 + i], pads[i], pads[2 + i]};
  };
  return {along(0), along(1)};
}

WindowAxes window_axes(const NodeContext& ctx, const Proxy& maps, const Ints& sizes) {
  const std::string automatic = automatic_padding(ctx);
  WindowAxes dims = stated_axes(ctx, maps, sizes);
  for (WindowAxis& dim : dims) {
    const int64_t stride = dim.window.stride;
    if (automatic.starts_with("SAME")) {
      const int64_t missing = dim.span(ceil_div(dim.inputs, stride)) - dim.inputs;
      split_padding(dim, std::max<int64_t>(missing, 0), automatic == "SAME_UPPER");
    }
    const int64_t rounding = ctx.get_int("ceil_mode", 0) != 0 ? stride - 1 : 0;
    const int64_t room = dim.before + dim.inputs + dim.after - dim.reach() + rounding;
    if (room < 0) {
      refuse("its window is larger than its input, {}", shape_text(ctx.input(0).shape));
    }
    dim.outputs = room / stride + 1;
    if (rounding > 0 && (dim.outputs - 1) * stride >= dim.before + dim.inputs) {
      --dim.outputs;  // no window starts in the padding at the end
    }
  }
  return dims;
}

// Pads the maps with `fill` where the kernel's own padding will not do.
Window fit_window(NodeContext& ctx, Proxy& maps, const WindowAxes& dims, double fill) {
  const auto along = [&](int i) {
    const WindowAxis& dim = dims[i];
    WindowDim window = dim.window;
    window.padding = dim.before;
    const bool is_modest = 2 * window.padding <= window.size && window.dilation == 1;
    const bool kernel_pads =
        window.padding == 0 || (fill == 0 ? window.padding < dim.reach() : is_modest);
    if (kernel_pads && window.outputs(dim.inputs) == dim.outputs) {
      return window;
    }
    const int64_t after = dim.span(dim.outputs) - dim.before - dim.inputs;
    maps = ctx.pad(maps, 2 + i, dim.before, std::max<int64_t>(after, 0), scalar(fill));
    return dim.window;
  };
  return {along(0), along(1)};
}

int64_t groups_of(const NodeContext& ctx) {
  const int64_t groups = ctx.get_int("group", 1);
  if (groups < 1) {
    refuse("it has {} groups", groups);
  }
  return groups;
}

Proxy with_bias(NodeContext& ctx, const Proxy& maps) {
  return like_input(ctx, ctx.add(maps, per_channel(ctx, ctx.input_or(2, 0), maps)));
}

Proxy convolution(NodeContext& ctx) {
  Proxy maps = as_maps(ctx, ctx.input(0));
  const Proxy weights = as_maps(ctx, ctx.input(1));
  const WindowAxes dims = window_axes(ctx, maps, {weights.shape[2], weights.shape[3]});
  const Conv op = {fit_window(ctx, maps, dims, 0), groups_of(ctx)};
  return with_bias(ctx, ctx.apply(op, {maps, weights}));
}

Proxy transposed_convolution(NodeContext& ctx) {
  const Proxy maps = as_maps(ctx, ctx.input(0));
  const Proxy weights = as_maps(ctx, ctx.input(1));
  const std::string automatic = automatic_padding(ctx);
  const Ints extra = spatial_list(ctx, "output_padding", 0);
  const Ints wanted = spatial_list(ctx, "output_shape", 1);
  WindowAxes dims = stated_axes(ctx, maps, {weights.shape[2], weights.shape[3]});
  Shape shape = {maps.shape[0], weights.shape[1] * groups_of(ctx)};
  for (int i = 0; i < 2; ++i) {
    WindowAxis& dim = dims[i];
    const int64_t full = dim.span(dim.inputs);
    if (ctx.has_attribute("output_shape")) {
      const int64_t total = full + extra[i] - wanted[i];
      split_padding(dim, total, automatic == "SAME_UPPER");
    } else if (automatic.starts_with("SAME")) {
      split_padding(dim, full + extra[i] - dim.inputs * dim.window.stride,
                    automatic == "SAME_UPPER");
    }
    dim.after -= extra[i];
    // The kernel crops if a convolution with such padding takes its result back to the input.
    WindowDim padded = dim.window;
    padded.padding = dim.before;
    const int64_t cropped = full - dim.before - dim.after;
    if (dim.before >= 0 && dim.before < dim.reach() && padded.outputs(cropped) == dim.inputs) {
      dim = {.window = padded};
      shape.push_back(cropped);
    } else {
      shape.push_back(full);
    }
  }
  check_shape(shape);
  const Conv conv = {{dims[0].window, dims[1].window}, groups_of(ctx)};
  Proxy y = ctx.apply(ConvInputGrad{conv, shape}, {maps, weights});
  for (int i = 0; i < 2; ++i) {
    y = ctx.pad(y, 2 + i, -dims[i].before, -dims[i].after, scalar(0));
  }
  return with_bias(ctx, y);
}

Proxy max_pool(NodeContext& ctx) {
  if (is_wide_integer(ctx.input(0).dtype)) {
    refuse("it pools {}, but ONNX pools only floats and bytes; cast the values first",
           dtype_name(ctx.input(0).dtype));
  }
  Proxy maps = as_maps(ctx, ctx.cast(ctx.input(0), DType::f32));
  const WindowAxes dims = window_axes(ctx, maps, spatial_list(ctx, "kernel_shape", 1));
  const MaxPool op = {fit_window(ctx, maps, dims, -INFINITY)};
  return like_input(ctx, ctx.cast(ctx.apply(op, {maps}), ctx.input(0).dtype));
}

// How many elements each window's sum is divided by.
Proxy window_counts(NodeContext& ctx, const WindowAxis& dim) {
  const bool counts_padding = ctx.get_int("count_include_pad", 0) != 0;
  const int64_t first = counts_padding ? 0 : dim.before;
  const int64_t end = dim.before + dim.inputs + (counts_padding ? dim.after : 0);
  const auto count = [&](int64_t output) {
    const auto taps_below = [&](int64_t position) {
      const int64_t room = position - output * dim.window.stride;
      return std::clamp<int64_t>(ceil_div(room, dim.window.dilation), 0, dim.window.size);
    };
    return taps_below(end) - taps_below(first);
  };
  return ctx.tabulate(DType::f32, dim.outputs, count);
}

// A depthwise convolution with weights of 1.
Proxy average_pool(NodeContext& ctx) {
  Proxy maps = as_maps(ctx, ctx.input(0));
  const Ints sizes = spatial_list(ctx, "kernel_shape", 1);
  const WindowAxes dims = window_axes(ctx, maps, sizes);
  const auto is_global = [](const WindowAxis& dim) {
    return dim.window.size == dim.inputs && dim.before == 0 && dim.after == 0;
  };
  if (std::ranges::all_of(dims, is_global)) {
    return like_input(ctx, ctx.mean(maps, {2, 3}));
  }
  const int64_t channels = maps.shape[1];
  const Conv op = {fit_window(ctx, maps, dims, 0), channels};
  const Proxy sums = ctx.apply(op, {maps, broadcast(scalar(1), {channels, 1, sizes[0], sizes[1]})});
  const Proxy rows = ctx.unsqueeze(window_counts(ctx, dims[0]), 1);
  const Proxy counts = ctx.multiply(rows, window_counts(ctx, dims[1]));
  return like_input(ctx, ctx.multiply(sums, ctx.divide(scalar(1), counts)));
}

}  // namespace

Converters conv_converters() {
  return {
      {"Conv", {3, convolution}},
      {"ConvTranspose", {3, transposed_convolution}},
      {"MaxPool", {1, max_pool}},
      {"AveragePool", {1, average_pool}},
  };
}

}  // namespace lockstep::importing
