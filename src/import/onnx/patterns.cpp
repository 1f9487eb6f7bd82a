// Finds formulas that exporters or authors spell out, and that have a kernel of their own. Each is
// looked for from its last node back. The nodes that it makes idle are dropped at the end.

#include <algorithm>
#include <cmath>

#include "import/onnx/call.hpp"

namespace lockstep::importing {
namespace {

bool is_from(const Term& x, const char* op) {
  return x.maker != nullptr && x.maker->op == op && x.known == nullptr && x.kind == Kind::real;
}

const Term& operand(const Call& call, const Term& x, size_t i) {
  return call.input_of(*x.maker, i);
}

struct WithNumber {
  Term term;
  double number;
};

// x as `op` of a term and a number, in either order.
std::optional<WithNumber> with_number(const Call& call, const Term& x, const char* op) {
  for (size_t i = 0; is_from(x, op) && i < 2; ++i) {
    const std::optional<double> only = uniform(operand(call, x, 1 - i));
    if (only && operand(call, x, i).shape == x.shape) {
      return WithNumber{operand(call, x, i), *only};
    }
  }
  return std::nullopt;
}

// ---- Activations. They have too many spellings to list, so a formula is tried on some numbers.

constexpr int deepest_formula = 9;

// Its value where `source` is `at`; NaN if it is no smooth function of that alone.
double value_at(const Call& call, const Term& x, const Term& source, double at, int depth) {
  if (const std::optional<double> only = uniform(x); only || is_same(x, source)) {
    return only.value_or(at);
  }
  if (depth == 0 || x.maker == nullptr || x.kind != Kind::real) {
    return NAN;
  }
  const auto input = [&](size_t i) {
    return value_at(call, operand(call, x, i), source, at, depth - 1);
  };
  const std::string& op = x.maker->op;
  if (op == "Add" || op == "Mul" || op == "Div" || op == "Pow") {
    const double a = input(0);
    const double b = std::isnan(a) ? a : input(1);
    if (std::isnan(b)) {
      return b;
    }
    return op == "Add" ? a + b : op == "Mul" ? a * b : op == "Div" ? a / b : std::pow(a, b);
  }
  if (op == "Erf" || op == "Tanh" || op == "Sigmoid") {
    const double a = input(0);
    return op == "Erf" ? std::erf(a) : op == "Tanh" ? std::tanh(a) : 1 / (1 + std::exp(-a));
  }
  return NAN;
}

// The input of an activation is one of the factors of its last product.
void add_factors(const Call& call, const Term& x, int depth, std::vector<Term>& factors) {
  for (size_t i = 0; depth > 0 && (is_from(x, "Mul") || is_from(x, "Div")) && i < 2; ++i) {
    factors.push_back(operand(call, x, i));
    add_factors(call, operand(call, x, i), depth - 1, factors);
  }
}

std::optional<Term> activation(Call& call, const Term& result) {
  std::vector<Term> sources;
  add_factors(call, result, 2, sources);
  for (const Term& source : sources) {
    const auto is_it = [&](auto function) {
      return std::ranges::all_of(
          std::vector{1.3, -0.4, 0.1, 0.7, -1.1, 2.2, -2.7, 4.0, -5.0, 30.0}, [&](double at) {
            const double error = value_at(call, result, source, at, deepest_formula) - function(at);
            return std::abs(error) <= 2e-7 * std::abs(at);
          });
    };
    if (source.known || source.shape != result.shape) {
      continue;
    }
    if (is_it(Gelu{})) {
      return call.map(Gelu{}, source);
    }
    if (is_it(TanhGelu{})) {
      return call.map(TanhGelu{}, source);
    }
    if (is_it(Silu{})) {
      return call.map(Silu{}, source);
    }
  }
  return std::nullopt;
}

// ---- Logarithms of probabilities, as in BCE. A sigmoid rounds to 1 from 17 on, and to 0 below
// -87, so the logarithm must come from the logit.

// The whole result of `op` that x is a view of, as after squeeze() or [:, 0].
const Term* viewed_result(const Call& call, const Term& x, const char* op) {
  for (const auto& [name, term] : call.terms) {
    if (term.base == x.base && is_from(term, op)) {
      return &term;
    }
  }
  return nullptr;
}

// The same places of another result, which lies in memory as the one that x is a view of.
Term same_view(const Term& x, const Term& other) {
  return {.shape = x.shape, .strides = x.strides, .offset = x.offset, .base = other.base};
}

int softmax_axis(const Term& shares) {
  const auto axis = shares.maker->attributes.find("axis");
  const bool is_given = axis != shares.maker->attributes.end();
  return shares.axis(is_given ? static_cast<int64_t>(axis->second.array.values[0]) : -1);
}

// p, if x is -p.
std::optional<Term> as_negated(const Call& call, const Term& x) {
  if (is_from(x, "Neg")) {
    return operand(call, x, 0);
  }
  const std::optional<WithNumber> product = with_number(call, x, "Mul");
  return product && product->number == -1 ? std::optional(product->term) : std::nullopt;
}

// p, if x is 1 - p.
std::optional<Term> as_complement(const Call& call, const Term& x) {
  if (is_from(x, "Sub") && uniform(operand(call, x, 0)) == 1.0) {
    return operand(call, x, 1);
  }
  const std::optional<WithNumber> sum = with_number(call, x, "Add");
  return sum && sum->number == 1 ? as_negated(call, sum->term) : std::nullopt;
}

// log(p) with a sign of -1, and log(1 - p) with a sign of 1.
std::optional<Term> log_of_sigmoid(Call& call, const Term& p, double sign) {
  const Term* sigmoid = viewed_result(call, p, "Sigmoid");
  if (sigmoid == nullptr) {
    return std::nullopt;
  }
  const Term logits = call.scale(operand(call, *sigmoid, 0), sign);
  return same_view(p, call.scale(call.map(Softplus{}, logits), -1));
}

std::optional<Term> log_of_probability(Call& call, const Term& result) {
  const bool adds_one = is_from(result, "Log1p");
  if (!adds_one && !is_from(result, "Log")) {
    return std::nullopt;
  }
  const Term& x = operand(call, result, 0);
  if (const std::optional<Term> p = adds_one ? as_negated(call, x) : as_complement(call, x)) {
    return p->shape == x.shape ? log_of_sigmoid(call, *p, 1) : std::nullopt;
  }
  if (adds_one) {
    return std::nullopt;
  }
  if (const Term* shares = viewed_result(call, x, "Softmax")) {
    return same_view(x, softmax(call, operand(call, *shares, 0), softmax_axis(*shares), true));
  }
  return log_of_sigmoid(call, x, -1);
}

// ---- Layer norm

struct Norm {
  Term x;
  int first_axis = 0;
  double epsilon = 0;
  Term weight = number(1);
};

// The first axis that x is a mean over, if it is one over all from there on, which it keeps.
std::optional<int> first_axis_of_mean(const Call& call, const Term& x) {
  if (!is_from(x, "ReduceMean") || operand(call, x, 0).rank() != x.rank()) {
    return std::nullopt;
  }
  const Shape& full = operand(call, x, 0).shape;
  const auto first = static_cast<int>(std::ranges::mismatch(x.shape, full).in1 - x.shape.begin());
  const bool is_trailing = x.shape == with_ones_at(full, axes_from(first, x.rank()));
  return is_trailing && first < x.rank() ? std::optional(first) : std::nullopt;
}

// x - mean(x)
std::optional<Norm> as_centred(const Call& call, const Term& x) {
  if (!is_from(x, "Sub")) {
    return std::nullopt;
  }
  const Term& mean = operand(call, x, 1);
  const std::optional<int> first = first_axis_of_mean(call, mean);
  if (!first || !is_same(operand(call, mean, 0), operand(call, x, 0))) {
    return std::nullopt;
  }
  return Norm{operand(call, x, 0), *first};
}

// centred / sqrt(mean(centred^2) + epsilon)
std::optional<Norm> as_standardised(const Call& call, const Term& centred, const Term& deviation) {
  std::optional<Norm> norm = as_centred(call, centred);
  if (!norm || !is_from(deviation, "Sqrt")) {
    return std::nullopt;
  }
  const std::optional<WithNumber> variance = with_number(call, operand(call, deviation, 0), "Add");
  if (!variance || first_axis_of_mean(call, variance->term) != norm->first_axis) {
    return std::nullopt;
  }
  const Term& squares = operand(call, variance->term, 0);
  const bool is_square =
      (is_from(squares, "Pow") && uniform(operand(call, squares, 1)) == 2.0) ||
      (is_from(squares, "Mul") && is_same(operand(call, squares, 0), operand(call, squares, 1)));
  const std::optional<Norm> again =
      is_square ? as_centred(call, operand(call, squares, 0)) : std::nullopt;
  if (!again || !is_same(again->x, norm->x) || again->first_axis != norm->first_axis) {
    return std::nullopt;
  }
  norm->epsilon = variance->number;
  return norm;
}

std::optional<Norm> as_norm(const Call& call, const Term& x, bool may_have_gain) {
  if (is_from(x, "Div")) {
    return as_standardised(call, operand(call, x, 0), operand(call, x, 1));
  }
  for (size_t i = 0; is_from(x, "Mul") && i < 2; ++i) {
    const Term& first = operand(call, x, i);
    const Term& second = operand(call, x, 1 - i);
    if (is_from(second, "Reciprocal")) {
      return as_standardised(call, first, operand(call, second, 0));
    }
    std::optional<Norm> norm = may_have_gain ? as_norm(call, first, false) : std::nullopt;
    if (norm && !second.lineage.samples) {
      norm->weight = second;
      return norm;
    }
  }
  return std::nullopt;
}

std::optional<Term> spelt_layer_norm(Call& call, const Term& result) {
  std::optional<Norm> norm = as_norm(call, result, true);
  Term bias = number(0);
  for (size_t i = 0; !norm && is_from(result, "Add") && i < 2; ++i) {
    bias = operand(call, result, 1 - i);
    norm = bias.lineage.samples ? std::nullopt : as_norm(call, operand(call, result, i), true);
  }
  if (!norm || norm->x.shape != result.shape) {
    return std::nullopt;
  }
  return layer_norm(call, norm->x, norm->first_axis, norm->epsilon, norm->weight, bias);
}

// ---- Attention

// scale * q @ keys + bias
struct Scores {
  Term q;
  Term keys;
  double scale = 1;
  Term bias = number(0);
};

WithNumber without_factor(const Call& call, const Term& x) {
  if (is_from(x, "Div") && uniform(operand(call, x, 1)) && operand(call, x, 0).shape == x.shape) {
    return {operand(call, x, 0), 1 / *uniform(operand(call, x, 1))};
  }
  return with_number(call, x, "Mul").value_or(WithNumber{x, 1});
}

std::optional<Scores> as_scores(Call& call, const Term& x, int depth) {
  if (is_from(x, "MatMul")) {
    const WithNumber q = without_factor(call, operand(call, x, 0));
    const WithNumber keys = without_factor(call, operand(call, x, 1));
    return Scores{q.term, keys.term, q.number * keys.number};
  }
  if (depth == 0 || x.maker == nullptr) {
    return std::nullopt;
  }
  std::optional<Scores> scores;
  if (const WithNumber scaled = without_factor(call, x); scaled.term.maker != x.maker) {
    if ((scores = as_scores(call, scaled.term, depth - 1))) {
      scores->scale *= scaled.number;
      scores->bias = call.scale(scores->bias, scaled.number);
    }
  }
  for (size_t i = 0; !scores && is_from(x, "Add") && i < 2; ++i) {
    const Term& bias = operand(call, x, 1 - i);
    if (!bias.lineage.weights && (scores = as_scores(call, operand(call, x, i), depth - 1))) {
      scores->bias = call.add(scores->bias, bias);
    }
  }
  // masked_fill. With a mask from the data a query might keep no key, and then a bias differs.
  for (size_t i = 1; !scores && is_from(x, "Where") && operand(call, x, 0).known && i < 3; ++i) {
    const bool hides = uniform(operand(call, x, 3 - i)).value_or(0) <= hidden_score;
    if (hides && (scores = as_scores(call, operand(call, x, i), depth - 1))) {
      const Term& chooses_first = operand(call, x, 0);
      const Term is_hidden = i == 1 ? call.is_zero(chooses_first) : chooses_first;
      scores->bias = call.add(scores->bias, call.keep(number(-INFINITY), is_hidden));
    }
  }
  return scores;
}

// Where(IsNaN(x), 0, x), which PyTorch adds for queries that a Boolean mask leaves no key.
bool is_guard(const Call& call, const Term& x) {
  if (!is_from(x, "Where")) {
    return false;
  }
  const Term& test = operand(call, x, 0);
  return test.maker != nullptr && test.maker->op == "IsNaN" &&
         is_same(operand(call, test, 0), operand(call, x, 2));
}

std::optional<Term> spelt_attention(Call& call, const Term& result) {
  if (!is_from(result, "MatMul")) {
    return std::nullopt;
  }
  const Term& first = operand(call, result, 0);
  const bool is_guarded = is_guard(call, first);
  const Term& shares = is_guarded ? operand(call, first, 2) : first;
  if (!is_from(shares, "Softmax")) {
    return std::nullopt;
  }
  const bool is_last = softmax_axis(shares) == shares.rank() - 1;
  const std::optional<Scores> scores = as_scores(call, operand(call, shares, 0), 5);
  const Term& v = operand(call, result, 1);
  const int rank = shares.rank();
  if (!is_last || !scores || rank < 3 || scores->q.rank() != rank || scores->keys.rank() != rank ||
      v.rank() != rank || (is_guarded && !scores->bias.known)) {
    return std::nullopt;
  }
  const auto with_head_axis = [&](const Term& x) {
    return rank == 3 && x.rank() == 3 ? call.unsqueeze(x, 1) : x;
  };
  const std::optional<Term> y =
      fused_attention(call, with_head_axis(scores->q), with_head_axis(moved(scores->keys, -1, -2)),
                      with_head_axis(v), scores->scale, with_head_axis(scores->bias));
  return y && y->size() == result.size() ? std::optional(call.reshape(*y, result.shape))
                                         : std::nullopt;
}

}  // namespace

std::optional<Term> recognised(Call& call, const Term& result) {
  for (const auto pattern : {activation, log_of_probability, spelt_layer_norm, spelt_attention}) {
    if (std::optional<Term> faster =
            result.maker == call.node ? pattern(call, result) : std::nullopt) {
      return faster;
    }
  }
  return std::nullopt;
}

}  // namespace lockstep::importing
