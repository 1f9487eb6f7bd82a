// DType-wise ops: arithmetic, activations, comparisons and casts.

#include <cmath>

#include "import/onnx/call.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::importing {
namespace {

template <class Function>
Term unary(Call& call) {
  return call.map(Function{}, call.input(0));
}

float attribute(const Call& call, const std::string& name, double fallback) {
  return static_cast<float>(call.real(name, fallback));
}

Term sign_of(Call& call, const Term& x) {
  const Term positive = with_kind(call.less(number(0), x), x.kind);
  return call.subtract(positive, call.less(x, number(0)));
}

Term towards_zero(Call& call, const Term& x) {
  const Term size = call.map(Floor{}, call.map(Abs{}, x));
  return call.multiply(size, sign_of(call, x));
}

Term larger(Call& call, const Term& a, const Term& b) {
  return call.map(Maximum{}, a, b, a.kind);
}

Term smaller(Call& call, const Term& a, const Term& b) {
  const Term negated = call.scale(a, -1);
  return call.scale(larger(call, negated, call.scale(b, -1)), -1);
}

Term added(Call& call, const Term& a, const Term& b) {
  return call.add(a, b);
}

template <Term (*combine)(Call&, const Term&, const Term&)>
Term of_all(Call& call) {
  Term result = call.input(0);
  for (size_t i = 1; i < call.node->inputs.size(); ++i) {
    result = combine(call, result, call.input(i));
  }
  return result;
}

Term at_most(Call& call, const Term& a, const Term& b) {
  const Term below = call.less(a, b);
  return call.add(below, call.equal(a, b));
}

Term quotient(Call& call) {
  const Term exact = call.divide(call.input(0), call.input(1));
  return exact.kind == Kind::real ? exact : towards_zero(call, exact);
}

Term remainder_of(Call& call) {
  const Term& a = call.input(0);
  const Term& b = call.input(1);
  const bool follows_dividend = call.whole("fmod", 0) != 0;
  if (a.kind == Kind::real || (a.known && b.known)) {
    const auto rest = [&](double x, double y) {
      const double left = std::fmod(x, y);
      return follows_dividend || left == 0 || (left < 0) == (y < 0) ? left : left + y;
    };
    return call.fold(rest, a, b, a.kind);
  }
  const Term exact = call.divide(a, b);
  const Term times = follows_dividend ? towards_zero(call, exact) : call.map(Floor{}, exact);
  return call.subtract(a, call.multiply(times, b));
}

Term power(Call& call) {
  const Term& x = call.input(0);
  const Term& exponent = call.input(1);
  const Shape shape = broadcast_shape(x.shape, exponent.shape);
  if (uniform(exponent) == 2.0) {
    return broadcast(call.multiply(x, x), shape);
  }
  if (x.kind != Kind::real || (x.known && exponent.known)) {
    const Term y =
        call.fold([](double a, double b) { return std::pow(a, b); }, x, exponent, x.kind);
    return x.kind == Kind::real ? y : towards_zero(call, y);
  }
  if (const std::optional<double> only = uniform(exponent)) {
    return broadcast(call.map(Power{static_cast<float>(*only)}, x), shape);
  }
  return call.map(Exp{}, call.multiply(call.map(Log{}, x), exponent));
}

Term clip(Call& call) {
  const Term& x = call.input(0);
  const Term low = call.input_or(1, -INFINITY);
  const Term high = call.input_or(2, INFINITY);
  const double least = uniform(low).value_or(NAN);
  const double most = uniform(high).value_or(NAN);
  if (x.kind == Kind::real && least <= most) {
    return call.map(Clip{static_cast<float>(least), static_cast<float>(most)}, x);
  }
  return smaller(call, larger(call, x, low), high);
}

Term cast(Call& call, Kind kind) {
  const Term& x = call.input(0);
  if (kind == x.kind) {
    return x;
  }
  if (kind == Kind::truth) {
    return call.is_zero(call.is_zero(x));
  }
  return with_kind(x.kind == Kind::real ? towards_zero(call, x) : x, kind);
}

Term cast_to(Call& call) {
  const int64_t code = call.whole("to", 0);
  if (onnx_kind(code) == Kind::other) {
    refuse("it casts to the unsupported type {}; export the model in float32, and use --precision",
           onnx_type_name(code));
  }
  return cast(call, onnx_kind(code));
}

// ONNX has no op for detach(), but PyTorch's exporter notes where an Identity was one.
Term identity(Call& call) {
  return stops_gradient(*call.node) ? call.detach(call.input(0)) : call.input(0);
}

void add_activation_rules(Rules& rules) {
  rules.add("Relu", 1, unary<Relu>);
  rules.add("Sigmoid", 1, unary<Sigmoid>);
  rules.add("Tanh", 1, unary<Tanh>);
  rules.add("Softplus", 1, unary<Softplus>);
  rules.add("HardSwish", 1, unary<HardSwish>);
  rules.add("Clip", 3, clip);
  rules.add("LeakyRelu", 1, [](Call& call) {
    return call.map(LeakyRelu{attribute(call, "alpha", 0.01)}, call.input(0));
  });
  rules.add("PRelu", 2, [](Call& call) {
    const Term above = call.map(Relu{}, call.input(0));
    return call.add(above, call.multiply(call.subtract(call.input(0), above), call.input(1)));
  });
  rules.add("Elu", 1,
            [](Call& call) { return call.map(Elu{attribute(call, "alpha", 1)}, call.input(0)); });
  rules.add("Selu", 1, [](Call& call) {
    const Term y = call.map(Elu{attribute(call, "alpha", 1.67326324)}, call.input(0));
    return call.scale(y, call.real("gamma", 1.05070099));
  });
  rules.add("Celu", 1, [](Call& call) {
    const double alpha = call.real("alpha", 1);
    const Term above = call.map(Relu{}, call.input(0));
    const Term below = call.scale(call.subtract(call.input(0), above), 1 / alpha);
    return call.add(above, call.scale(call.shift(call.map(Exp{}, below), -1), alpha));
  });
  rules.add("HardSigmoid", 1, [](Call& call) {
    const Term scaled = call.scale(call.input(0), call.real("alpha", 0.2));
    return call.map(Clip{0, 1}, call.shift(scaled, call.real("beta", 0.5)));
  });
  rules.add("Swish", 1, [](Call& call) {
    const Term gate = call.map(Sigmoid{}, call.scale(call.input(0), call.real("alpha", 1)));
    return call.real("alpha", 1) == 1 ? unary<Silu>(call) : call.multiply(call.input(0), gate);
  });
  rules.add("Softsign", 1,
            [](Call& call) { return call.divide(call.input(0), call.shift(unary<Abs>(call), 1)); });
  rules.add("Mish", 1, [](Call& call) {
    return call.multiply(call.input(0), call.map(Tanh{}, unary<Softplus>(call)));
  });
  rules.add("Gelu", 1, [](Call& call) {
    const bool is_exact = call.choice("approximate", {"none", "tanh"}) == "none";
    return is_exact ? unary<Gelu>(call) : unary<TanhGelu>(call);
  });
}

void add_logic_rules(Rules& rules) {
  rules.add("Equal", 0, [](Call& call) { return call.equal(call.input(0), call.input(1)); });
  rules.add("Less", 0, [](Call& call) { return call.less(call.input(0), call.input(1)); });
  rules.add("Greater", 0, [](Call& call) { return call.less(call.input(1), call.input(0)); });
  rules.add("LessOrEqual", 0,
            [](Call& call) { return at_most(call, call.input(0), call.input(1)); });
  rules.add("GreaterOrEqual", 0,
            [](Call& call) { return at_most(call, call.input(1), call.input(0)); });
  rules.add("Not", 0, [](Call& call) { return call.is_zero(call.input(0)); });
  rules.add("And", 0, [](Call& call) { return call.multiply(call.input(0), call.input(1)); });
  rules.add("Or", 0, of_all<larger>);
  rules.add("Xor", 0,
            [](Call& call) { return call.is_zero(call.equal(call.input(0), call.input(1))); });
  rules.add("IsNaN", 0,
            [](Call& call) { return call.is_zero(call.equal(call.input(0), call.input(0))); });
  rules.add("Where", 3,
            [](Call& call) { return call.where(call.input(0), call.input(1), call.input(2)); });
  rules.add("Cast", 1, cast_to);
  rules.add("CastLike", 1, [](Call& call) { return cast(call, call.input(1).kind); });
  rules.add("Identity", 1, identity);
}

}  // namespace

