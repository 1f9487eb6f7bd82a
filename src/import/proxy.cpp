#include "import/proxy.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::importing {

int Proxy::axis(int64_t named) const {
  if (named < -rank() || named >= rank()) {
    refuse("it names axis {} of a value of shape {}", named, shape_text(shape));
  }
  return static_cast<int>(named < 0 ? named + rank() : named);
}

Axes Proxy::axes(const Ints& named) const {
  Axes all(named.size());
  std::ranges::transform(named, all.begin(), [&](int64_t one) { return axis(one); });
  return all;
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

Shape with_extent(Shape shape, int axis, int64_t extent) {
  shape[axis] = extent;
  return shape;
}

Shape with_ones_at(Shape shape, const Axes& axes) {
  for (const int axis : axes) {
    shape[axis] = 1;
  }
  return shape;
}

Proxy make_constant(DType dtype, const Shape& shape, std::vector<double> values) {
  check_shape(shape);
  // Floats are rounded as a runtime would: floor(10 * 0.7) is 7 in float32, but 6 in double.
  visit_dtype(dtype, [&]<class T>() {
    using Limits = std::numeric_limits<T>;
    for (double& x : values) {
      if (!is_integer(dtype)) {
        x = static_cast<double>(static_cast<T>(x));
      } else if (std::abs(x) < 0x1p63) {
        x = static_cast<double>(static_cast<T>(static_cast<int64_t>(x)));
      } else {
        x = x < 0 ? static_cast<double>(Limits::lowest())
                  : std::min(static_cast<double>(Limits::max()), 0x1p63 - 1024);
      }
    }
  });
  Strides strides = dense_strides(shape);
  if (std::ranges::adjacent_find(values, std::not_equal_to()) == values.end()) {
    values = std::vector<double>{values.empty() ? 0 : values[0]};
    std::ranges::fill(strides, 0);
  }
  return {{shape, dtype, strides}, std::make_shared<const std::vector<double>>(std::move(values))};
}

Proxy scalar(double value, DType dtype) {
  return make_constant(dtype, {}, {value});
}

Tensor tensor_of(DType dtype, const Shape& shape, std::span<const double> values) {
  Tensor tensor = Tensor::zeros(dtype, shape);
  visit_dtype(dtype, [&]<class T>() {
    std::ranges::transform(values, tensor.as<T>().begin(), cast_to<T, double>);
  });
  return tensor;
}

std::optional<double> uniform(const Proxy& x) {
  if (x.constant == nullptr || unbroadcast(x).size() != 1) {
    return std::nullopt;
  }
  return (*x.constant)[x.first];
}

bool is_same(const Proxy& a, const Proxy& b) {
  const bool same_values =
      a.constant == b.constant || (a.constant && b.constant && *a.constant == *b.constant);
  return a.defined() && a.base == b.base && a.dtype == b.dtype && a.shape == b.shape &&
         a.strides == b.strides && a.first == b.first && same_values;
}

bool is_row_major(TensorType x) {
  x.first = 0;
  return x.is_dense(MemoryFormat::row_major);
}

Proxy view(const Proxy& x, Shape shape, Strides strides, int64_t first) {
  check_shape(shape);
  if (element_count(shape) == 0) {
    return make_constant(x.dtype, shape, {});  // the graph has no empty values
  }
  if (shape == x.shape && strides == x.strides && first == x.first) {
    return x;
  }
  return {{std::move(shape), x.dtype, std::move(strides), first}, x.constant, x.base};
}

Proxy permute(const Proxy& x, const Axes& axes) {
  if (std::ssize(axes) != x.rank() || !std::ranges::is_permutation(axes, axes_from(0, x.rank()))) {
    refuse("it must name each axis of {} once", shape_text(x.shape));
  }
  Shape shape;
  Strides strides;
  for (const int axis : axes) {
    shape.push_back(x.shape[axis]);
    strides.push_back(x.strides[axis]);
  }
  return view(x, shape, strides, x.first);
}

Proxy movedim(const Proxy& x, int from, int to) {
  Axes axes = axes_from(0, x.rank());
  axes.erase(axes.begin() + x.axis(from));
  axes.insert(axes.begin() + x.axis(to), x.axis(from));
  return permute(x, axes);
}

Proxy sliced(const Proxy& x, int axis, int64_t first, int64_t count, int64_t step) {
  axis = x.axis(axis);
  step = count > 1 ? step : 1;
  const int64_t last = first + (count - 1) * step;
  if (count != 0 && (std::min(first, last) < 0 || std::max(first, last) >= x.shape[axis])) {
    refuse("it takes {} places from {} on, of an axis of {}", count, first, x.shape[axis]);
  }
  return view(x, with_extent(x.shape, axis, count),
              with_extent(x.strides, axis, x.strides[axis] * step),
              count == 0 ? 0 : x.first + first * x.strides[axis]);
}

Proxy broadcast(const Proxy& x, const Shape& shape) {
  if (broadcast_shape(x.shape, shape) != shape) {
    refuse("{} does not broadcast to {}", shape_text(x.shape), shape_text(shape));
  }
  const size_t added = shape.size() - x.shape.size();
  Strides strides(shape.size());
  for (int axis = 0; axis < x.rank(); ++axis) {
    strides[added + axis] = x.shape[axis] == shape[added + axis] ? x.strides[axis] : 0;
  }
  return view(x, shape, strides, x.first);
}

Proxy unbroadcast(const Proxy& x) {
  Shape shape = x.shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    shape[axis] = x.strides[axis] == 0 ? std::min<int64_t>(shape[axis], 1) : shape[axis];
  }
  return view(x, shape, x.strides, x.first);
}

// From the last axis back, each new axis takes its elements from a run of old axes that is evenly
// spaced in memory.
std::optional<Proxy> reshaped_view(const Proxy& x, const Shape& shape) {
  if (shape == x.shape || x.size() == 0) {
    return view(x, shape, x.strides, x.first);
  }
  Strides strides(shape.size(), 1);
  int old = x.rank() - 1;
  int64_t run = 1;  // elements that no new axis has taken yet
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
  return view(x, shape, strides, x.first);
}

}  // namespace lockstep::importing
