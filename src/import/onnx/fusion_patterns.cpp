// Fuses decomposed formulas that have a kernel of their own. Each is matched backwards from its
// last node. remove_dead_nodes() later drops the nodes that it replaced.

#include <algorithm>
#include <array>
#include <cmath>

#include "import/onnx/node_context.hpp"

namespace lockstep::importing {
namespace {

bool is_from(const Proxy& x, const char* op) {
  return x.producer != nullptr && x.producer->op == op && x.constant == nullptr &&
         x.dtype == DType::f32;
}

const Proxy& operand(const NodeContext& ctx, const Proxy& x, size_t i) {
  return ctx.input_of(*x.producer, i);
}

struct WithScalar {
  Proxy other;
  double value;
};

// x as `op` of a tensor and a scalar, in either order.
std::optional<WithScalar> with_scalar(const NodeContext& ctx, const Proxy& x, const char* op) {
  for (size_t i = 0; is_from(x, op) && i < 2; ++i) {
    const std::optional<double> only = uniform(operand(ctx, x, 1 - i));
    if (only && operand(ctx, x, i).shape == x.shape) {
      return WithScalar{operand(ctx, x, i), *only};
    }
  }
  return std::nullopt;
}

// ---- Activations. Each is x times a gate, with a polynomial in x inside the gate. Multiplying the
// formula out makes the order and grouping of its operands irrelevant.

// The coefficients of 1, x, x^2 and x^3, then of the same powers times the gate.
using Polynomial = std::array<double, 8>;
using Expanded = std::optional<Polynomial>;

Expanded times(const Expanded& a, const Expanded& b) {
  if (!a || !b) {
    return std::nullopt;
  }
  Polynomial product = {};
  for (int i = 0; i < 8; ++i) {
    for (int j = 0; j < 8; ++j) {
      const double coefficient = (*a)[i] * (*b)[j];
      if (coefficient != 0 && (i % 4 + j % 4 > 3 || i + j > 7)) {
        return std::nullopt;
      }
      product[(i + j) % 8] += coefficient;
    }
  }
  return product;
}

// y as a polynomial in x and one Erf, Tanh or Sigmoid, which is returned in `gate`.
Expanded multiply_out(const NodeContext& ctx, const Proxy& y, const Proxy& x, const Proxy*& gate,
                      int depth = 9) {
  if (const std::optional<double> only = uniform(y); only || is_same(y, x)) {
    return only ? Polynomial{*only} : Polynomial{0, 1};
  }
  if (is_from(y, "Erf") || is_from(y, "Tanh") || is_from(y, "Sigmoid")) {
    gate = gate == nullptr ? &y : gate;
    return is_same(y, *gate) ? Expanded(Polynomial{0, 0, 0, 0, 1}) : std::nullopt;
  }
  const bool is_arithmetic =
      is_from(y, "Add") || is_from(y, "Mul") || is_from(y, "Div") || is_from(y, "Pow");
  Expanded a = is_arithmetic && depth > 0
                   ? multiply_out(ctx, operand(ctx, y, 0), x, gate, depth - 1)
                   : std::nullopt;
  if (!a) {
    return std::nullopt;
  }
  const std::optional<double> second = uniform(operand(ctx, y, 1));
  if (is_from(y, "Div")) {
    return second ? times(a, Polynomial{1 / *second}) : std::nullopt;
  }
  if (is_from(y, "Pow")) {
    return second == 2.0 ? times(a, a) : second == 3.0 ? times(a, times(a, a)) : std::nullopt;
  }
  const Expanded b = multiply_out(ctx, operand(ctx, y, 1), x, gate, depth - 1);
  if (!b || is_from(y, "Mul")) {
    return times(a, b);
  }
  std::ranges::transform(*a, *b, a->begin(), std::plus());
  return a;
}

// A coefficient is the product of a few constants, each rounded to float32.
bool matches(const Expanded& found, const Polynomial& wanted) {
  const auto is_close = [](double a, double b) { return std::abs(a - b) <= 5e-7 * std::abs(b); };
  return found && std::ranges::equal(*found, wanted, is_close);
}

struct GatedActivation {
  const char* gate;
  Polynomial outside;
  Polynomial inside;
  ElementwiseFunction function;
};

constexpr Polynomial x_times_gate = {0, 0, 0, 0, 0, 1};
constexpr Polynomial half_x_times_one_plus_gate = {0, 0.5, 0, 0, 0, 0.5};
constexpr GatedActivation gated_activations[] = {
    {"Erf", half_x_times_one_plus_gate, {0, M_SQRT1_2}, Gelu{}},
    {"Tanh",
     half_x_times_one_plus_gate,
     {0, TanhGelu::linear / 2, 0, TanhGelu::cubic / 2},
     TanhGelu{}},
    {"Tanh", half_x_times_one_plus_gate, {0, 0.5}, Silu{}},
    {"Sigmoid", x_times_gate, {0, TanhGelu::linear, 0, TanhGelu::cubic}, TanhGelu{}},
    {"Sigmoid", x_times_gate, {0, 1}, Silu{}},
};

// The input of an activation is one of the factors of its last product.
void add_factors(const NodeContext& ctx, const Proxy& x, int depth, std::vector<Proxy>& factors) {
  for (size_t i = 0; depth > 0 && (is_from(x, "Mul") || is_from(x, "Div")) && i < 2; ++i) {
    factors.push_back(operand(ctx, x, i));
    add_factors(ctx, operand(ctx, x, i), depth - 1, factors);
  }
}

std::optional<Proxy> activation(NodeContext& ctx, const Proxy& result) {
  std::vector<Proxy> sources;
  add_factors(ctx, result, 2, sources);
  for (const Proxy& x : sources) {
    const Proxy* gate = nullptr;
    const Expanded outside =
        x.constant || x.shape != result.shape ? std::nullopt : multiply_out(ctx, result, x, gate);
    for (const GatedActivation& form : gated_activations) {
      if (matches(outside, form.outside) && is_from(*gate, form.gate) &&
          matches(multiply_out(ctx, operand(ctx, *gate, 0), x, gate), form.inside)) {
        return ctx.map(form.function, x);
      }
    }
  }
  return std::nullopt;
}

// ---- Logarithms of probabilities, as in BCE. A sigmoid rounds to 1 from 17 on, and to 0 below
// -87, so the logarithm must come from the logit.

// The whole result of `op` that x is a view of, as after squeeze() or [:, 0].
const Proxy* viewed_result(const NodeContext& ctx, const Proxy& x, const char* op) {
  for (const auto& [name, whole] : ctx.tensors) {
    if (whole.base == x.base && is_from(whole, op)) {
      return &whole;
    }
  }
  return nullptr;
}

// The view that x is of its base, taken of `other` instead.
Proxy same_view(const Proxy& x, const Proxy& other) {
  return {{x.shape, x.dtype, x.strides, x.first}, nullptr, other.base};
}

int softmax_axis(const Proxy& probabilities) {
  const auto axis = probabilities.producer->attributes.find("axis");
  const bool is_given = axis != probabilities.producer->attributes.end();
  return probabilities.axis(is_given ? static_cast<int64_t>(axis->second.array.values[0]) : -1);
}

// p, if x is -p.
std::optional<Proxy> as_negated(const NodeContext& ctx, const Proxy& x) {
  if (is_from(x, "Neg")) {
    return operand(ctx, x, 0);
  }
  const std::optional<WithScalar> product = with_scalar(ctx, x, "Mul");
  return product && product->value == -1 ? std::optional(product->other) : std::nullopt;
}

// p, if x is 1 - p.
std::optional<Proxy> as_complement(const NodeContext& ctx, const Proxy& x) {
  if (is_from(x, "Sub") && uniform(operand(ctx, x, 0)) == 1.0) {
    return operand(ctx, x, 1);
  }
  const std::optional<WithScalar> sum = with_scalar(ctx, x, "Add");
  return sum && sum->value == 1 ? as_negated(ctx, sum->other) : std::nullopt;
}

// log(p) with a sign of -1, and log(1 - p) with a sign of 1.
std::optional<Proxy> log_of_sigmoid(NodeContext& ctx, const Proxy& p, double sign) {
  const Proxy* sigmoid = viewed_result(ctx, p, "Sigmoid");
  if (sigmoid == nullptr) {
    return std::nullopt;
  }
  const Proxy logits = ctx.scale(operand(ctx, *sigmoid, 0), sign);
  return same_view(p, ctx.scale(ctx.map(Softplus{}, logits), -1));
}

std::optional<Proxy> log_of_probability(NodeContext& ctx, const Proxy& result) {
  const bool adds_one = is_from(result, "Log1p");
  if (!adds_one && !is_from(result, "Log")) {
    return std::nullopt;
  }
  const Proxy& x = operand(ctx, result, 0);
  if (const std::optional<Proxy> p = adds_one ? as_negated(ctx, x) : as_complement(ctx, x)) {
    return p->shape == x.shape ? log_of_sigmoid(ctx, *p, 1) : std::nullopt;
  }
  if (adds_one) {
    return std::nullopt;
  }
  if (const Proxy* probabilities = viewed_result(ctx, x, "Softmax")) {
    return same_view(
        x, softmax(ctx, operand(ctx, *probabilities, 0), softmax_axis(*probabilities), true));
  }
  return log_of_sigmoid(ctx, x, -1);
}

// ---- Layer norm

struct Norm {
  Proxy x;
  int first_axis = 0;
  double epsilon = 0;
  Proxy weight = scalar(1);
};

// The first axis that x is a mean over, if that mean keeps its axes and covers all later ones.
std::optional<int> first_axis_of_mean(const NodeContext& ctx, const Proxy& x) {
  if (!is_from(x, "ReduceMean") || operand(ctx, x, 0).rank() != x.rank()) {
    return std::nullopt;
  }
  const Shape& full = operand(ctx, x, 0).shape;
  const auto first = static_cast<int>(std::ranges::mismatch(x.shape, full).in1 - x.shape.begin());
  const bool is_trailing = x.shape == with_ones_at(full, axes_from(first, x.rank()));
  return is_trailing && first < x.rank() ? std::optional(first) : std::nullopt;
}

// x - mean(x)
std::optional<Norm> as_centred(const NodeContext& ctx, const Proxy& x) {
  if (!is_from(x, "Sub")) {
    return std::nullopt;
  }
  const Proxy& mean = operand(ctx, x, 1);
  const std::optional<int> first = first_axis_of_mean(ctx, mean);
  if (!first || !is_same(operand(ctx, mean, 0), operand(ctx, x, 0))) {
    return std::nullopt;
  }
  return Norm{operand(ctx, x, 0), *first};
}

// centred / sqrt(mean(centred^2) + epsilon)
std::optional<Norm> as_standardised(const NodeContext& ctx, const Proxy& centred,
                                    const Proxy& deviation) {
  std::optional<Norm> norm = as_centred(ctx, centred);
  if (!norm || !is_from(deviation, "Sqrt")) {
    return std::nullopt;
  }
  const std::optional<WithScalar> variance = with_scalar(ctx, operand(ctx, deviation, 0), "Add");
  if (!variance || first_axis_of_mean(ctx, variance->other) != norm->first_axis) {
    return std::nullopt;
  }
  const Proxy& squares = operand(ctx, variance->other, 0);
  const bool is_square =
      (is_from(squares, "Pow") && uniform(operand(ctx, squares, 1)) == 2.0) ||
      (is_from(squares, "Mul") && is_same(operand(ctx, squares, 0), operand(ctx, squares, 1)));
  const std::optional<Norm> again =
      is_square ? as_centred(ctx, operand(ctx, squares, 0)) : std::nullopt;
  if (!again || !is_same(again->x, norm->x) || again->first_axis != norm->first_axis) {
    return std::nullopt;
  }
  norm->epsilon = variance->value;
  return norm;
}

std::optional<Norm> as_norm(const NodeContext& ctx, const Proxy& x, bool may_have_weight) {
  if (is_from(x, "Div")) {
    return as_standardised(ctx, operand(ctx, x, 0), operand(ctx, x, 1));
  }
  for (size_t i = 0; is_from(x, "Mul") && i < 2; ++i) {
    const Proxy& first = operand(ctx, x, i);
    const Proxy& second = operand(ctx, x, 1 - i);
    if (is_from(second, "Reciprocal")) {
      return as_standardised(ctx, first, operand(ctx, second, 0));
    }
    std::optional<Norm> norm = may_have_weight ? as_norm(ctx, first, false) : std::nullopt;
    if (norm && !second.depends_on.samples) {
      norm->weight = second;
      return norm;
    }
  }
  return std::nullopt;
}

std::optional<Proxy> decomposed_layer_norm(NodeContext& ctx, const Proxy& result) {
  std::optional<Norm> norm = as_norm(ctx, result, true);
  Proxy bias = scalar(0);
  for (size_t i = 0; !norm && is_from(result, "Add") && i < 2; ++i) {
    bias = operand(ctx, result, 1 - i);
    norm = bias.depends_on.samples ? std::nullopt : as_norm(ctx, operand(ctx, result, i), true);
  }
  if (!norm || norm->x.shape != result.shape) {
    return std::nullopt;
  }
  return layer_norm(ctx, norm->x, norm->first_axis, norm->epsilon, norm->weight, bias);
}

// ---- Attention

// scale * q @ keys + bias
struct Scores {
  Proxy q;
  Proxy keys;
  double scale = 1;
  Proxy bias = scalar(0);
};

WithScalar without_factor(const NodeContext& ctx, const Proxy& x) {
  if (is_from(x, "Div") && uniform(operand(ctx, x, 1)) && operand(ctx, x, 0).shape == x.shape) {
    return {operand(ctx, x, 0), 1 / *uniform(operand(ctx, x, 1))};
  }
  return with_scalar(ctx, x, "Mul").value_or(WithScalar{x, 1});
}

std::optional<Scores> as_scores(NodeContext& ctx, const Proxy& x, int depth) {
  if (is_from(x, "MatMul")) {
    const WithScalar q = without_factor(ctx, operand(ctx, x, 0));
    const WithScalar keys = without_factor(ctx, operand(ctx, x, 1));
    return Scores{q.other, keys.other, q.value * keys.value};
  }
  if (depth == 0 || x.producer == nullptr) {
    return std::nullopt;
  }
  std::optional<Scores> scores;
  if (const WithScalar scaled = without_factor(ctx, x); scaled.other.producer != x.producer) {
    if ((scores = as_scores(ctx, scaled.other, depth - 1))) {
      scores->scale *= scaled.value;
      scores->bias = ctx.scale(scores->bias, scaled.value);
    }
  }
  for (size_t i = 0; !scores && is_from(x, "Add") && i < 2; ++i) {
    const Proxy& bias = operand(ctx, x, 1 - i);
    if (!bias.depends_on.weights && (scores = as_scores(ctx, operand(ctx, x, i), depth - 1))) {
      scores->bias = ctx.add(scores->bias, bias);
    }
  }
  // masked_fill. With a mask from the data a query might keep no key, and then a bias differs.
  for (size_t i = 1; !scores && is_from(x, "Where") && operand(ctx, x, 0).constant && i < 3; ++i) {
    const bool hides = uniform(operand(ctx, x, 3 - i)).value_or(0) <= masked_score;
    if (hides && (scores = as_scores(ctx, operand(ctx, x, i), depth - 1))) {
      const Proxy& chooses_first = operand(ctx, x, 0);
      const Proxy is_hidden = i == 1 ? ctx.is_zero(chooses_first) : chooses_first;
      scores->bias = ctx.add(scores->bias, ctx.keep_where(scalar(-INFINITY), is_hidden));
    }
  }
  return scores;
}

// Where(IsNaN(x), 0, x), which PyTorch adds for queries that a Boolean mask leaves no key.
bool is_guard(const NodeContext& ctx, const Proxy& x) {
  if (!is_from(x, "Where")) {
    return false;
  }
  const Proxy& test = operand(ctx, x, 0);
  return test.producer != nullptr && test.producer->op == "IsNaN" &&
         is_same(operand(ctx, test, 0), operand(ctx, x, 2));
}

std::optional<Proxy> decomposed_attention(NodeContext& ctx, const Proxy& result) {
  if (!is_from(result, "MatMul")) {
    return std::nullopt;
  }
  const Proxy& weights = operand(ctx, result, 0);
  // A Dropout that drops nothing passes on its input, producer included.
  const bool drops = is_from(weights, "Dropout");
  const Proxy& first = drops ? operand(ctx, weights, 0) : weights;
  const bool is_guarded = is_guard(ctx, first);
  const Proxy& probabilities = is_guarded ? operand(ctx, first, 2) : first;
  if (!is_from(probabilities, "Softmax")) {
    return std::nullopt;
  }
  const bool is_last = softmax_axis(probabilities) == probabilities.rank() - 1;
  const std::optional<Scores> scores = as_scores(ctx, operand(ctx, probabilities, 0), 5);
  const Proxy& v = operand(ctx, result, 1);
  const int rank = probabilities.rank();
  if (!is_last || !scores || rank < 3 || scores->q.rank() != rank || scores->keys.rank() != rank ||
      v.rank() != rank || (is_guarded && !scores->bias.constant)) {
    return std::nullopt;
  }
  const DropoutMask dropout = drops ? dropout_mask(ctx, *weights.producer) : DropoutMask{};
  // With three axes the first holds samples and heads, which only a dropout mask tells apart.
  const int64_t heads =
      drops && weights.shape[0] % dropout.shape[0] == 0 ? weights.shape[0] / dropout.shape[0] : 1;
  const auto with_head_axis = [&](const Proxy& x) {
    if (rank != 3 || x.rank() != 3) {
      return x;
    }
    const int64_t own = x.shape[0] == 1 ? 1 : heads;
    return ctx.reshape(x, {x.shape[0] / own, own, x.shape[1], x.shape[2]});
  };
  const std::optional<Proxy> y =
      fused_attention(ctx, with_head_axis(scores->q), with_head_axis(movedim(scores->keys, -1, -2)),
                      with_head_axis(v), scores->scale, with_head_axis(scores->bias), dropout);
  return y && y->size() == result.size() ? std::optional(ctx.reshape(*y, result.shape))
                                         : std::nullopt;
}

}  // namespace

std::optional<Proxy> fuse_pattern(NodeContext& ctx, const Proxy& result) {
  for (const auto pattern :
       {activation, log_of_probability, decomposed_layer_norm, decomposed_attention}) {
    if (std::optional<Proxy> faster =
            result.producer == ctx.node ? pattern(ctx, result) : std::nullopt) {
      return faster;
    }
  }
  return std::nullopt;
}

}  // namespace lockstep::importing
