// Element-wise ops: arithmetic, activations, comparisons and casts.

#include <cmath>
#include <functional>

#include "import/onnx/node_context.hpp"
#include "lockstep/core/elementary.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::importing {
namespace {

template <class Function>
Proxy unary(NodeContext& ctx) {
  return ctx.map(Function{}, ctx.input(0));
}

using Binary = Proxy (Tracer::*)(const Proxy&, const Proxy&);

template <Binary function, int first = 0, int second = 1>
Proxy binary(NodeContext& ctx) {
  return std::invoke(function, ctx, ctx.input(first), ctx.input(second));
}

template <Binary function>
Proxy variadic(NodeContext& ctx) {
  Proxy result = ctx.input(0);
  for (size_t i = 1; i < ctx.node->inputs.size(); ++i) {
    result = std::invoke(function, ctx, result, ctx.input(i));
  }
  return result;
}

Proxy sign(NodeContext& ctx) {
  const Proxy& x = ctx.input(0);
  const Proxy positive = ctx.cast(ctx.less(scalar(0, x.dtype), x), x.dtype);
  return ctx.subtract(positive, ctx.is_negative(x));
}

Proxy remainder_of(NodeContext& ctx) {
  const Proxy& a = ctx.input(0);
  const Proxy& b = ctx.input(1);
  const bool follows_dividend = ctx.get_int("fmod", 0) != 0;
  if (a.dtype == DType::f32 || (a.constant && b.constant)) {
    const auto rest = [&](double x, double y) {
      const double left = std::fmod(x, y);
      return follows_dividend || left == 0 || (left < 0) == (y < 0) ? left : left + y;
    };
    return ctx.fold(rest, a, b, a.dtype);
  }
  Proxy rest = ctx.subtract(a, ctx.multiply(ctx.divide(a, b), b));
  if (follows_dividend) {
    return rest;
  }
  const Proxy is_negative = ctx.is_negative(rest);
  const Proxy correction = ctx.keep_where(b, ctx.not_equal(is_negative, ctx.is_negative(b)));
  return ctx.add(rest, ctx.keep_where(correction, rest));
}

Proxy power(NodeContext& ctx) {
  const Proxy& x = ctx.input(0);
  const Proxy& exponent = ctx.input(1);
  const Shape shape = broadcast_shape(x.shape, exponent.shape);
  if (uniform(exponent) == 2.0) {
    return broadcast(ctx.multiply(x, x), shape);
  }
  if (x.dtype != DType::f32 || (x.constant && exponent.constant)) {
    return ctx.fold([](double a, double b) { return elementary::pow(a, b); }, x, exponent, x.dtype);
  }
  if (const std::optional<double> only = uniform(exponent)) {
    return broadcast(ctx.map(Power{static_cast<float>(*only)}, x), shape);
  }
  return ctx.map(Exp{}, ctx.multiply(ctx.map(Log{}, x), exponent));
}

Proxy clip(NodeContext& ctx) {
  const Proxy& x = ctx.input(0);
  const Proxy low = ctx.input_or(1, -INFINITY);
  const Proxy high = ctx.input_or(2, INFINITY);
  const double least = uniform(low).value_or(NAN);
  const double most = uniform(high).value_or(NAN);
  if (x.dtype == DType::f32 && least <= most) {
    return ctx.map(Clip{static_cast<float>(least), static_cast<float>(most)}, x);
  }
  return ctx.minimum(ctx.maximum(x, ctx.cast(low, x.dtype)), ctx.cast(high, x.dtype));
}

Proxy cast(NodeContext& ctx) {
  const int64_t code = ctx.get_int("to", 0);
  const std::optional<DType> dtype = onnx_dtype(code);
  if (!dtype) {
    refuse("it casts to the unsupported type {}; export the model in float32, and use --precision",
           onnx_type_name(code));
  }
  return ctx.cast(ctx.input(0), *dtype);
}

// ONNX has no op for detach(), but PyTorch's exporter notes where an Identity was one.
Proxy identity(NodeContext& ctx) {
  return stops_gradient(*ctx.node) ? ctx.detach(ctx.input(0)) : ctx.input(0);
}

template <class Function>
Proxy with_alpha(NodeContext& ctx, double fallback) {
  return ctx.map(Function{static_cast<float>(ctx.get_float("alpha", fallback))}, ctx.input(0));
}

Proxy prelu(NodeContext& ctx) {
  const Proxy above = ctx.map(Relu{}, ctx.input(0));
  return ctx.add(above, ctx.multiply(ctx.subtract(ctx.input(0), above), ctx.input(1)));
}

Proxy selu(NodeContext& ctx) {
  return ctx.scale(with_alpha<Elu>(ctx, 1.67326324), ctx.get_float("gamma", 1.05070099));
}

Proxy celu(NodeContext& ctx) {
  const double alpha = ctx.get_float("alpha", 1);
  const Proxy above = ctx.map(Relu{}, ctx.input(0));
  const Proxy below = ctx.scale(ctx.subtract(ctx.input(0), above), 1 / alpha);
  return ctx.add(above, ctx.scale(ctx.shift(ctx.map(Exp{}, below), -1), alpha));
}

Proxy hard_sigmoid(NodeContext& ctx) {
  const Proxy scaled = ctx.scale(ctx.input(0), ctx.get_float("alpha", 0.2));
  return ctx.map(Clip{0, 1}, ctx.shift(scaled, ctx.get_float("beta", 0.5)));
}

Proxy swish(NodeContext& ctx) {
  const Proxy gate = ctx.map(Sigmoid{}, ctx.scale(ctx.input(0), ctx.get_float("alpha", 1)));
  return ctx.get_float("alpha", 1) == 1 ? unary<Silu>(ctx) : ctx.multiply(ctx.input(0), gate);
}

Proxy softsign(NodeContext& ctx) {
  return ctx.divide(ctx.input(0), ctx.shift(unary<Abs>(ctx), 1));
}

Proxy mish(NodeContext& ctx) {
  return ctx.multiply(ctx.input(0), ctx.map(Tanh{}, unary<Softplus>(ctx)));
}

Proxy gelu(NodeContext& ctx) {
  const bool is_exact = ctx.get_choice("approximate", {"none", "tanh"}) == "none";
  return is_exact ? unary<Gelu>(ctx) : unary<TanhGelu>(ctx);
}

Proxy mean_of_inputs(NodeContext& ctx) {
  return ctx.scale(variadic<&Tracer::add>(ctx), 1 / static_cast<double>(ctx.node->inputs.size()));
}

Proxy ceiling(NodeContext& ctx) {
  return ctx.scale(ctx.map(Floor{}, ctx.scale(ctx.input(0), -1)), -1);
}

}  // namespace

