#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include "lockstep/formats/onnx.hpp"
#include "lockstep/graph/builder.hpp"

// The tensors of an ONNX graph while it is translated. Each op is written once, on terms: what is
// known folds at once, which settles all shape arithmetic, and the rest adds nodes.

namespace lockstep::importing {

using Kind = OnnxKind;
using Numbers = std::vector<int64_t>;
using Axes = std::vector<int>;

// What an ONNX value depends on.
struct Lineage {
  bool samples = false;
  bool weights = false;  // parameters, frozen or not
  bool loss = false;     // the targets, or the finished prediction
  std::string module;    // whose trained parameter it is, or is made from without any sample
};

// A view, as in NumPy, of known values or of a value in the graph. It is copied only when an op
// needs it dense, so transpositions that undo each other cost nothing. In the graph whole numbers
// and truth values are floats too.
struct Term {
  Kind kind = Kind::real;
  Shape shape;
  Numbers strides;  // 0 along an axis that is broadcast
  int64_t offset = 0;
  std::shared_ptr<const std::vector<double>> known;
  ValueId base = no_value;
  std::shared_ptr<const std::vector<Term>> sequence;  // instead of all the above

  const OnnxNode* maker = nullptr;  // a node whose result this is
  Lineage lineage;

  bool given() const { return known != nullptr || base != no_value; }
  int rank() const { return static_cast<int>(shape.size()); }
  int64_t size() const { return element_count(shape); }
  int axis(int64_t named) const;  // a negative one counts from the end
  int64_t extent(int64_t named) const { return shape[axis(named)]; }
};

// ---- Constants and views (onnx_terms.cpp)

// Refuses a shape past the limits.
void check_shape(const Shape& shape);
Shape broadcast_shape(const Shape& a, const Shape& b);
Axes axes_from(int first, int end);
Shape with_ones_at(Shape shape, const Axes& axes);

Term known(Kind kind, const Shape& shape, std::vector<double> values);
Term number(double value, Kind kind = Kind::real);
Term wholes(const Numbers& values);
Term with_kind(Term x, Kind kind);
// The value of a known term that has only one.
std::optional<double> uniform(const Term& x);
bool is_same(const Term& a, const Term& b);
bool is_row_major(const Term& x);

Term view(const Term& x, Shape shape, Numbers strides, int64_t offset);
Term transposed(const Term& x, const Axes& axes);
Term moved(const Term& x, int from, int to);
Term sliced(const Term& x, int axis, int64_t first, int64_t count, int64_t step = 1);
Term broadcast(const Term& x, const Shape& shape);
// With extent 1 along the axes that are broadcast.
Term compact(const Term& x);
// Nothing where the new shape needs a copy.
std::optional<Term> reshaped_view(const Term& x, const Shape& shape);

// ---- Operations (onnx_algebra.cpp). A result has the kind of the first operand unless stated.

class Algebra {
 public:
  explicit Algebra(Builder& target) : builder(target) {}

  Term term(ValueId value, Kind kind = Kind::real) const;
  ValueId value(const Term& x);
  // If x is a transposition of a copy, the same of what was copied.
  Term before_copy(const Term& x) const;
  ValueId indices(const Term& x);  // as i32
  Term apply(const Op& op, const std::vector<Term>& operands);
  // In row-major order. Refuses a term that is not known.
  std::vector<double> values(const Term& x);
  // Call this before making so many known values.
  void spend(int64_t elements);

  Term reshape(const Term& x, Shape shape);  // one extent may be -1
  Term unsqueeze(const Term& x, int axis);
  Term detach(const Term& x);
  Term concat(const std::vector<Term>& parts, int64_t named_axis);
  Term take(const Term& x, int axis, const Term& places);
  // A negative count removes places.
  Term pad(const Term& x, int axis, int64_t before, int64_t after, const Term& fill);

  using Function = std::function<double(double, double)>;
  Term fold(const Function& function, const Term& a, const Term& b, Kind kind);
  Term map(const ElementwiseFunction& function, const Term& a);
  Term map(const ElementwiseFunction& function, const Term& a, const Term& b, Kind kind);
  Term add(const Term& a, const Term& b);
  Term subtract(const Term& a, const Term& b);
  Term multiply(const Term& a, const Term& b);
  Term divide(const Term& a, const Term& b);
  Term scale(const Term& x, double factor) { return multiply(x, number(factor)); }
  Term shift(const Term& x, double amount) { return add(x, number(amount)); }
  Term less(const Term& a, const Term& b) { return map(Less{}, a, b, Kind::truth); }
  Term equal(const Term& a, const Term& b) { return map(Equal{}, a, b, Kind::truth); }
  Term is_zero(const Term& x) { return equal(x, number(0)); }
  Term keep(const Term& x, const Term& condition);  // 0 elsewhere
  Term where(const Term& condition, const Term& a, const Term& b);

  // The axes rise, and stay with extent 1.
  Term fold_axes(const Function& function, double start, const Term& x, const Axes& axes);
  Term sum(const Term& x, const Axes& axes);
  Term mean(const Term& x, const Axes& axes);
  // {places along the other axes, places along these}
  Term as_rows(const Term& x, const Axes& axes);

  // As NumPy's matmul.
  Term product(Term a, Term b);

  Builder& builder;

 private:
  bool is_dense(const Term& x) const;

  int64_t folded_ = 0;
  std::map<std::tuple<ValueId, Shape, Numbers, int64_t>, ValueId> copies_;
  std::map<ValueId, Term> sources_;
};

}  // namespace lockstep::importing
