// Activations and their gradients, as the single nodes that the built-in models have too.

#include "import/aten/term.hpp"

namespace lockstep::aten::pointwise {
namespace {

// From this threshold on, softplus(x) is x in fp32.
constexpr double softplus_is_linear = 17;

float float_at(const Call& c, size_t i) {
  return static_cast<float>(c.number(i));
}

// (self, ...)
Term activate(Call& c, const ElementwiseFunction& function) {
  return compute(function, operand(c, 0));
}

// (grad_output, self, ...)
Term activation_gradient(Call& c, const ElementwiseFunction& function) {
  const Term dy = operand(c, 0);
  return gradient(function, dy, operand(c, 1));
}

ElementwiseFunction gelu_form(const Call& c, size_t i) {
  return c.text(i) == "tanh" ? ElementwiseFunction(TanhGelu{}) : Gelu{};
}

// (grad_output, self, threshold)
Results threshold_gradient(Call& c) {
  if (c.number(2) == 0 && is_float(c.dtype())) {
    return activation_gradient(c, ReluGrad{});
  }
  const Term is_off = operand(c, 1) <= c.number(2);
  return keep_where(operand(c, 0), !is_off);
}

// (grad_output, output). Our kernels take the function's input, so they serve where `forward` made
// the output. Otherwise `slope` gives the derivative from the output.
template <class Slope>
Lowering gradient_from_output(const ElementwiseFunction& function, const char* forward,
                              Slope slope) {
  return [=](Call& c) {
    const Term dy = operand(c, 0);
    const AtenNode* source = producer(c, *c.node, 1);
    if (source != nullptr && source->op == forward) {
      return gradient(function, dy, read_node(c, *source, [&] { return operand(c, 0); }));
    }
    return dy * slope(operand(c, 1));
  };
}

// (self, alpha, scale, input_scale)
Results elu_of(Call& c) {
  const Term x = operand(c, 0);
  if (c.number(3) == 1) {
    return compute(Elu{float_at(c, 1)}, x) * c.number(2);
  }
  const Term below = compute(Expm1{}, x * c.number(3)) * c.number(1);
  return where(x > 0, x, below) * c.number(2);
}

// (grad_output, alpha, scale, input_scale, is_result, self_or_result)
Results elu_gradient(Call& c) {
  const Term dy = operand(c, 0);
  const Term x = operand(c, 5);
  if (c.number(3) == 1 && !c.flag(4)) {
    return gradient(Elu{float_at(c, 1)}, dy, x) * c.number(2);
  }
  const double depth = c.number(1) * c.number(2);
  const Term power = c.flag(4) ? x + depth : compute(Exp{}, x * c.number(3)) * depth;
  const Term below = power * c.number(3);
  return dy * where(x > 0, c.number(2), below);
}

// (self, beta, threshold)
Results softplus_of(Call& c) {
  const Term x = operand(c, 0);
  const Term scaled = x * c.number(1);
  const Term y = compute(Softplus{}, scaled) / c.number(1);
  return c.number(2) >= softplus_is_linear ? y : where(scaled > c.number(2), x, y);
}

// (grad_output, self, beta, threshold)
Results softplus_gradient(Call& c) {
  const Term dy = operand(c, 0);
  const Term scaled = operand(c, 1) * c.number(2);
  const Term dx = gradient(Softplus{}, dy, scaled);
  return c.number(3) >= softplus_is_linear ? dx : where(scaled > c.number(3), dy, dx);
}

}  // namespace

Lowerings activation_lowerings() {
  return {
      {"relu", [](Call& c) { return activate(c, Relu{}); }},
      {"threshold_backward", threshold_gradient},
      {"hardtanh_backward",
       [](Call& c) {
         return activation_gradient(c, Clip{float_at(c, 2), float_at(c, 3)});
       }},
      {"leaky_relu", [](Call& c) { return activate(c, LeakyRelu{float_at(c, 1)}); }},
      {"leaky_relu_backward",
       [](Call& c) { return activation_gradient(c, LeakyRelu{float_at(c, 2)}); }},
      {"elu", elu_of},
      {"elu_backward", elu_gradient},
      {"gelu", [](Call& c) { return activate(c, gelu_form(c, 1)); }},
      {"gelu_backward", [](Call& c) { return activation_gradient(c, gelu_form(c, 2)); }},
      {"silu", [](Call& c) { return activate(c, Silu{}); }},
      {"silu_backward", [](Call& c) { return activation_gradient(c, Silu{}); }},
      {"hardswish", [](Call& c) { return activate(c, HardSwish{}); }},
      {"hardswish_backward", [](Call& c) { return activation_gradient(c, HardSwish{}); }},
      {"sigmoid", [](Call& c) { return activate(c, Sigmoid{}); }},
      {"sigmoid_backward", gradient_from_output(Sigmoid{}, "sigmoid.default",
                                                [](const Term& y) { return (1 - y) * y; })},
      {"tanh", [](Call& c) { return activate(c, Tanh{}); }},
      {"tanh_backward",
       gradient_from_output(Tanh{}, "tanh.default", [](const Term& y) { return 1 - y * y; })},
      {"softplus", softplus_of},
      {"softplus_backward", softplus_gradient},
  };
}

}  // namespace lockstep::aten::pointwise
