#pragma once

#include <boost/mp11/list.hpp>

#include "lockstep/graph/ops/activations.hpp"
#include "lockstep/graph/ops/arithmetic.hpp"
#include "lockstep/graph/ops/functions.hpp"

namespace lockstep {

using ElementwiseFunction = boost::mp11::mp_append<Arithmetic, Activations, MathFunctions>;

// (up to two inputs) -> the function of each element. The inputs and `shape` are broadcast
// together, as in NumPy. If the first input is not a float, the function computes in int64_t.
struct Elementwise {
  static constexpr const char* name = "elementwise";
  ElementwiseFunction function;
  Shape shape = {};
  bool backward = false;  // the function is then Backward<function>

  const FunctionInfo& info() const;

  OpFacts facts(Inputs& in) const;
  ValueId vjp(BackwardBuilder& b, int i) const;
};

using ElementwiseOps = std::variant<Elementwise>;

template <class Function>
concept HasDerivative = requires(Function function) {
  function.derivative(0.0F);
};

template <class Function>
concept TakesIntegers = Function::info.signature != Signature::floats;

// (dy, x) -> dx
template <HasDerivative Function>
struct Backward {
  static constexpr FunctionInfo info = {Function::info.name, 2, Signature::floats,
                                        Function::info.autocast};
  Function function;

  template <class T>
  LOCKSTEP_PORTABLE T operator()(T gradient, T input) const {
    return gradient * function.derivative(input);
  }
};

// Calls `visit` with the function that the op computes.
template <class Visit>
auto visit_function(const Elementwise& op, Visit visit) {
  const auto choose = [&]<class Function>(Function function) {
    if constexpr (HasDerivative<Function>) {
      if (op.backward) {
        return visit(Backward<Function>{function});
      }
    }
    return visit(function);
  };
  return std::visit(choose, op.function);
}

}  // namespace lockstep
