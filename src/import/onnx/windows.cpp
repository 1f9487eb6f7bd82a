// Convolutions and pools. One-dimensional ones run on feature maps of one row.

#include <algorithm>
#include <array>
#include <cmath>

#include "import/onnx/call.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::importing {
namespace {

constexpr int64_t longest_window = int64_t{1} << 20;

// ONNX pads the two ends of an axis apart, where a WindowDim pads them alike.
struct Sweep {
  WindowDim slide;  // without padding
  int64_t inputs = 1;
  int64_t before = 0;
  int64_t after = 0;
  int64_t outputs = 1;

  int64_t reach() const { return slide.dilation * (slide.size - 1) + 1; }
  int64_t span(int64_t places) const { return (places - 1) * slide.stride + reach(); }
};

using Sweeps = std::array<Sweep, 2>;

Term as_maps(Call& call, const Term& x) {
  if (x.rank() != 3 && x.rank() != 4) {
    refuse("it takes one or two spatial axes, but has a value of shape {}", shape_text(x.shape));
  }
  return x.rank() == 3 ? call.unsqueeze(x, 2) : x;
}

Term like_input(Call& call, const Term& maps) {
  const Shape& shape = maps.shape;
  return call.input(0).rank() == 3 ? call.reshape(maps, {shape[0], shape[1], shape[3]}) : maps;
}

// For rows and columns; and again for their other ends, if it has `ends` 2.
Numbers spatial_list(const Call& call, const std::string& name, int64_t neutral, size_t ends = 1) {
  const size_t axes = call.input(0).rank() - 2;
  Numbers list = call.list(name, Numbers(axes * ends, neutral));
  const auto is_in_range = [&](int64_t x) { return x >= neutral && x <= longest_window; };
  if (list.size() != axes * ends || !std::ranges::all_of(list, is_in_range)) {
    refuse("its {} should be {} numbers from {} to {}", name, axes * ends, neutral, longest_window);
  }
  for (size_t end = 0; axes == 1 && end < ends; ++end) {
    list.insert(list.begin() + static_cast<int64_t>(2 * end), neutral);
  }
  return list;
}

std::string automatic_padding(const Call& call) {
  return call.choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"});
}

void share_padding(Sweep& sweep, int64_t total, bool more_after) {
  const int64_t half = total >> 1;  // rounded down, for a negative total too
  sweep.before = more_after ? half : total - half;
  sweep.after = total - sweep.before;
}

Sweeps given_sweeps(const Call& call, const Term& maps, const Numbers& sizes) {
  const Numbers strides = spatial_list(call, "strides", 1);
  const Numbers dilations = spatial_list(call, "dilations", 1);
  const Numbers pads = spatial_list(call, "pads", 0, 2);
  const auto along = [&](int i) {
    return Sweep{{sizes[i], strides[i], 0, dilations[i]}, maps.shape[2 + i], pads[i], pads[2 + i]};
  };
  return {along(0), along(1)};
}

Sweeps forward_sweeps(const Call& call, const Term& maps, const Numbers& sizes) {
  const std::string automatic = automatic_padding(call);
  Sweeps sweeps = given_sweeps(call, maps, sizes);
  for (Sweep& sweep : sweeps) {
    const int64_t stride = sweep.slide.stride;
    if (automatic.starts_with("SAME")) {
      const int64_t missing = sweep.span(ceil_div(sweep.inputs, stride)) - sweep.inputs;
      share_padding(sweep, std::max<int64_t>(missing, 0), automatic == "SAME_UPPER");
    }
    const int64_t rounding = call.whole("ceil_mode", 0) != 0 ? stride - 1 : 0;
    const int64_t room = sweep.before + sweep.inputs + sweep.after - sweep.reach() + rounding;
    if (room < 0) {
      refuse("its window is larger than its input, {}", shape_text(call.input(0).shape));
    }
    sweep.outputs = room / stride + 1;
    if (rounding > 0 && (sweep.outputs - 1) * stride >= sweep.before + sweep.inputs) {
      --sweep.outputs;  // no window starts in the padding at the end
    }
  }
  return sweeps;
}

// Pads the maps with `fill` where the kernel's own padding will not do.
Window fit_window(Call& call, Term& maps, const Sweeps& sweeps, double fill) {
  const auto along = [&](int i) {
    const Sweep& sweep = sweeps[i];
    WindowDim slide = sweep.slide;
    slide.padding = sweep.before;
    const bool is_modest = 2 * slide.padding <= slide.size && slide.dilation == 1;
    const bool kernel_pads =
        slide.padding == 0 || (fill == 0 ? slide.padding < sweep.reach() : is_modest);
    if (kernel_pads && slide.outputs(sweep.inputs) == sweep.outputs) {
      return slide;
    }
    const int64_t after = sweep.span(sweep.outputs) - sweep.before - sweep.inputs;
    maps = call.pad(maps, 2 + i, sweep.before, std::max<int64_t>(after, 0), number(fill));
    return sweep.slide;
  };
  return {along(0), along(1)};
}

int64_t groups_of(const Call& call) {
  const int64_t groups = call.whole("group", 1);
  if (groups < 1) {
    refuse("it has {} groups", groups);
  }
  return groups;
}

Term with_bias(Call& call, const Term& maps) {
  return like_input(call, call.add(maps, per_channel(call, call.input_or(2, 0), maps)));
}

Term convolution(Call& call) {
  Term maps = as_maps(call, call.input(0));
  const Term weights = as_maps(call, call.input(1));
  const Sweeps sweeps = forward_sweeps(call, maps, {weights.shape[2], weights.shape[3]});
  const Conv op = {fit_window(call, maps, sweeps, 0), groups_of(call)};
  return with_bias(call, call.apply(op, {maps, weights}));
}

Term transposed_convolution(Call& call) {
  const Term maps = as_maps(call, call.input(0));
  const Term weights = as_maps(call, call.input(1));
  const std::string automatic = automatic_padding(call);
  const Numbers extra = spatial_list(call, "output_padding", 0);
  const Numbers wanted = spatial_list(call, "output_shape", 1);
  Sweeps sweeps = given_sweeps(call, maps, {weights.shape[2], weights.shape[3]});
  Shape shape = {maps.shape[0], weights.shape[1] * groups_of(call)};
  for (int i = 0; i < 2; ++i) {
    Sweep& sweep = sweeps[i];
    const int64_t full = sweep.span(sweep.inputs);
    if (call.has_attribute("output_shape")) {
      const int64_t total = full + extra[i] - wanted[i];
      share_padding(sweep, total, automatic == "SAME_UPPER");
    } else if (automatic.starts_with("SAME")) {
      share_padding(sweep, full + extra[i] - sweep.inputs * sweep.slide.stride,
                    automatic == "SAME_UPPER");
    }
    sweep.after -= extra[i];
    // The kernel crops if a convolution with such padding takes its result back to the input.
    WindowDim padded = sweep.slide;
    padded.padding = sweep.before;
    const int64_t cropped = full - sweep.before - sweep.after;
    if (sweep.before >= 0 && sweep.before < sweep.reach() &&
        padded.outputs(cropped) == sweep.inputs) {
      sweep = {.slide = padded};
      shape.push_back(cropped);
    } else {
      shape.push_back(full);
    }
  }
  check_shape(shape);
  const Conv conv = {{sweeps[0].slide, sweeps[1].slide}, groups_of(call)};
  Term y = call.apply(ConvInputGrad{conv, shape}, {maps, weights});
  for (int i = 0; i < 2; ++i) {
    y = call.pad(y, 2 + i, -sweeps[i].before, -sweeps[i].after, number(0));
  }
  return with_bias(call, y);
}

Term max_pool(Call& call) {
  Term maps = as_maps(call, call.input(0));
  const Sweeps sweeps = forward_sweeps(call, maps, spatial_list(call, "kernel_shape", 1));
  const MaxPool op = {fit_window(call, maps, sweeps, -INFINITY)};
  return like_input(call, call.apply(op, {maps}));
}

// How many places each window's sum is divided by.
Term window_counts(Call& call, const Sweep& sweep) {
  const bool counts_padding = call.whole("count_include_pad", 0) != 0;
  const int64_t first = counts_padding ? 0 : sweep.before;
  const int64_t end = sweep.before + sweep.inputs + (counts_padding ? sweep.after : 0);
  const auto count = [&](double output, double) {
    const auto taps_below = [&](int64_t place) {
      const int64_t room = place - static_cast<int64_t>(output) * sweep.slide.stride;
      return std::clamp<int64_t>(ceil_div(room, sweep.slide.dilation), 0, sweep.slide.size);
    };
    return taps_below(end) - taps_below(first);
  };
  return call.fold(count, counting(call, sweep.outputs), number(0), Kind::real);
}

// A depthwise convolution with weights of 1.
Term average_pool(Call& call) {
  Term maps = as_maps(call, call.input(0));
  const Numbers sizes = spatial_list(call, "kernel_shape", 1);
  const Sweeps sweeps = forward_sweeps(call, maps, sizes);
  const auto is_global = [](const Sweep& sweep) {
    return sweep.slide.size == sweep.inputs && sweep.before == 0 && sweep.after == 0;
  };
  if (std::ranges::all_of(sweeps, is_global)) {
    return like_input(call, call.mean(maps, {2, 3}));
  }
  const int64_t channels = maps.shape[1];
  const Conv op = {fit_window(call, maps, sweeps, 0), channels};
  const Term sums = call.apply(op, {maps, broadcast(number(1), {channels, 1, sizes[0], sizes[1]})});
  const Term rows = call.unsqueeze(window_counts(call, sweeps[0]), 1);
  const Term counts = call.multiply(rows, window_counts(call, sweeps[1]));
  return like_input(call, call.multiply(sums, call.divide(number(1), counts)));
}

}  // namespace

void add_window_rules(Rules& rules) {
  rules.add("Conv", 3, convolution);
  rules.add("ConvTranspose", 3, transposed_convolution);
  rules.add("MaxPool", 1, max_pool);
  rules.add("AveragePool", 1, average_pool);
}

}  // namespace lockstep::importing
