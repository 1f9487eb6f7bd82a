// Upsampling, and padding by reflection or replication. Feature maps {N, C, ...} lie channels-last,
// so all of these move whole pixels. Positions are computed in float, to round as PyTorch's do.

#include "import/aten/sampling_ops.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "import/aten/lines.hpp"
#include "import/aten/picks.hpp"
#include "lockstep/core/elementary.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::aten {
namespace {

using namespace importing;

// The feature maps that a forward op reads and writes. Its backward op is given the gradient of
// the output, and returns that of the input.
struct Resizing {
  Proxy given;
  Shape input;
  Shape output;
  bool is_backward;

  int rank() const { return given.rank(); }
};

Resizing resizing_of(const Proxy& given, const Shape& result, bool is_backward) {
  if (given.rank() < 3 || given.rank() > 5 || std::ssize(result) != given.rank() ||
      given.size() == 0 || element_count(result) == 0 ||
      !std::equal(result.begin(), result.begin() + 2, given.shape.begin())) {
    refuse("it cannot resize {} to {}", shape_text(given.shape), shape_text(result));
  }
  return {given, is_backward ? result : given.shape, is_backward ? given.shape : result,
          is_backward};
}

// ---- Ops whose output pixels are copies of input pixels

// (axis, place in the output) -> place in the input
using PixelSource = std::function<int64_t(int, int64_t)>;

bool repeats_evenly(const Resizing& maps, const PixelSource& source) {
  for (int axis = 2; axis < maps.rank(); ++axis) {
    const int64_t copies = maps.output[axis] / maps.input[axis];
    if (maps.output[axis] % maps.input[axis] != 0) {
      return false;
    }
    for (int64_t place = 0; place < maps.output[axis]; ++place) {
      if (source(axis, place) != place / copies) {
        return false;
      }
    }
  }
  return true;
}

// A broadcast to {N x H, copies, W, copies, C}, and backward a sum over the copies.
Proxy repeat_pixels(Call& c, const Resizing& maps) {
  Shape repeated;
  Axes copies;
  for (int axis = 2; axis < maps.rank(); ++axis) {
    repeated.push_back(maps.input[axis] * (axis == 2 ? maps.input[0] : 1));
    if (maps.output[axis] > maps.input[axis]) {
      copies.push_back(static_cast<int>(repeated.size()));
      repeated.push_back(maps.output[axis] / maps.input[axis]);
    }
  }
  repeated.push_back(maps.input[1]);
  Proxy y = movedim(maps.given, 1, -1);
  if (maps.is_backward) {
    y = c.sum(c.reshape(y, repeated), copies);
  } else {
    y = c.reshape(y, with_ones_at(repeated, copies));
    if (copies.size() == 3) {  // one copy cannot loop over seven axes
      y = c.proxy(c.value(broadcast(y, with_extent(repeated, copies[0], 1))));
    }
    y = broadcast(y, repeated);
  }
  Shape shape = maps.is_backward ? maps.input : maps.output;
  std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
  return movedim(c.reshape(y, shape), -1, 1);
}

Proxy copy_pixels(Call& c, const Resizing& maps, const PixelSource& source) {
  c.count_folded(std::ranges::max(maps.output));
  if (repeats_evenly(maps, source)) {
    return repeat_pixels(c, maps);
  }
  std::vector<Proxy> indices(maps.rank());
  indices[0] = counting_index(c, maps.input[0], maps.rank() - 2);
  for (int axis = 2; axis < maps.rank(); ++axis) {
    const Proxy places = c.tabulate(DType::i32, maps.output[axis], [&](int64_t place) {
      return static_cast<double>(source(axis, place));
    });
    indices[axis] = c.reshape(places, with_extent(Shape(maps.rank() - axis, 1), 0, -1));
  }
  const Picks picks = checked_picks(c, maps.input, indices);
  if (!maps.is_backward) {
    return movedim(read_picks(c, maps.given, picks), -1, 1);
  }
  const Proxy zeros = broadcast(scalar(0), maps.input);
  return write_picks(c, Combine::add, zeros, picks, movedim(maps.given, 1, -1));
}

// How many input pixels one output pixel spans. Argument `scales` is the first axis's scale factor.
float pixel_step(const Call& c, const Resizing& maps, int axis, size_t scales) {
  const size_t own = scales + axis - 2;
  const double factor = c.has(own) ? c.number(own) : 0;
  if (factor > 0 && factor < 0x1p-31) {
    refuse("its scale factor {} is too small", factor);
  }
  return factor > 0 ? static_cast<float>(1 / factor)
                    : static_cast<float>(maps.input[axis]) / static_cast<float>(maps.output[axis]);
}

// (self, output_size, scales...), or backward (dy, output_size, input_size, scales...)
Lowering nearest_upsampling(bool is_exact, bool is_backward) {
  return [=](Call& c) {
    const Resizing maps = resizing_of(c.tensor(0), c.shape(), is_backward);
    return copy_pixels(c, maps, [&](int axis, int64_t place) {
      const int64_t extent = maps.input[axis];
      if (!is_exact && (maps.output[axis] == extent || maps.output[axis] == 2 * extent)) {
        return place / (maps.output[axis] / extent);  // PyTorch ignores the scale factor here
      }
      const float step = pixel_step(c, maps, axis, is_backward ? 3 : 2);
      const double centre = static_cast<double>(place) + (is_exact ? 0.5 : 0);
      return std::min(static_cast<int64_t>(static_cast<float>(centre * step)), extent - 1);
    });
  };
}

// (self, padding), or backward (dy, self, padding). The padding starts with the last axis's.
Lowering border_padding(bool reflects, bool is_backward) {
  return [=](Call& c) {
    const Ints padding = c.ints(is_backward ? 2 : 1);
    Proxy given = c.tensor(0);
    Shape result = c.shape();
    if (std::ssize(padding) == 2 * int64_t{given.rank() - 1}) {  // one sample, without its axis
      given = c.unsqueeze(given, 0);
      result = batched(1, result);
    }
    const Resizing maps = resizing_of(given, result, is_backward);
    if (std::ssize(padding) != 2 * int64_t{maps.rank() - 2}) {
      refuse("its padding does not fit {}", shape_text(given.shape));
    }
    return copy_pixels(c, maps, [&](int axis, int64_t place) {
      const int64_t last = maps.input[axis] - 1;
      const int64_t inside = place - padding[2 * int64_t{maps.rank() - 1 - axis}];
      return reflects ? last - std::abs(last - std::abs(inside))
                      : std::clamp<int64_t>(inside, 0, last);
    });
  };
}

// ---- Interpolation, one axis at a time

struct ResizeFilter {
  int radius;
  float (*weight)(float distance);  // for a distance from 0 to the radius
  bool antialiases;                 // it widens with the step, as Pillow's filters do
};

float triangle_weight(float distance) {
  return 1 - distance;
}

// Keys' cubic convolution, with a = -Quarters / 4.
template <int Quarters>
float cubic_weight(float distance) {
  constexpr float a = -0.25F * Quarters;
  const float far = distance - 2;
  return distance < 1 ? 1 + distance * distance * ((a + 2) * distance - (a + 3))
                      : a * (distance - 1) * far * far;
}

float lanczos3_weight(float distance) {
  const float angle = std::numbers::pi_v<float> * distance;
  return angle == 0 ? 1 : 3 * elementary::sin(angle) * elementary::sin(angle / 3) / (angle * angle);
}

// One element of an axis's interpolation matrix.
struct ResizeTap {
  int64_t to;
  int64_t from;
  float weight;
};

// Taps past the border read the border's pixel.
void add_plain_taps(std::vector<ResizeTap>& taps, const ResizeFilter& filter, int64_t to,
                    float position, int64_t extent) {
  const float whole = std::floor(position);
  for (int offset = 1 - filter.radius; offset <= filter.radius; ++offset) {
    const float weight = filter.weight(std::abs(position - whole - static_cast<float>(offset)));
    if (weight != 0) {
      const int64_t from = static_cast<int64_t>(whole) + offset;
      taps.push_back({to, std::clamp<int64_t>(from, 0, extent - 1), weight});
    }
  }
}

// Taps past the border are dropped, and the others are scaled to a sum of 1.
void add_antialiased_taps(std::vector<ResizeTap>& taps, const ResizeFilter& filter, int64_t to,
                          float step, int64_t extent) {
  const float centre = step * (static_cast<float>(to) + 0.5F);
  const float stretch = std::max(step, 1.0F);
  const float reach = stretch * static_cast<float>(filter.radius);
  const auto nearest = [](float place) { return static_cast<int64_t>(std::floor(place + 0.5F)); };
  const int64_t end = std::min(nearest(centre + reach), extent);
  const size_t first_tap = taps.size();
  float total = 0;
  for (int64_t from = std::max<int64_t>(nearest(centre - reach), 0); from < end; ++from) {
    const float distance = std::abs(static_cast<float>(from) + 0.5F - centre) / stretch;
    if (distance < static_cast<float>(filter.radius)) {
      taps.push_back({to, from, filter.weight(distance)});
      total += taps.back().weight;
    }
  }
  for (size_t i = first_tap; i < taps.size(); ++i) {
    taps[i].weight /= total;
  }
}

// Arguments `align_corners` and those after it are (align_corners, scales...).
std::vector<ResizeTap> taps_of_axis(Call& c, const Resizing& maps, const ResizeFilter& filter,
                                    int axis, size_t align_corners) {
  const int64_t extent = maps.input[axis];
  const int64_t count = maps.output[axis];
  const bool aligns = c.flag(align_corners);
  const float between_corners =
      count > 1 ? static_cast<float>(extent - 1) / static_cast<float>(count - 1) : 0;
  const float step = aligns ? between_corners : pixel_step(c, maps, axis, align_corners + 1);
  const int64_t stretch = filter.antialiases ? std::min(static_cast<int64_t>(step) + 1, extent) : 1;
  c.count_folded(count * stretch);
  c.count_folded(count * stretch * 2 * filter.radius);
  std::vector<ResizeTap> taps;
  for (int64_t to = 0; to < count; ++to) {
    const auto place = static_cast<float>(to);
    if (filter.antialiases) {
      add_antialiased_taps(taps, filter, to, step, extent);
    } else {
      add_plain_taps(taps, filter, to, aligns ? step * place : step * (place + 0.5F) - 0.5F,
                     extent);
    }
  }
  return taps;
}

// Gathers the same number of taps for each place, weights them and sums them.
Proxy apply_taps(Call& c, const Proxy& x, int axis, int64_t count,
                 const std::vector<ResizeTap>& taps) {
  c.count_folded(count);
  Ints used(count);
  for (const ResizeTap& tap : taps) {
    ++used[tap.to];
  }
  const int64_t most = std::max<int64_t>(std::ranges::max(used), 1);
  c.count_folded(count * most);
  std::vector<double> sources(count * most);
  std::vector<double> weights(count * most);
  std::ranges::fill(used, 0);
  for (const ResizeTap& tap : taps) {
    const int64_t slot = tap.to * most + used[tap.to]++;
    // A slot that stays unused has weight 0, and reads a pixel that the place reads anyway.
    std::fill_n(sources.begin() + slot, slot % most == 0 ? most : 1, tap.from);
    weights[slot] = tap.weight;
  }
  const Proxy lines = c.reshape(x, lines_shape(x.shape, axis, axis + 1));
  std::vector<Proxy> indices(3);
  indices[0] = counting_index(c, lines.shape[0], 1);
  indices[1] = make_constant(DType::i32, {count * most}, std::move(sources));
  const Proxy read = read_picks(c, lines, trusted_picks(c, lines.shape, indices));
  const Proxy terms =
      c.multiply(read, make_constant(DType::f32, {count * most, 1}, std::move(weights)));
  const Proxy sums = most == 1 ? terms : c.sum(c.reshape(terms, {-1, most, lines.shape[2]}), {1});
  return c.reshape(sums, with_extent(x.shape, axis, count));
}

// (self, output_size, align_corners, scales...), or backward
// (dy, output_size, input_size, align_corners, scales...)
Lowering interpolation(ResizeFilter filter, bool is_backward) {
  return [=](Call& c) {
    const Resizing maps = resizing_of(c.tensor(0), c.shape(), is_backward);
    if (!is_float(maps.given.dtype)) {
      refuse("it interpolates integers; convert them with .float() first");
    }
    // The last axis has the narrowest rows, so it is resized while the maps are small.
    Axes axes = axes_from(2, maps.rank());
    if (element_count(c.shape()) > maps.given.size()) {
      std::ranges::reverse(axes);
    }
    Proxy pixels = movedim(maps.given, 1, -1);
    for (const int axis : axes) {
      // Only PyTorch's plain bicubic kernel applies a scale factor that leaves the extent as it is.
      if (maps.input[axis] == maps.output[axis] && (filter.radius == 1 || filter.antialiases)) {
        continue;
      }
      std::vector<ResizeTap> taps = taps_of_axis(c, maps, filter, axis, is_backward ? 3 : 2);
      if (is_backward) {
        std::ranges::for_each(taps, [](ResizeTap& tap) { std::swap(tap.to, tap.from); });
      }
      pixels = apply_taps(c, pixels, axis - 1, c.shape()[axis], taps);
    }
    return movedim(pixels, -1, 1);
  };
}

}  // namespace

