#pragma once

#include <initializer_list>
#include <utility>

#include "import/aten/call.hpp"

// Element-wise formulas, written with C++ operators. Unlike Tracer's own operations, they keep
// int64 exact, and compute on the value that an operand views, so that no Reshape or copy lies
// between a convolution, a residual sum and an activation.

namespace lockstep::aten::pointwise {

// Operands are broadcast, and promoted to the wider type. A number takes the other operand's type.
struct Term : Proxy {
  Term(Call& owner, Proxy x) : Proxy(std::move(x)), call(&owner) {}
  Term(double value);  // NOLINT(google-explicit-constructor)

  Term to(DType type) const { return {*call, call->cast(*this, type)}; }

  Call* call = nullptr;  // null for a number
  double number = 0;
};

// As Call::tensor() and Call::operand(), but an integer past 2^53 stays exact.
Term argument(Call& c, size_t i);
Term operand(Call& c, size_t i);

Term compute(const ElementwiseFunction& function, const Term& a);
Term compute(const ElementwiseFunction& function, const Term& a, const Term& b);
// dy * function'(x), or for ReluGrad the function itself, in the form that the fusions match.
Term gradient(const ElementwiseFunction& function, const Term& dy, const Term& x);

Term operator+(const Term& a, const Term& b);
Term operator-(const Term& a, const Term& b);
Term operator*(const Term& a, const Term& b);
Term operator/(const Term& a, const Term& b);
Term operator-(const Term& x);
Term operator<(const Term& a, const Term& b);
Term operator<=(const Term& a, const Term& b);
Term operator>(const Term& a, const Term& b);
Term operator>=(const Term& a, const Term& b);
Term equal(const Term& a, const Term& b);
Term operator!(const Term& x);

Term keep_where(const Term& x, const Term& condition);  // 0 elsewhere
Term where(const Term& condition, const Term& a, const Term& b);
Term maximum(const Term& a, const Term& b);
Term minimum(const Term& a, const Term& b);
Term polynomial(const Term& x, std::initializer_list<double> from_highest);

// The order of x's axes from the largest stride to the smallest, if x views all of a value.
std::optional<Axes> order_in_base(const Call& c, const Proxy& x);

// While it lives, autocast leaves the new nodes in fp32.
class Fp32Scope {
 public:
  explicit Fp32Scope(Call& c)
      : graph_(c.builder.graph), before_(std::exchange(graph_.keeps_fp32, true)) {}
  ~Fp32Scope() { graph_.keeps_fp32 = before_; }
  Fp32Scope(const Fp32Scope&) = delete;
  Fp32Scope& operator=(const Fp32Scope&) = delete;

 private:
  Graph& graph_;
  bool before_;
};

// The node that gave argument i of `node`. Null for an input or a number.
const AtenNode* producer(const Call& c, const AtenNode& node, size_t i);

// Calls `read` while the Call's accessors give the arguments of an earlier node.
template <class Read>
auto read_node(Call& c, const AtenNode& earlier, const Read& read) {
  const AtenNode* current = std::exchange(c.node, &earlier);
  auto result = read();
  c.node = current;
  return result;
}

// The sum that the current add node ends, if its terms are gradients of slices (slice_ops.cpp).
std::optional<Proxy> joined_slice_gradients(Call& c);

// The further files of pointwise_ops.cpp and view_ops.cpp.
Lowerings activation_lowerings();
Lowerings math_lowerings();
Lowerings fft_lowerings();
Lowerings creation_lowerings();
Lowerings slice_lowerings();

}  // namespace lockstep::aten::pointwise
