// grid_sample in two and three axes. Each of the P points of a sample's grid reads K pixels along
// each axis: its taps. In two axes, what belongs to the taps has the shape {K, K, N, P}.

#include "import/aten/lines.hpp"
#include "import/aten/picks.hpp"
#include "import/aten/sampling_ops.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::aten {
namespace {

using namespace importing;

// In the order of PyTorch's numbers for them.
enum class GridMode { linear, nearest, cubic };
enum class GridPadding { zeros, border, reflection };

// A position in pixels, and its derivative by the grid's coordinate.
struct GridPosition {
  Proxy place;
  Proxy slope;
};

// The taps along one axis.
struct GridTaps {
  Proxy index;
  Proxy weight;
  Proxy slope;  // of the weight, by the grid's coordinate
};

// Row k has tap k's weight as a polynomial of the position's fraction, from the constant term up.
// The cubic is Keys', with a = -0.75.
std::vector<std::vector<double>> tap_polynomials(GridMode mode) {
  if (mode == GridMode::cubic) {
    return {
        {0, -0.75, 1.5, -0.75}, {1, 0, -2.25, 1.25}, {0, 0.75, 1.5, -1.25}, {0, 0, -0.75, 0.75}};
  }
  if (mode == GridMode::linear) {
    return {{1, -1}, {0, 1}};
  }
  return {{1}};
}

class GridSampler {
 public:
  // From argument `first` on: (input, grid, interpolation_mode, padding_mode, align_corners).
  GridSampler(Call& c, size_t first)
      : c_(c), fp32_(c), x_(c.tensor(first)), axes_(x_.rank() - 2), aligns_(c.flag(first + 4)) {
    const Proxy grid = c.tensor(first + 1);
    const int64_t mode = c.integer(first + 2);
    const int64_t padding = c.integer(first + 3);
    if (axes_ < 2 || axes_ > 3 || grid.rank() != x_.rank() || grid.extent(-1) != axes_ ||
        grid.shape[0] != x_.shape[0] || x_.size() == 0 || !is_float(x_.dtype) ||
        !is_float(grid.dtype) || std::min(mode, padding) < 0 || std::max(mode, padding) > 2) {
      refuse("it cannot sample {} at {} in mode {} with padding {}", shape_text(x_.shape),
             shape_text(grid.shape), mode, padding);
    }
    mode_ = static_cast<GridMode>(mode);
    padding_ = static_cast<GridPadding>(padding);
    const Proxy points = c.reshape(grid, {grid.shape[0], -1, axes_});
    std::vector<Proxy> indices(x_.rank());
    indices[0] = counting_index(c, x_.shape[0], 1);
    for (int axis = 0; axis < axes_; ++axis) {
      // The grid lists the last axis first.
      taps_.push_back(taps_along(axis, c.take(points, 2, scalar(axes_ - 1 - axis))));
      indices[axis + 2] = taps_.back().index;
    }
    picks_ = trusted_picks(c, x_.shape, indices);
  }

  Proxy sample() {
    const Proxy pixels = read_picks(c_, x_, picks_);
    const Proxy terms = c_.multiply(pixels, c_.unsqueeze(weights(-1), axes_ + 2));
    return movedim(c_.sum(terms, axes_from(0, axes_)), -1, -2);
  }

  // dy is {N, P, C}.
  Proxy input_gradient(const Proxy& dy) {
    const Proxy terms = c_.multiply(dy, c_.unsqueeze(weights(-1), axes_ + 2));
    return write_picks(c_, Combine::add, broadcast(scalar(0), x_.shape), picks_, terms);
  }

  Proxy grid_gradient(const Proxy& dy) {
    const Proxy products = c_.multiply(read_picks(c_, x_, picks_), dy);
    const Proxy by_weight = c_.reshape(c_.sum(products, {axes_ + 2}), picks_.rows.shape);
    std::vector<Proxy> parts;
    for (int axis = axes_ - 1; axis >= 0; --axis) {
      const Proxy sums = c_.sum(c_.multiply(by_weight, weights(axis)), axes_from(0, axes_));
      parts.push_back(c_.reshape(sums, {1, -1}));
    }
    return movedim(c_.concat(parts, 0), 0, 1);
  }

 private:
  // The product of the axes' weights, with the slope in place of one axis's weight.
  Proxy weights(int sloped_axis) {
    Proxy product = scalar(1);
    for (int axis = 0; axis < axes_; ++axis) {
      product = c_.multiply(product, axis == sloped_axis ? taps_[axis].slope : taps_[axis].weight);
    }
    return broadcast(product, picks_.rows.shape);
  }

