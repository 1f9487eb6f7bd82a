#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "lockstep/formats/onnx.hpp"
#include "lockstep/graph/builder.hpp"

// Tensors and operations for tracing an imported graph into the IR, as torch.fx traces a module. An
// operation on constants is folded at once, which resolves all shape arithmetic; any other adds
// nodes to the graph.

namespace lockstep::importing {

using Ints = std::vector<int64_t>;
using Axes = std::vector<int>;

// What an ONNX value depends on.
struct Dependencies {
  bool samples = false;
  bool weights = false;  // parameters, frozen or not
  bool loss = false;     // the targets, or the finished prediction
  std::string module;    // the owner of the trained parameter, until a sample enters the value
};

// A strided view, as in NumPy, of a constant or of a value in the graph. Broadcast axes have stride
// 0. Nodes are added only when an op reads it, so transpositions that cancel cost nothing.
struct Proxy : TensorType {
  std::shared_ptr<const std::vector<double>> constant;  // so integers are exact up to 2^53
  ValueId base = no_value;
  std::shared_ptr<const std::vector<Proxy>> sequence;  // an ONNX sequence has only this

  const OnnxNode* producer = nullptr;
  Dependencies depends_on;

  bool defined() const { return constant != nullptr || base != no_value; }
  int rank() const { return static_cast<int>(shape.size()); }
  int axis(int64_t named) const;  // a negative one counts from the end
  Axes axes(const Ints& named) const;
  int64_t extent(int64_t named) const { return shape[axis(named)]; }
};

// ---- Constants and views (proxy.cpp)

// Refuses a shape past the limits.
void check_shape(const Shape& shape);
Shape broadcast_shape(const Shape& a, const Shape& b);
Axes axes_from(int first, int end);
Shape with_extent(Shape shape, int axis, int64_t extent);
Shape with_ones_at(Shape shape, const Axes& axes);
inline Shape without_ones(Shape shape) {
  std::erase(shape, 1);
  return shape;
}
inline Shape sample_of(const Shape& shape) {
  return {shape.begin() + (shape.empty() ? 0 : 1), shape.end()};
}

// Converts the values to `dtype`. Integers are truncated and wrap around; infinities saturate.
Proxy make_constant(DType dtype, const Shape& shape, std::vector<double> values);
Proxy scalar(double value, DType dtype = DType::f32);
Tensor tensor_of(DType dtype, const Shape& shape, std::span<const double> values);
// The value of a constant whose elements are all equal.
std::optional<double> uniform(const Proxy& x);
// Whether fp32 would round some values of the type.
inline bool is_wide_integer(DType dtype) {
  return dtype == DType::i32 || dtype == DType::i64;
}
bool is_same(const Proxy& a, const Proxy& b);
bool is_row_major(TensorType x);  // from its first element on

Proxy view(const Proxy& x, Shape shape, Strides strides, int64_t first);
Proxy permute(const Proxy& x, const Axes& axes);
Proxy movedim(const Proxy& x, int from, int to);
Proxy sliced(const Proxy& x, int axis, int64_t first, int64_t count, int64_t step = 1);
Proxy broadcast(const Proxy& x, const Shape& shape);
// With extent 1 along the axes that are broadcast.
Proxy unbroadcast(const Proxy& x);
// Nothing where the new shape needs a copy.
std::optional<Proxy> reshaped_view(const Proxy& x, const Shape& shape);

// ---- Operations (tracer.cpp). Operands of different dtypes are promoted, as in PyTorch.

class Tracer {
 public:
  explicit Tracer(Builder& target) : builder(target) {}

  Proxy proxy(ValueId value) const;
  ValueId value(const Proxy& x);
  // If x transposes a copy that value() made, the same transposition of the copy's source.
  Proxy before_copy(const Proxy& x) const;
  ValueId index_value(const Proxy& x, int64_t rows);  // into so many rows; flattened, as i32
  Proxy apply(const Op& op, const std::vector<Proxy>& operands);
  // In row-major order. Refuses a tensor that is not constant.
  std::vector<double> values(const Proxy& x);
  // Enforces the limits on constant folding. Call it before allocating.
  void count_folded(int64_t elements);

  Proxy cast(Proxy x, DType dtype);
  Proxy reshape(const Proxy& x, Shape shape);                     // one extent may be -1
  Proxy unsqueeze(const Proxy& x, int axis, int64_t copies = 1);  // x is broadcast along the axis
  Proxy detach(const Proxy& x);
  Proxy concat(const std::vector<Proxy>& parts, int64_t named_axis);
  Proxy take(const Proxy& x, int axis, const Proxy& indices);
  // A negative count crops.
  Proxy pad(const Proxy& x, int axis, int64_t before, int64_t after, const Proxy& fill);

  // {element(0), element(1), ...}
  Proxy tabulate(DType dtype, int64_t count, const std::function<double(int64_t)>& element);
  Proxy arange(int64_t count) { return tabulate(DType::i64, count, std::identity()); }

  using Function = std::function<double(double, double)>;
  Proxy fold(const Function& function, const Proxy& a, const Proxy& b, DType dtype);
  Proxy map(const ElementwiseFunction& function, const Proxy& a);
  Proxy map(const ElementwiseFunction& function, const Proxy& a, const Proxy& b);
  Proxy add(const Proxy& a, const Proxy& b);
  Proxy subtract(const Proxy& a, const Proxy& b);
  Proxy multiply(const Proxy& a, const Proxy& b);
  Proxy divide(const Proxy& a, const Proxy& b) { return map(Divide{}, a, b); }
  Proxy maximum(const Proxy& a, const Proxy& b) { return map(Maximum{}, a, b); }
  Proxy minimum(const Proxy& a, const Proxy& b);
  Proxy scale(const Proxy& x, double factor) { return multiply(x, scalar(factor, x.dtype)); }
  Proxy shift(const Proxy& x, double amount) { return add(x, scalar(amount, x.dtype)); }
  Proxy less(const Proxy& a, const Proxy& b) { return map(Less{}, a, b); }
  Proxy equal(const Proxy& a, const Proxy& b) { return map(Equal{}, a, b); }
  Proxy less_equal(const Proxy& a, const Proxy& b);
  Proxy not_equal(const Proxy& a, const Proxy& b) { return is_zero(equal(a, b)); }
  Proxy is_zero(const Proxy& x) { return equal(x, scalar(0, x.dtype)); }
  Proxy is_negative(const Proxy& x) { return less(x, scalar(0, x.dtype)); }
  Proxy keep_where(const Proxy& x, const Proxy& condition);  // 0 elsewhere
  Proxy where(const Proxy& condition, const Proxy& a, const Proxy& b);

  // The axes must be sorted. The result keeps them, with extent 1.
  Proxy fold_axes(const Function& function, double start, const Proxy& x, const Axes& axes);
  Proxy sum(const Proxy& x, const Axes& axes);
  Proxy mean(const Proxy& x, const Axes& axes);
  // {product of the other axes, product of these}
  Proxy as_rows(const Proxy& x, const Axes& axes);

  // As NumPy's matmul.
  Proxy matmul(Proxy a, Proxy b);

  Builder& builder;

 private:
  bool spans_base(const Proxy& x) const;  // all its elements, in order

  int64_t folded_ = 0;
  std::map<std::tuple<ValueId, Shape, Ints, int64_t>, ValueId> copies_;
  std::map<ValueId, Proxy> sources_;
};

}  // namespace lockstep::importing
