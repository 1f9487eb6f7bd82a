// The discrete Fourier transform, as fp32 matrix products. A short one is a single product with a
// table. Cooley-Tukey splits a long one into short ones, and Bluestein turns a length without small
// factors into a convolution of a length that has them.

#include <algorithm>
#include <bit>
#include <cmath>
#include <complex>
#include <numbers>

#include "import/aten/term.hpp"
#include "lockstep/core/elementary.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::aten::pointwise {
namespace {

using namespace importing;

constexpr int64_t max_fft_length = int64_t{1} << 22;
// Up to so many multiplications a point, one product is faster than the passes of a split.
constexpr int64_t max_products_per_point = 512;
constexpr int64_t max_radix = 128;
constexpr int64_t max_prime_with_table = 512;

// The real part and, unless it is zero or not wanted, the imaginary part.
using Parts = std::vector<Proxy>;

// y[k] = scale * sum over j of x[j] exp(sign 2 pi i j k / length), for k < count. x may be shorter
// than `length`, and then continues with zeros.
struct Transform {
  int64_t length;
  int64_t count;
  double sign;
  double scale = 1;
  int64_t parts = 2;  // of y

  std::complex<double> root(int64_t power, int64_t order) const {
    power %= order;
    const double angle = sign * 2 * std::numbers::pi * double(power) / double(order);
    const std::complex<double> z(elementary::cos(angle), elementary::sin(angle));
    // Quarter turns are exact, so that a real signal's mean has no imaginary part.
    return 4 * power % order == 0 ? std::complex(std::round(z.real()), std::round(z.imag())) : z;
  }
};

template <class Change>
Parts each_part(Parts x, const Change& change) {
  std::ranges::transform(x, x.begin(), change);
  return x;
}

template <class Element>
Parts complex_table(Call& c, const Shape& shape, const Element& element) {
  const int64_t count = element_count(shape);
  Parts table;
  table.push_back(c.tabulate(DType::f32, count, [&](int64_t i) { return element(i).real(); }));
  table.push_back(c.tabulate(DType::f32, count, [&](int64_t i) { return element(i).imag(); }));
  return each_part(table, [&](const Proxy& part) { return c.reshape(part, shape); });
}

// w has both parts.
Parts complex_product(Call& c, const Parts& x, const Parts& w, int64_t parts = 2) {
  Parts y;
  for (int64_t k = 0; k < parts; ++k) {
    const Term first = Term(c, x[0]) * Term(c, w[k]);
    const Term second = x.size() == 1 ? Term(0) : Term(c, x[1]) * Term(c, w[1 - k]);
    y.push_back(k == 0 ? first - second : first + second);
  }
  return y;
}

// Along the last axis, as are the three methods.
Parts transformed(Call& c, const Parts& x, const Transform& t);

// (re | im) times ((cos, sin), (-sin, cos))
Parts by_table(Call& c, const Parts& x, const Transform& t) {
  const int64_t points = x[0].extent(-1);
  const int64_t rows = points * std::ssize(x);
  const int64_t columns = t.count * t.parts;
  std::vector<std::complex<double>> roots(std::min(t.length, (points - 1) * (t.count - 1) + 1));
  for (int64_t i = 0; i < std::ssize(roots); ++i) {
    roots[i] = t.scale * t.root(i, t.length);
  }
  const Proxy table = c.tabulate(DType::f32, rows * columns, [&](int64_t i) {
    const int64_t row = i / columns;
    const int64_t column = i % columns;
    const std::complex<double> w = roots[(row % points) * (column % t.count) % t.length];
    if (row < points) {
      return column < t.count ? w.real() : w.imag();
    }
    return column < t.count ? -w.imag() : w.real();
  });
  const Proxy y = c.matmul(c.concat(x, 1), c.reshape(table, {rows, columns}));
  Parts parts;
  for (int64_t k = 0; k < t.parts; ++k) {
    parts.push_back(sliced(y, 1, k * t.count, t.count));
  }
  return parts;
}

// With j = j1 n2 + j2 and k = k1 + n1 k2: a transform over j1, the twiddle factors, and one over
// j2.
Parts by_cooley_tukey(Call& c, const Parts& x, const Transform& t, int64_t n1) {
  const int64_t n2 = t.length / n1;
  const int64_t points = x[0].extent(-1);
  const int64_t filled = (points + n2 - 1) / n2;
  const auto transposed = [](const Proxy& part) { return permute(part, {0, 2, 1}); };
  Parts y = each_part(x, [&](const Proxy& part) {
    const Proxy padded = c.pad(part, 1, 0, filled * n2 - points, scalar(0));
    return transposed(c.reshape(padded, {-1, filled, n2}));
  });
  y = transformed(c, y, {n1, n1, t.sign, t.scale});  // {rows, j2, k1}
  const auto twiddle = [&](int64_t i) { return t.root((i / n1) * (i % n1), t.length); };
  y = each_part(complex_product(c, y, complex_table(c, {n2, n1}, twiddle)), transposed);
  y = transformed(c, y, {n2, (t.count + n1 - 1) / n1, t.sign, 1, t.parts});  // {rows, k1, k2}
  return each_part(y, [&](const Proxy& part) {
    return sliced(c.reshape(transposed(part), {part.shape[0], -1}), 1, 0, t.count);
  });
}

// 2 j k = j^2 + k^2 - (k - j)^2, so the transform is a convolution with a chirp, between two
// products with it.
Parts by_bluestein(Call& c, const Parts& x, const Transform& t) {
  const int64_t points = x[0].extent(-1);
  const auto size = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(points + t.count)));
  const auto chirp = [&](int64_t j) { return t.root(j * j, 2 * t.length); };
  const auto wrapped = [&](int64_t j) {
    const bool is_read = j < t.count || size - j < points;
    return is_read ? std::conj(chirp(j < t.count ? j : size - j)) : 0;
  };
  const Parts filter = transformed(c, complex_table(c, {1, size}, wrapped), {size, size, -1});
  Parts y = complex_product(c, x, complex_table(c, {points}, chirp));
  y = complex_product(c, transformed(c, y, {size, size, -1}), filter);
  y = transformed(c, y, {size, t.count, 1, t.scale / static_cast<double>(size)});
  return complex_product(c, y, complex_table(c, {t.count}, chirp), t.parts);
}