  GridPosition reflected(const GridPosition& at, double extent) {
    const double edge = aligns_ ? 0 : -0.5;
    const double span = aligns_ ? extent - 1 : extent;
    if (span == 0) {
      return at;
    }
    const Proxy from_edge = c_.shift(at.place, -edge);
    const Proxy phase = c_.map(Fmod{}, c_.map(Abs{}, from_edge), scalar(2 * span));
    const Proxy rises = c_.less(phase, scalar(span));
    const Proxy folded = c_.where(rises, phase, c_.shift(c_.scale(phase, -1), 2 * span));
    const Proxy place = c_.shift(folded, edge);
    const Proxy turns = c_.equal(rises, c_.is_negative(from_edge));
    const Proxy slope = c_.where(turns, c_.scale(at.slope, -1), at.slope);
    return {place, slope};
  }

  GridPosition padded(GridPosition at, double extent) {
    if (padding_ == GridPadding::zeros) {
      return at;
    }
    at = padding_ == GridPadding::reflection ? reflected(at, extent) : at;
    const Proxy above = c_.keep_where(at.slope, c_.less(scalar(0), at.place));
    const Proxy slope = c_.keep_where(above, c_.less(at.place, scalar(extent - 1)));
    const Proxy place = c_.map(Clip{0, static_cast<float>(extent - 1)}, at.place);
    return {place, slope};
  }

  // The coordinate is {N, P}, with the image from -1 to 1.
  GridTaps taps_along(int axis, const Proxy& coordinate) {
    const auto extent = static_cast<double>(x_.shape[axis + 2]);
    const double half = (aligns_ ? extent - 1 : extent) / 2;
    GridPosition at;
    at.place = c_.shift(c_.scale(c_.shift(coordinate, 1), half), aligns_ ? 0 : -0.5);
    at.slope = scalar(half);
    // The cubic pads each of its taps, and the other modes pad the position.
    at = mode_ == GridMode::cubic ? at : padded(at, extent);
    const Proxy whole =
        mode_ == GridMode::nearest ? c_.map(Round{}, at.place) : c_.map(Floor{}, at.place);
    const Proxy fraction = c_.subtract(at.place, whole);

    const std::vector<std::vector<double>> polynomials = tap_polynomials(mode_);
    const int64_t count = std::ssize(polynomials);
    const auto by_tap = [&](const std::function<double(int64_t)>& number) {
      return c_.reshape(c_.tabulate(DType::f32, count, number),
                        with_extent(Shape(axes_ + 2, 1), axis, count));
    };
    // Horner's rule, for the polynomials and their derivatives.
    Proxy weight = by_tap([&](int64_t tap) { return polynomials[tap].back(); });
    Proxy slope = scalar(0);
    for (int64_t power = count - 2; power >= 0; --power) {
      slope = power == count - 2 ? weight : c_.add(c_.multiply(slope, fraction), weight);
      const Proxy coefficient = by_tap([&](int64_t tap) { return polynomials[tap][power]; });
      weight = c_.add(c_.multiply(weight, fraction), coefficient);
    }

    const double first = mode_ == GridMode::cubic ? -1 : 0;
    Proxy place =
        c_.add(whole, by_tap([&](int64_t tap) { return first + static_cast<double>(tap); }));
    if (mode_ == GridMode::cubic) {
      place = padded({place, at.slope}, extent).place;
    }
    // A tap outside the image reads pixel 0, with weight 0.
    const Proxy is_inside = c_.equal(place, c_.map(Clip{0, static_cast<float>(extent - 1)}, place));
    GridTaps taps;
    taps.index = c_.cast(c_.keep_where(place, is_inside), DType::i32);
    taps.weight = c_.multiply(weight, c_.cast(is_inside, DType::f32));
    taps.slope = c_.keep_where(c_.multiply(slope, at.slope), is_inside);
    return taps;
  }

  Call& c_;
  FullPrecisionScope fp32_;  // 16 bits cannot hold a position
  Proxy x_;
  int axes_;
  bool aligns_;
  GridMode mode_ = GridMode::linear;
  GridPadding padding_ = GridPadding::zeros;
  std::vector<GridTaps> taps_;
  Picks picks_;
};

Results sample_grid(Call& c) {
  return GridSampler(c, 0).sample();
}

// (dy, input, grid, ...) -> dinput, dgrid
Results grid_sampling_gradients(Call& c) {
  Results gradients(2);
  const Proxy given = c.tensor(0);
  if (given.size() == 0) {
    gradients[0] = broadcast(scalar(0), c.tensor(1).shape);
    gradients[1] = broadcast(scalar(0), c.tensor(2).shape);
    return gradients;
  }
  GridSampler sampler(c, 1);
  const Proxy dy = c.reshape(movedim(given, 1, -1), {given.extent(0), -1, given.extent(1)});
  if (c.wants(0)) {
    gradients[0] = sampler.input_gradient(dy);
  }
  if (c.wants(1)) {
    gradients[1] = sampler.grid_gradient(dy);
  }
  return gradients;
}

}  // namespace

Lowerings grid_sampling_lowerings() {
  return {{"grid_sampler_2d", sample_grid},
          {"grid_sampler_3d", sample_grid},
          {"grid_sampler_2d_backward", grid_sampling_gradients},
          {"grid_sampler_3d_backward", grid_sampling_gradients}};
}

}  // namespace lockstep::aten
