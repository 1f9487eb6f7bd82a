// Matrix products.

#include <algorithm>

#include "import/onnx/call.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::importing {
namespace {

Term gemm(Call& call) {
  const auto factor = [&](size_t i, const std::string& turned) {
    const Term& x = call.input(i);
    return call.whole(turned, 0) != 0 && x.rank() > 1 ? moved(x, -1, -2) : x;
  };
  const Term y =
      call.scale(call.product(factor(0, "transA"), factor(1, "transB")), call.real("alpha", 1));
  const double beta = call.real("beta", 1);
  return beta == 0 ? y : call.add(y, call.scale(call.input_or(2, 0), beta));
}

// ---- Einsum. The axes under an ellipsis get digits, counted from the last.

struct Lettered {
  Term term;
  std::string letters;

  bool has(char letter) const { return letters.find(letter) != std::string::npos; }
};

std::string without_ellipsis(std::string letters, int64_t axes) {
  if (const size_t at = letters.find("..."); at != std::string::npos) {
    letters.replace(at, 3, std::string("76543210").substr(8 - std::clamp<int64_t>(axes, 0, 8)));
  }
  return letters;
}

// A view with these axes. A repeated letter takes the diagonal, and a missing one has extent 1.
Term arranged(const Lettered& x, const std::string& letters) {
  Shape shape(letters.size(), 1);
  Numbers strides(letters.size());
  for (size_t axis = 0; axis < x.letters.size(); ++axis) {
    const size_t place = letters.find(x.letters[axis]);
    if (x.letters.find(x.letters[axis]) != axis && shape[place] != x.term.shape[axis]) {
      refuse("it takes the diagonal of unequal axes");
    }
    shape[place] = x.term.shape[axis];
    strides[place] += x.term.strides[axis];
  }
  return view(x.term, shape, strides, x.term.offset);
}

std::string letters_where(const std::string& letters, const std::function<bool(char)>& holds) {
  std::string chosen;
  for (const char letter : letters) {
    if (chosen.find(letter) == std::string::npos && holds(letter)) {
      chosen += letter;
    }
  }
  return chosen;
}

Lettered summed_but(Call& call, const Lettered& x, const std::string& needed) {
  const auto stays = [&](char letter) { return needed.find(letter) != std::string::npos; };
  const std::string kept = letters_where(x.letters, stays);
  const Term y = arranged(x, kept + letters_where(x.letters, std::not_fn(stays)));
  const Term total = call.sum(y, axes_from(static_cast<int>(kept.size()), y.rank()));
  return {call.reshape(total, {y.shape.begin(), y.shape.begin() + std::ssize(kept)}), kept};
}

Lettered contracted(Call& call, Lettered a, Lettered b, const std::string& needed) {
  a = summed_but(call, a, needed + b.letters);
  b = summed_but(call, b, needed + a.letters);
  const auto stays = [&](char letter) { return needed.find(letter) != std::string::npos; };
  const std::string stack = letters_where(a.letters, [&](char x) { return b.has(x) && stays(x); });
  const std::string inner = letters_where(a.letters, std::not_fn(stays));
  const std::string rows = letters_where(a.letters, [&](char x) { return !b.has(x); });
  const std::string columns = letters_where(b.letters, [&](char x) { return !a.has(x); });
  const auto matrices = [&](const Lettered& x, const std::string& first,
                            const std::string& second) {
    const Term y = arranged(x, stack + first + second);
    const auto split = y.shape.end() - std::ssize(second);
    Shape shape(y.shape.begin(), split - std::ssize(first));
    shape.push_back(element_count({split - std::ssize(first), split}));
    shape.push_back(element_count({split, y.shape.end()}));
    return call.reshape(y, shape);
  };
  const Term left = matrices(a, rows, inner);
  const Term y = call.product(left, matrices(b, inner, columns));
  Shape shape(y.shape.begin(), y.shape.end() - 2);
  for (const char letter : rows + columns) {
    const Lettered& owner = a.has(letter) ? a : b;
    shape.push_back(owner.term.shape[owner.letters.find(letter)]);
  }
  return {call.reshape(y, shape), stack + rows + columns};
}

Term einsum(Call& call) {
  std::string equation =
      call.has_attribute("equation") ? call.node->attributes.at("equation").text : "";
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  std::vector<std::string> parts = split(equation.substr(0, arrow), ',');
  parts.resize(std::max<size_t>(parts.size(), 1));
  const auto require = [&](bool holds) {
    if (!holds) {
      refuse("its equation '{:.99}' does not fit its inputs", valid_utf8(equation));
    }
  };
  require(parts.size() == call.node->inputs.size() && parts.size() <= 16);
  std::vector<Lettered> factors;
  std::string all;
  for (const Term& x : call.inputs()) {
    const std::string& part = parts[factors.size()];
    factors.push_back({x, without_ellipsis(part, x.rank() + 3 - std::ssize(part))});
    require(std::ssize(factors.back().letters) == x.rank());
    all += factors.back().letters;
  }
  std::ranges::sort(all);
  const auto is_hidden = [](char letter) { return letter >= '0' && letter <= '7'; };
  const std::string once = letters_where(
      all, [&](char letter) { return !is_hidden(letter) && std::ranges::count(all, letter) == 1; });
  const std::string result =
      without_ellipsis(arrow == std::string::npos ? "..." + once : equation.substr(arrow + 2),
                       std::ssize(letters_where(all, is_hidden)));
  require(result ==
          letters_where(result, [&](char x) { return all.find(x) != std::string::npos; }));

  Lettered y = factors[0];
  for (size_t i = 1; i < factors.size(); ++i) {
    std::string needed = result;
    for (size_t later = i + 1; later < factors.size(); ++later) {
      needed += factors[later].letters;
    }
    y = contracted(call, y, factors[i], needed);
  }
  return arranged(summed_but(call, y, result), result);
}

}  // namespace

void add_product_rules(Rules& rules) {
  rules.add("MatMul", 2, [](Call& call) { return call.product(call.input(0), call.input(1)); });
  rules.add("Gemm", 3, gemm);
  rules.add("Einsum", all_inputs, einsum);
}

}  // namespace lockstep::importing
