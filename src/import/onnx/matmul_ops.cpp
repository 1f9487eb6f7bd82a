// Matrix products.

#include <algorithm>

#include "import/onnx/node_context.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::importing {
namespace {

Proxy gemm(NodeContext& ctx) {
  const auto factor = [&](size_t i, const std::string& transposes) {
    const Proxy& x = ctx.input(i);
    return ctx.get_int(transposes, 0) != 0 && x.rank() > 1 ? movedim(x, -1, -2) : x;
  };
  const Proxy y = ctx.multiply(ctx.matmul(factor(0, "transA"), factor(1, "transB")),
                               scalar(ctx.get_float("alpha", 1)));
  const double beta = ctx.get_float("beta", 1);
  const Proxy bias = ctx.multiply(ctx.input_or(2, 0), scalar(beta));
  return ctx.cast(beta == 0 ? y : ctx.add(y, bias), ctx.input(0).dtype);
}

// ---- Einsum. The axes under an ellipsis get digits, counted from the last.

struct EinsumOperand {
  Proxy tensor;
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
Proxy arranged(const EinsumOperand& x, const std::string& letters) {
  Shape shape(letters.size(), 1);
  Strides strides(letters.size());
  for (size_t axis = 0; axis < x.letters.size(); ++axis) {
    const size_t position = letters.find(x.letters[axis]);
    if (x.letters.find(x.letters[axis]) != axis && shape[position] != x.tensor.shape[axis]) {
      refuse("it takes the diagonal of unequal axes");
    }
    shape[position] = x.tensor.shape[axis];
    strides[position] += x.tensor.strides[axis];
  }
  return view(x.tensor, shape, strides, x.tensor.first);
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

EinsumOperand sum_except(NodeContext& ctx, const EinsumOperand& x, const std::string& needed) {
  const auto stays = [&](char letter) { return needed.find(letter) != std::string::npos; };
  const std::string kept = letters_where(x.letters, stays);
  const Proxy y = arranged(x, kept + letters_where(x.letters, std::not_fn(stays)));
  const Proxy total = ctx.sum(y, axes_from(static_cast<int>(kept.size()), y.rank()));
  return {ctx.reshape(total, {y.shape.begin(), y.shape.begin() + std::ssize(kept)}), kept};
}

EinsumOperand contracted(NodeContext& ctx, EinsumOperand a, EinsumOperand b,
                         const std::string& needed) {
  a = sum_except(ctx, a, needed + b.letters);
  b = sum_except(ctx, b, needed + a.letters);
  const auto stays = [&](char letter) { return needed.find(letter) != std::string::npos; };
  const std::string stack = letters_where(a.letters, [&](char x) { return b.has(x) && stays(x); });
  const std::string inner = letters_where(a.letters, std::not_fn(stays));
  const std::string rows = letters_where(a.letters, [&](char x) { return !b.has(x); });
  const std::string columns = letters_where(b.letters, [&](char x) { return !a.has(x); });
  const auto matrices = [&](const EinsumOperand& x, const std::string& first,
                            const std::string& second) {
    const Proxy y = arranged(x, stack + first + second);
    const auto split = y.shape.end() - std::ssize(second);
    Shape shape(y.shape.begin(), split - std::ssize(first));
    shape.push_back(element_count({split - std::ssize(first), split}));
    shape.push_back(element_count({split, y.shape.end()}));
    return ctx.reshape(y, shape);
  };
  const Proxy left = matrices(a, rows, inner);
  const Proxy y = ctx.matmul(left, matrices(b, inner, columns));
  Shape shape(y.shape.begin(), y.shape.end() - 2);
  for (const char letter : rows + columns) {
    const EinsumOperand& owner = a.has(letter) ? a : b;
    shape.push_back(owner.tensor.shape[owner.letters.find(letter)]);
  }
  return {ctx.reshape(y, shape), stack + rows + columns};
}

Proxy einsum(NodeContext& ctx) {
  std::string equation =
      ctx.has_attribute("equation") ? ctx.node->attributes.at("equation").text : "";
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  std::vector<std::string> parts = split(equation.substr(0, arrow), ',');
  parts.resize(std::max<size_t>(parts.size(), 1));
  const auto require = [&](bool holds) {
    if (!holds) {
      refuse("its equation '{:.99}' does not fit its inputs", valid_utf8(equation));
    }
  };
  require(parts.size() == ctx.node->inputs.size() && parts.size() <= 16);
  std::vector<EinsumOperand> factors;
  std::string all;
  for (const Proxy& x : ctx.inputs()) {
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

  EinsumOperand y = factors[0];
  for (size_t i = 1; i < factors.size(); ++i) {
    std::string needed = result;
    for (size_t later = i + 1; later < factors.size(); ++later) {
      needed += factors[later].letters;
    }
    y = contracted(ctx, y, factors[i], needed);
  }
  return arranged(sum_except(ctx, y, result), result);
}

}  // namespace

Converters matmul_converters() {
  return {
      {"MatMul", {2, [](NodeContext& ctx) { return ctx.matmul(ctx.input(0), ctx.input(1)); }}},
      {"Gemm", {3, gemm}},
      {"Einsum", {all_inputs, einsum}},
  };
}

}  // namespace lockstep::importing