bool stops_gradient(const OnnxNode& node) {
  return node.op == "Identity" && node.source.find("aten.detach") != std::string::npos;
}

Converters elementwise_converters() {
  return {
      {"Add", {2, binary<&Tracer::add>}},
      {"Sub", {2, binary<&Tracer::subtract>}},
      {"Mul", {2, binary<&Tracer::multiply>}},
      {"Div", {2, binary<&Tracer::divide>}},
      {"Mod", {0, remainder_of}},
      {"Pow", {2, power}},
      {"Sum", {all_inputs, variadic<&Tracer::add>}},
      {"Max", {all_inputs, variadic<&Tracer::maximum>}},
      {"Min", {all_inputs, variadic<&Tracer::minimum>}},
      {"Mean", {all_inputs, mean_of_inputs}},
      {"Neg", {1, [](NodeContext& ctx) { return ctx.scale(ctx.input(0), -1); }}},
      {"Reciprocal", {1, [](NodeContext& ctx) { return ctx.divide(scalar(1), ctx.input(0)); }}},
      {"Abs", {1, unary<Abs>}},
      {"Sqrt", {1, unary<Sqrt>}},
      {"Exp", {1, unary<Exp>}},
      {"Log", {1, unary<Log>}},
      {"Log1p", {1, unary<Log1p>}},
      {"Erf", {1, unary<Erf>}},
      {"Sin", {1, unary<Sin>}},
      {"Cos", {1, unary<Cos>}},
      {"Sign", {0, sign}},
      {"Floor", {0, unary<Floor>}},
      {"Ceil", {0, ceiling}},

      {"Relu", {1, unary<Relu>}},
      {"Sigmoid", {1, unary<Sigmoid>}},
      {"Tanh", {1, unary<Tanh>}},
      {"Softplus", {1, unary<Softplus>}},
      {"HardSwish", {1, unary<HardSwish>}},
      {"Clip", {3, clip}},
      {"LeakyRelu", {1, [](NodeContext& ctx) { return with_alpha<LeakyRelu>(ctx, 0.01); }}},
      {"Elu", {1, [](NodeContext& ctx) { return with_alpha<Elu>(ctx, 1); }}},
      {"PRelu", {2, prelu}},
      {"Selu", {1, selu}},
      {"Celu", {1, celu}},
      {"HardSigmoid", {1, hard_sigmoid}},
      {"Swish", {1, swish}},
      {"Softsign", {1, softsign}},
      {"Mish", {1, mish}},
      {"Gelu", {1, gelu}},

      {"Equal", {0, binary<&Tracer::equal>}},
      {"Less", {0, binary<&Tracer::less>}},
      {"Greater", {0, binary<&Tracer::less, 1, 0>}},
      {"LessOrEqual", {0, binary<&Tracer::less_equal>}},
      {"GreaterOrEqual", {0, binary<&Tracer::less_equal, 1, 0>}},
      {"Not", {0, [](NodeContext& ctx) { return ctx.is_zero(ctx.input(0)); }}},
      {"And", {0, binary<&Tracer::multiply>}},
      {"Or", {0, binary<&Tracer::maximum>}},
      {"Xor", {0, binary<&Tracer::not_equal>}},
      {"IsNaN", {0, binary<&Tracer::not_equal, 0, 0>}},
      {"Where",
       {3, [](NodeContext& ctx) { return ctx.where(ctx.input(0), ctx.input(1), ctx.input(2)); }}},
      {"Cast", {1, cast}},
      {"CastLike",
       {1, [](NodeContext& ctx) { return ctx.cast(ctx.input(0), ctx.input(1).dtype); }}},
      {"Identity", {1, identity}},
  };
}

}  // namespace lockstep::importing
