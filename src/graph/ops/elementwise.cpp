#include "lockstep/graph/ops/elementwise.hpp"

#include <algorithm>

#include "lockstep/graph/builder.hpp"

namespace lockstep {
namespace {

template <class Function>
DType result_dtype(const Function& function, Inputs& in) {
  constexpr Signature signature = Function::info.signature;
  if constexpr (signature == Signature::floats) {
    return DType::f32;
  } else if constexpr (signature == Signature::typed) {
    if (in.count() > 0) {
      in.any_dtype(0);
    }
    return function.dtype;
  } else {
    const DType first = in.any_dtype(0);
    const DType last = in.any_dtype(in.count() - 1);
    if (signature == Signature::masked) {
      in.require(last == DType::boolean, "a Boolean condition");
    } else {
      in.require(same_kind(first, last), "inputs of one type");
    }
    return signature == Signature::comparison ? DType::boolean : first;
  }
}

}  // namespace

const FunctionInfo& Elementwise::info() const {
  return *visit_function(*this,
                         []<class Function>(Function /*function*/) { return &Function::info; });
}

OpFacts Elementwise::facts(Inputs& in) const {
  in.require(in.count() == info().arity, "as many inputs as its function takes");
  Shape y = shape;
  for (int i = 0; i < in.count(); ++i) {
    const Shape& x = in[i];
    y.insert(y.begin(), x.size() - std::min(x.size(), y.size()), 1);
    for (size_t back = 1; back <= x.size(); ++back) {
      int64_t& extent = y[y.size() - back];
      const int64_t other = x[x.size() - back];
      in.require(extent == other || extent == 1 || other == 1, "shapes that broadcast");
      extent = std::max(extent, other);
    }
  }
  const DType dtype = visit_function(*this, [&](auto own) { return result_dtype(own, in); });
  return {{{y, dtype}}, {info().autocast}, Needs::any_strides, Samples::separate, 0};
}

ValueId Elementwise::vjp(BackwardBuilder& b, int i) const {
  const auto gradient_of = [&]<class Function>(const Function& own) -> ValueId {
    if constexpr (HasDerivative<Function>) {
      return b.apply(Elementwise{own, {}, true}, {b.dy, b.in(0)});
    } else {
      return own.vjp(b, i);
    }
  };
  const ValueId full = backward ? no_gradient(b, i) : std::visit(gradient_of, function);
  return full == no_value ? no_value : b.sum_to(full, b.shape(b.in(i)));
}

}  // namespace lockstep
