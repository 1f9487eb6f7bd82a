#include "import/onnx/terms.hpp"

#include <algorithm>
#include <numeric>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::importing {

int Term::axis(int64_t named) const {
  if (named < -rank() || named >= rank()) {
    refuse("it names axis {} of a value of shape {}", named, shape_text(shape));
  }
  return static_cast<int>(named < 0 ? named + rank() : named);
}

void check_shape(const Shape& shape) {
  double elements = 1;
  for (const int64_t extent : shape) {
    if (extent < 0) {
      refuse("it asks for a negative extent");
    }
    elements *= static_cast<double>(std::max<int64_t>(extent, 1));
  }
  if (std::ssize(shape) > onnx_max_axes) {
    refuse("it makes a value of more than {} axes", onnx_max_axes);
  }
  if (elements > onnx_max_elements) {
    refuse("it makes a value of {}, past the limit of {} elements; a smaller --grain may help",
           shape_text(shape), count_text(onnx_max_elements));
  }
}

Shape broadcast_shape(const Shape& a, const Shape& b) {
  Shape shape = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  for (size_t back = 1; back <= shorter.size(); ++back) {
    int64_t& extent = shape[shape.size() - back];
    const int64_t other = shorter[shorter.size() - back];
    if (extent != other && extent != 1 && other != 1) {
      refuse("the shapes {} and {} do not broadcast", shape_text(a), shape_text(b));
    }
    extent = extent == 1 ? other : extent;
  }
  check_shape(shape);
  return shape;
}

Axes axes_from(int first, int end) {
  Axes axes(std::max(end - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

Shape with_ones_at(Shape shape, const Axes& axes) {
  for (const int axis : axes) {
    shape[axis] = 1;
  }
  return shape;
}

Term known(Kind kind, const Shape& shape, std::vector<double> values) {
  check_shape(shape);
  if (kind == Kind::real) {
    // As a runtime would: floor(10 * 0.7) is 7 in float32, and 6 if only the 0.7 is.
    std::ranges::transform(values, values.begin(), [](double x) { return static_cast<float>(x); });
  }
  Numbers strides = dense_strides(shape);
  if (std::ranges::adjacent_find(values, std::not_equal_to()) == values.end()) {
    values = std::vector<double>{values.empty() ? 0 : values[0]};
    std::ranges::fill(strides, 0);
  }
  return {kind, shape, strides, 0, std::make_shared<const std::vector<double>>(std::move(values))};
}

Term number(double value, Kind kind) {
  return known(kind, {}, {value});
}

Term wholes(const Numbers& values) {
  return known(Kind::whole, {std::ssize(values)}, {values.begin(), values.end()});
}

Term with_kind(Term x, Kind kind) {
  x.kind = kind;
  return x;
}

std::optional<double> uniform(const Term& x) {
  if (x.known == nullptr || compact(x).size() != 1) {
    return std::nullopt;
  }
  return (*x.known)[x.offset];
}

bool is_same(const Term& a, const Term& b) {
  const bool same_values = a.known == b.known || (a.known && b.known && *a.known == *b.known);
  return a.given() && a.base == b.base && a.kind == b.kind && a.shape == b.shape &&
         a.strides == b.strides && a.offset == b.offset && same_values;
}

bool is_row_major(const Term& x) {
  const Numbers dense = dense_strides(x.shape);
  return std::ranges::all_of(axes_from(0, x.rank()), [&](int axis) {
    return x.shape[axis] == 1 || x.strides[axis] == dense[axis];
  });
}

Term view(const Term& x, Shape shape, Numbers strides, int64_t offset) {
  check_shape(shape);
  if (element_count(shape) == 0) {
    return known(x.kind, shape, {});  // the graph has no empty values
  }
  if (shape == x.shape && strides == x.strides && offset == x.offset) {
    return x;
  }
  return {x.kind, std::move(shape), std::move(strides), offset, x.known, x.base};
}

Term transposed(const Term& x, const Axes& axes) {
  if (std::ssize(axes) != x.rank() || !std::ranges::is_permutation(axes, axes_from(0, x.rank()))) {
    refuse("it must name each axis of {} once", shape_text(x.shape));
  }
  Shape shape;
  Numbers strides;
  for (const int axis : axes) {
    shape.push_back(x.shape[axis]);
    strides.push_back(x.strides[axis]);
  }
  return view(x, shape, strides, x.offset);
}

Term moved(const Term& x, int from, int to) {
  Axes axes = axes_from(0, x.rank());
  axes.erase(axes.begin() + x.axis(from));
  axes.insert(axes.begin() + x.axis(to), x.axis(from));
  return transposed(x, axes);
}

Term sliced(const Term& x, int axis, int64_t first, int64_t count, int64_t step) {
  axis = x.axis(axis);
  step = count > 1 ? step : 1;
  const int64_t last = first + (count - 1) * step;
  if (count != 0 && (std::min(first, last) < 0 || std::max(first, last) >= x.shape[axis])) {
    refuse("it takes {} places from {} on, of an axis of {}", count, first, x.shape[axis]);
  }
  Shape shape = x.shape;
  Numbers strides = x.strides;
  shape[axis] = count;
  strides[axis] *= step;
  return view(x, shape, strides, count == 0 ? 0 : x.offset + first * x.strides[axis]);
}

Term broadcast(const Term& x, const Shape& shape) {
  if (broadcast_shape(x.shape, shape) != shape) {
    refuse("{} does not broadcast to {}", shape_text(x.shape), shape_text(shape));
  }
  const size_t added = shape.size() - x.shape.size();
  Numbers strides(shape.size());
  for (int axis = 0; axis < x.rank(); ++axis) {
    strides[added + axis] = x.shape[axis] == shape[added + axis] ? x.strides[axis] : 0;
  }
  return view(x, shape, strides, x.offset);
}

Term compact(const Term& x) {
  Shape shape = x.shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    shape[axis] = x.strides[axis] == 0 ? std::min<int64_t>(shape[axis], 1) : shape[axis];
  }
  return view(x, shape, x.strides, x.offset);
}

// From the last axis back, each new axis takes its places from a run of old axes that is evenly
// spaced in memory.
std::optional<Term> reshaped_view(const Term& x, const Shape& shape) {
  if (shape == x.shape || x.size() == 0) {
    return view(x, shape, x.strides, x.offset);
  }
  Numbers strides(shape.size(), 1);
  int old = x.rank() - 1;
  int64_t run = 1;  // places that no new axis has taken yet
  int64_t stride = 1;
  for (int64_t axis = std::ssize(shape) - 1; axis >= 0; --axis) {
    for (; run % shape[axis] != 0; --old) {
      if (run == 1) {
        stride = x.strides[old];
      } else if (x.shape[old] != 1 && x.strides[old] != stride * run) {
        return std::nullopt;
      }
      run *= x.shape[old];
    }
    strides[axis] = stride;
    stride *= shape[axis];
    run /= shape[axis];
  }
  return view(x, shape, strides, x.offset);
}

}  // namespace lockstep::importing