// x is {rows, points}.
Parts by_best_method(Call& c, const Parts& x, const Transform& t) {
  auto radix = std::min(max_radix, static_cast<int64_t>(std::sqrt(static_cast<double>(t.length))));
  while (t.length % radix != 0) {
    --radix;
  }
  const int64_t products = x[0].extent(-1) * std::ssize(x) * t.count * t.parts;
  const bool is_cheap = products <= max_products_per_point * std::min<int64_t>(t.length, 2048);
  if (is_cheap || (radix == 1 && t.length <= max_prime_with_table)) {
    return by_table(c, x, t);
  }
  return radix == 1 ? by_bluestein(c, x, t) : by_cooley_tukey(c, x, t, radix);
}

Parts transformed(Call& c, const Parts& x, const Transform& t) {
  const Shape shape = with_extent(x[0].shape, x[0].axis(-1), t.count);
  const auto as_rows = [&](const Proxy& part) { return c.reshape(part, {-1, part.extent(-1)}); };
  return each_part(by_best_method(c, each_part(x, as_rows), t),
                   [&](const Proxy& part) { return c.reshape(part, shape); });
}

// (re, im, axis, length, count, inverse, scale) -> (re, im)
Results fourier_transform(Call& c) {
  const Fp32Scope fp32(c);
  const int axis = c.tensor(0).axis(c.integer(2));
  const Transform t = {c.integer(3), c.integer(4), c.flag(5) ? 1.0 : -1.0, c.number(6),
                       c.wants(1) ? 2 : 1};
  if (t.length > max_fft_length) {
    refuse("it transforms {} points, past the limit of {}", t.length, max_fft_length);
  }
  Parts x;
  for (size_t k = 0; k < (c.has(1) ? 2 : 1); ++k) {
    x.push_back(movedim(c.cast(c.tensor(k), DType::f32), axis, -1));
  }
  if (x[0].size() == 0 || x[0].shape != x.back().shape || t.count < 1 ||
      std::max(t.count, x[0].extent(-1)) > t.length) {
    refuse("its lengths do not fit its input");
  }
  if (c.builder.graph.autocast_dtype != DType::f32) {
    // A matrix product does not widen an operand that an earlier layer left in half precision.
    x = each_part(x, [&](const Proxy& part) { return c.apply(Elementwise{Copy{}}, {part}); });
  }
  Results y;
  for (const Proxy& part : transformed(c, x, t)) {
    y.push_back(movedim(part, -1, axis));
  }
  return y;
}

}  // namespace

Lowerings fft_lowerings() {
  return {{"lockstep.fft", fourier_transform}};
}

}  // namespace lockstep::aten::pointwise