Lowerings sampling_lowerings() {
  constexpr ResizeFilter linear = {1, triangle_weight, false};
  const std::map<std::string, ResizeFilter> filters = {
      {"upsample_linear1d", linear},
      {"upsample_bilinear2d", linear},
      {"upsample_trilinear3d", linear},
      {"upsample_bicubic2d", {2, cubic_weight<3>, false}},
      {"_upsample_bilinear2d_aa", {1, triangle_weight, true}},
      {"_upsample_bicubic2d_aa", {2, cubic_weight<2>, true}},
      {"_upsample_lanczos2d_aa", {3, lanczos3_weight, true}},
  };
  Lowerings all;
  for (const bool is_backward : {false, true}) {
    const std::string ending = is_backward ? "_backward.default" : ".default";
    for (const auto& [name, filter] : filters) {
      all[name + ending] = interpolation(filter, is_backward);
    }
    for (const char* axes : {"1d", "2d", "3d"}) {
      const std::string tail = axes + ending;
      all["upsample_nearest" + tail] = nearest_upsampling(false, is_backward);
      all["_upsample_nearest_exact" + tail] = nearest_upsampling(true, is_backward);
      all["reflection_pad" + tail] = border_padding(true, is_backward);
      all["replication_pad" + tail] = border_padding(false, is_backward);
    }
  }
  return all;
}

}  // namespace lockstep::aten
