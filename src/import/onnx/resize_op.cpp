// Resize, one axis at a time: a copy for the nearest neighbour, and else a product with a matrix.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "import/onnx/node_context.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::importing {
namespace {

struct ResizedAxis {
  int axis = 0;
  double scale = 1;
  int64_t outputs = 1;
};

std::vector<ResizedAxis> resized_axes(NodeContext& ctx) {
  const Proxy& x = ctx.input(0);
  const bool has_sizes = ctx.has(3) && ctx.input(3).size() > 0;
  const std::vector<double> given = ctx.values(ctx.input(has_sizes ? 3 : 2));
  Ints axes(x.rank());
  std::iota(axes.begin(), axes.end(), 0);
  axes = ctx.get_ints("axes", axes);
  const auto is_valid = [](double value) { return value > 0 && value < 0x1p31; };
  if (given.size() != axes_of(x, axes).size() || !std::ranges::all_of(given, is_valid) ||
      x.size() == 0) {
    refuse("it needs a positive scale or size for each axis");
  }
  const Shape shape = ctx.shape_in_file(x);
  std::vector<double> scales = given;
  for (size_t i = 0; has_sizes && i < given.size(); ++i) {
    scales[i] /= static_cast<double>(shape[x.axis(axes[i])]);
  }
  const std::string policy =
      ctx.get_choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  std::vector<ResizedAxis> targets;
  for (size_t i = 0; i < given.size(); ++i) {
    const int axis = x.axis(axes[i]);
    const auto inputs = static_cast<double>(shape[axis]);
    double scale = scales[i];
    double outputs = has_sizes ? given[i] : static_cast<float>(scale * inputs);
    if (has_sizes && policy != "stretch") {
      scale = policy == "not_larger" ? std::ranges::min(scales) : std::ranges::max(scales);
      outputs = scale * inputs + 0.5;
    }
    if (scale != 1) {
      targets.push_back({axis, scale, static_cast<int64_t>(outputs)});
    }
  }
  return targets;
}

// Where each output lies among the inputs.
std::vector<double> source_coordinates(NodeContext& ctx, const ResizedAxis& target,
                                       int64_t extent) {
  const std::string mode = ctx.get_choice(
      "coordinate_transformation_mode",
      {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"});
  const auto inputs = static_cast<double>(extent);
  const auto outputs = static_cast<double>(target.outputs);
  std::vector<double> coords = ctx.values(ctx.arange(target.outputs));
  for (double& coord : coords) {
    if (mode == "asymmetric") {
      coord /= target.scale;
    } else if (mode == "align_corners") {
      coord = target.outputs == 1 ? 0 : coord * (inputs - 1) / (outputs - 1);
    } else if (mode == "pytorch_half_pixel" && target.outputs == 1) {
      coord = 0;
    } else {
      coord = (coord + 0.5) / target.scale - 0.5;
    }
    if (mode == "half_pixel_symmetric") {
      coord += inputs / 2 * (1 - outputs / (inputs * target.scale));
    }
  }
  return coords;
}

Proxy nearest(NodeContext& ctx, const Proxy& x, const ResizedAxis& target) {
  const std::string mode =
      ctx.get_choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"});
  const int64_t inputs = x.shape[target.axis];
  const int64_t copies = target.outputs / inputs;
  constexpr double slack = 1e-9;  // a coordinate that should be whole may be an ulp off
  const double lead = mode.starts_with("round") ? 0.5 : 0;
  const bool ties_go_up = mode == "floor" || mode == "round_prefer_ceil";
  std::vector<double> coords = source_coordinates(ctx, target, inputs);
  bool repeats = target.outputs == copies * inputs;
  for (int64_t i = 0; i < target.outputs; ++i) {
    const double coord =
        ties_go_up ? std::floor(coords[i] + lead + slack) : std::ceil(coords[i] - lead - slack);
    coords[i] = std::clamp(coord, 0.0, static_cast<double>(inputs - 1));
    repeats = repeats && static_cast<int64_t>(coords[i]) == i / copies;
  }
  if (!repeats) {
    return ctx.take(x, target.axis, make_constant(DType::i64, {target.outputs}, coords));
  }
  return ctx.unsqueeze(x, target.axis + 1, copies);
}

double cubic_weight(double distance, double a) {
  if (distance <= 1) {
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
  }
  return distance < 2 ? a * (((distance - 5) * distance + 8) * distance - 4) : 0;
}

Proxy interpolated(NodeContext& ctx, const Proxy& x, const ResizedAxis& target, bool is_cubic) {
  const int64_t inputs = x.shape[target.axis];
  const std::vector<double> coords = source_coordinates(ctx, target, inputs);
  const double narrowing = ctx.get_int("antialias", 0) != 0 ? std::min(target.scale, 1.0) : 1;
  const double radius = (is_cubic ? 2 : 1) / narrowing;
  const bool excludes_outside = ctx.get_int("exclude_outside", 0) != 0;
  const double a = ctx.get_float("cubic_coeff_a", -0.75);
  if (target.outputs * inputs > onnx_max_constant_elements) {
    refuse(
        "it interpolates an axis from {} to {} places, but their product may be at most {}; "
        "use the mode 'nearest', or a transposed convolution",
        count_text(inputs), count_text(target.outputs), count_text(onnx_max_constant_elements));
  }
  ctx.count_folded(target.outputs * inputs);
  std::vector<double> matrix(target.outputs * inputs);
  for (int64_t output = 0; output < target.outputs; ++output) {
    const std::span<double> row = std::span(matrix).subspan(output * inputs, inputs);
    const auto last = static_cast<int64_t>(std::floor(coords[output] + radius));
    for (auto tap = static_cast<int64_t>(std::ceil(coords[output] - radius)); tap <= last; ++tap) {
      const double distance = std::abs(static_cast<double>(tap) - coords[output]) * narrowing;
      const int64_t inside = std::clamp<int64_t>(tap, 0, inputs - 1);
      if (tap == inside || !excludes_outside) {
        row[inside] += is_cubic ? cubic_weight(distance, a) : std::max(1 - distance, 0.0);
      }
    }
    const double total = std::accumulate(row.begin(), row.end(), 0.0);
    std::ranges::transform(row, row.begin(), [&](double weight) { return weight / total; });
  }
  const Proxy weights =
      movedim(make_constant(DType::f32, {target.outputs, inputs}, std::move(matrix)), 0, 1);
  return movedim(ctx.matmul(movedim(x, target.axis, -1), weights), -1, target.axis);
}

}  // namespace

Proxy resize(NodeContext& ctx) {
  const std::string mode = ctx.get_choice("mode", {"nearest", "linear", "cubic"});
  Proxy x = ctx.input(0);
  Shape shape = x.shape;
  std::vector<ResizedAxis> targets = resized_axes(ctx);
  for (const ResizedAxis& target : targets) {
    shape[target.axis] = target.outputs;
  }
  check_shape(shape);
  // From the last axis back, since repeats stay a view with an axis of their own.
  std::ranges::sort(targets, std::greater(), &ResizedAxis::axis);
  for (const ResizedAxis& target : targets) {
    x = mode == "nearest" ? nearest(ctx, x, target) : interpolated(ctx, x, target, mode == "cubic");
  }
  return ctx.reshape(x, shape);
}

}  // namespace lockstep::importing
