// Resize, one axis at a time: a copy for the nearest neighbour, and else a product with a matrix.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "import/onnx/call.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::importing {
namespace {

struct Stretch {
  int axis = 0;
  double scale = 1;
  int64_t outputs = 1;
};

std::vector<Stretch> stretches_of(Call& call) {
  const Term& x = call.input(0);
  const bool has_sizes = call.has(3) && call.input(3).size() > 0;
  const std::vector<double> given = call.values(call.input(has_sizes ? 3 : 2));
  Numbers axes(x.rank());
  std::iota(axes.begin(), axes.end(), 0);
  axes = call.list("axes", axes);
  const auto is_sound = [](double value) { return value > 0 && value < 0x1p31; };
  if (given.size() != axes_of(x, axes).size() || !std::ranges::all_of(given, is_sound) ||
      x.size() == 0) {
    refuse("it needs a positive scale or size for each axis");
  }
  const Shape shape = call.shape_in_file(x);
  std::vector<double> scales = given;
  for (size_t i = 0; has_sizes && i < given.size(); ++i) {
    scales[i] /= static_cast<double>(shape[x.axis(axes[i])]);
  }
  const std::string policy =
      call.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  std::vector<Stretch> stretches;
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
      stretches.push_back({axis, scale, static_cast<int64_t>(outputs)});
    }
  }
  return stretches;
}

// Where each output lies among the inputs.
std::vector<double> source_places(Call& call, const Stretch& stretch, int64_t extent) {
  const std::string mode = call.choice(
      "coordinate_transformation_mode",
      {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"});
  const auto inputs = static_cast<double>(extent);
  const auto outputs = static_cast<double>(stretch.outputs);
  std::vector<double> places = call.values(counting(call, stretch.outputs));
  for (double& place : places) {
    if (mode == "asymmetric") {
      place /= stretch.scale;
    } else if (mode == "align_corners") {
      place = stretch.outputs == 1 ? 0 : place * (inputs - 1) / (outputs - 1);
    } else if (mode == "pytorch_half_pixel" && stretch.outputs == 1) {
      place = 0;
    } else {
      place = (place + 0.5) / stretch.scale - 0.5;
    }
    if (mode == "half_pixel_symmetric") {
      place += inputs / 2 * (1 - outputs / (inputs * stretch.scale));
    }
  }
  return places;
}

Term nearest(Call& call, const Term& x, const Stretch& stretch) {
  const std::string mode =
      call.choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"});
  const int64_t inputs = x.shape[stretch.axis];
  const int64_t copies = stretch.outputs / inputs;
  constexpr double slack = 1e-9;  // a place that should be whole may be an ulp off
  const double lead = mode.starts_with("round") ? 0.5 : 0;
  const bool ties_go_up = mode == "floor" || mode == "round_prefer_ceil";
  std::vector<double> places = source_places(call, stretch, inputs);
  bool repeats = stretch.outputs == copies * inputs;
  for (int64_t i = 0; i < stretch.outputs; ++i) {
    const double place =
        ties_go_up ? std::floor(places[i] + lead + slack) : std::ceil(places[i] - lead - slack);
    places[i] = std::clamp(place, 0.0, static_cast<double>(inputs - 1));
    repeats = repeats && static_cast<int64_t>(places[i]) == i / copies;
  }
  if (!repeats) {
    return call.take(x, stretch.axis, known(Kind::whole, {stretch.outputs}, places));
  }
  Shape shape = x.shape;
  shape.insert(shape.begin() + stretch.axis + 1, copies);
  return broadcast(call.unsqueeze(x, stretch.axis + 1), shape);
}

double cubic_weight(double distance, double a) {
  if (distance <= 1) {
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
  }
  return distance < 2 ? a * (((distance - 5) * distance + 8) * distance - 4) : 0;
}

Term interpolated(Call& call, const Term& x, const Stretch& stretch, bool is_cubic) {
  const int64_t inputs = x.shape[stretch.axis];
  const std::vector<double> places = source_places(call, stretch, inputs);
  const double narrowing = call.whole("antialias", 0) != 0 ? std::min(stretch.scale, 1.0) : 1;
  const double radius = (is_cubic ? 2 : 1) / narrowing;
  const bool excludes_outside = call.whole("exclude_outside", 0) != 0;
  const double a = call.real("cubic_coeff_a", -0.75);
  if (stretch.outputs * inputs > onnx_max_constant_elements) {
    refuse(
        "it interpolates an axis from {} to {} places, but their product may be at most {}; "
        "use the mode 'nearest', or a transposed convolution",
        count_text(inputs), count_text(stretch.outputs), count_text(onnx_max_constant_elements));
  }
  call.spend(stretch.outputs * inputs);
  std::vector<double> matrix(stretch.outputs * inputs);
  for (int64_t output = 0; output < stretch.outputs; ++output) {
    const std::span<double> row = std::span(matrix).subspan(output * inputs, inputs);
    const auto last = static_cast<int64_t>(std::floor(places[output] + radius));
    for (auto tap = static_cast<int64_t>(std::ceil(places[output] - radius)); tap <= last; ++tap) {
      const double distance = std::abs(static_cast<double>(tap) - places[output]) * narrowing;
      const int64_t inside = std::clamp<int64_t>(tap, 0, inputs - 1);
      if (tap == inside || !excludes_outside) {
        row[inside] += is_cubic ? cubic_weight(distance, a) : std::max(1 - distance, 0.0);
      }
    }
    const double total = std::accumulate(row.begin(), row.end(), 0.0);
    std::ranges::transform(row, row.begin(), [&](double weight) { return weight / total; });
  }
  const Term weights = moved(known(Kind::real, {stretch.outputs, inputs}, std::move(matrix)), 0, 1);
  return moved(call.product(moved(x, stretch.axis, -1), weights), -1, stretch.axis);
}

Term resize(Call& call) {
  const std::string mode = call.choice("mode", {"nearest", "linear", "cubic"});
  Term x = call.input(0);
  Shape shape = x.shape;
  std::vector<Stretch> stretches = stretches_of(call);
  for (const Stretch& stretch : stretches) {
    shape[stretch.axis] = stretch.outputs;
  }
  check_shape(shape);
  // From the last axis back, since repeats stay a view with an axis of their own.
  std::ranges::sort(stretches, std::greater(), &Stretch::axis);
  for (const Stretch& stretch : stretches) {
    x = mode == "nearest" ? nearest(call, x, stretch)
                          : interpolated(call, x, stretch, mode == "cubic");
  }
  return call.reshape(x, shape);
}

}  // namespace

void add_resize_rules(Rules& rules) {
  rules.add("Resize", 1, resize);
}

}  // namespace lockstep::importing