bool stops_gradient(const OnnxNode& node) {
  return node.op == "Identity" && node.source.find("aten.detach") != std::string::npos;
}

void add_arithmetic_rules(Rules& rules) {
  rules.add("Add", 2, of_all<added>);
  rules.add("Sub", 2, [](Call& call) { return call.subtract(call.input(0), call.input(1)); });
  rules.add("Mul", 2, [](Call& call) { return call.multiply(call.input(0), call.input(1)); });
  rules.add("Div", 2, quotient);
  rules.add("Mod", 0, remainder_of);
  rules.add("Pow", 2, power);
  rules.add("Sum", all_inputs, of_all<added>);
  rules.add("Max", all_inputs, of_all<larger>);
  rules.add("Min", all_inputs, of_all<smaller>);
  rules.add("Mean", all_inputs, [](Call& call) {
    return call.scale(of_all<added>(call), 1 / static_cast<double>(call.node->inputs.size()));
  });
  rules.add("Neg", 1, [](Call& call) { return call.scale(call.input(0), -1); });
  rules.add("Reciprocal", 1, [](Call& call) { return call.divide(number(1), call.input(0)); });
  rules.add("Abs", 1, unary<Abs>);
  rules.add("Sqrt", 1, unary<Sqrt>);
  rules.add("Exp", 1, unary<Exp>);
  rules.add("Log", 1, unary<Log>);
  rules.add("Log1p", 1, unary<Log1p>);
  rules.add("Erf", 1, unary<Erf>);
  rules.add("Sign", 0, [](Call& call) { return sign_of(call, call.input(0)); });
  rules.add("Floor", 0, unary<Floor>);
  rules.add("Ceil", 0, [](Call& call) {
    return call.scale(call.map(Floor{}, call.scale(call.input(0), -1)), -1);
  });
  rules.add("Sin", 0, [](Call& call) {
    return call.fold([](double x, double) { return std::sin(x); }, call.input(0), number(0),
                     Kind::real);
  });
  rules.add("Cos", 0, [](Call& call) {
    return call.fold([](double x, double) { return std::cos(x); }, call.input(0), number(0),
                     Kind::real);
  });
  add_activation_rules(rules);
  add_logic_rules(rules);
}

}  // namespace lockstep::importing
