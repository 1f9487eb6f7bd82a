// Element-wise ops.

#include "import/aten/call.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::aten {
namespace {

using namespace importing;

Lowering unary(const ElementwiseFunction& function) {
  return [=](Call& c) { return c.map(function, c.operand(0)); };
}

// (self, other, alpha)
Proxy scaled_other(Call& c) {
  return c.has(2) ? c.scale(c.operand(1), c.number(2)) : c.operand(1);
}

}  // namespace

Lowerings pointwise_lowerings() {
  return {
      {"add", [](Call& c) { return c.add(c.operand(0), scaled_other(c)); }},
      {"sub", [](Call& c) { return c.subtract(c.operand(0), scaled_other(c)); }},
      {"mul", [](Call& c) { return c.multiply(c.operand(0), c.operand(1)); }},
      {"div.Tensor", [](Call& c) { return c.divide(c.operand(0), c.operand(1)); }},
      {"div.Scalar", [](Call& c) { return c.divide(c.operand(0), c.operand(1)); }},
      {"neg", [](Call& c) { return c.scale(c.operand(0), -1); }},
      {"maximum", [](Call& c) { return c.maximum(c.operand(0), c.operand(1)); }},
      {"minimum", [](Call& c) { return c.minimum(c.operand(0), c.operand(1)); }},
      {"eq", [](Call& c) { return c.equal(c.tensor(0), c.tensor(1)); }},
      {"ne", [](Call& c) { return c.not_equal(c.tensor(0), c.tensor(1)); }},
      {"lt", [](Call& c) { return c.less(c.tensor(0), c.tensor(1)); }},
      {"le", [](Call& c) { return c.less_equal(c.tensor(0), c.tensor(1)); }},
      {"gt", [](Call& c) { return c.less(c.tensor(1), c.tensor(0)); }},
      {"ge", [](Call& c) { return c.less_equal(c.tensor(1), c.tensor(0)); }},
      {"logical_not", [](Call& c) { return c.is_zero(c.tensor(0)); }},
      {"logical_and", [](Call& c) { return c.multiply(c.operand(0), c.operand(1)); }},
      {"where.self", [](Call& c) { return c.where(c.tensor(0), c.operand(1), c.operand(2)); }},
      {"relu", unary(Relu{})},
      {"tanh", unary(Tanh{})},
      {"sigmoid", unary(Sigmoid{})},
      {"exp", unary(Exp{})},
      {"log", unary(Log{})},
      {"sqrt", unary(Sqrt{})},
      {"threshold_backward",
       [](Call& c) { return c.keep_where(c.operand(0), c.less(c.tensor(2), c.tensor(1))); }},
  };
}

}  // namespace lockstep::aten
