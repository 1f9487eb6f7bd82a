#include "backend/checks/residual_cases.hpp"

#include <cmath>

#include "lockstep/core/format.hpp"

namespace lockstep {

OpCase residual_case(const ResidualStack& stack) {
  OpCaseBuilder builder(fmt::format(
      "{}-norm residuals {}{}{}", stack.post_norm ? "post" : "pre", shape_text(stack.shape),
      stack.has_bias ? "" : ", without biases", stack.dropout > 0 ? ", with dropout" : ""));
  const Shape width = {stack.shape.back()};
  const auto norm = [&](ValueId x) {
    const ValueId weight = builder.parameter(width);
    const ValueId bias = stack.has_bias ? builder.parameter(width) : builder.constant(0, width);
    return builder.apply(LayerNorm{}, {x, weight, bias});
  };
  const auto branch = [&](ValueId x, uint64_t key) {
    constexpr int64_t hidden = 3;
    ValueId y = builder.times_matrix(x, builder.parameter({width[0], hidden}));
    y = builder.times_matrix(builder.scale(y, 1 / std::sqrt(width[0])),
                             builder.parameter({hidden, width[0]}));
    y = stack.has_bias ? builder.add(y, builder.parameter(width)) : y;
    return stack.dropout > 0
               ? builder.multiply(y,
                                  builder.apply(DropoutMask{stack.shape, stack.dropout, key}, {}))
               : y;
  };
  ValueId x = builder.input(stack.shape);
  for (const uint64_t key : {11, 12}) {
    x = stack.post_norm ? norm(builder.add(x, branch(x, key)))
                        : builder.add(x, branch(norm(x), key));
  }
  return builder.finish(builder.checked(Reshape{stack.shape}, {stack.post_norm ? x : norm(x)}));
}

void add_residual_cases(Cases& cases) {
  cases.push_back(residual_case({.shape = {2, 5, 24}}));
  cases.push_back(residual_case({.shape = {3, 2, 19}, .dropout = 0.25F}));
  cases.push_back(residual_case({.shape = {2, 3, 20}, .has_bias = false, .dropout = 0.25F}));
  cases.push_back(residual_case({.shape = {2, 5, 24}, .post_norm = true, .dropout = 0.25F}));
}

}  // namespace lockstep
