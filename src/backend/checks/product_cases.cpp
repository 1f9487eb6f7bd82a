// Cases for the epilogues of matrix products, and for sums that a library splits.

#include <algorithm>

#include "lockstep/backend/checks/op_checks.hpp"
#include "lockstep/core/format.hpp"
#include "lockstep/core/random.hpp"

namespace lockstep {
namespace {

// Only an fp32 bias is fused. A Sum gives one, whichever leaves in_half_precision() rounds.
ValueId fp32_bias(OpCaseBuilder& builder, int64_t columns) {
  return builder.reshape(builder.sum(builder.parameter({1, columns}), 0, 1), {columns});
}

// An MLP, and beside it a GELU whose input nothing else reads, as in evaluation.
OpCase gelu_mlp_case(int64_t hidden, bool has_bias, bool transposed) {
  OpCaseBuilder builder(fmt::format("tanh_gelu between products of {}{}{}", hidden,
                                    has_bias ? ", with biases" : "",
                                    transposed ? ", transposed" : ""));
  const auto linear = [&](ValueId x, int64_t outputs) {
    const int64_t inputs = builder.shape(x).back();
    const Shape weights = transposed ? Shape{outputs, inputs} : Shape{inputs, outputs};
    const ValueId bias = has_bias ? fp32_bias(builder, outputs) : no_value;
    const ValueId y = builder.times_matrix(x, builder.parameter(weights), transposed);
    return has_bias ? builder.add(y, bias) : y;
  };
  const ValueId x = builder.input({2, 5, 8});
  builder.checked(Elementwise{TanhGelu{}}, {linear(x, hidden)});
  const ValueId y = linear(builder.map(TanhGelu{}, linear(x, hidden)), 8);
  return builder.finish(builder.checked(Reshape{{10, 8}}, {y}));
}

}  // namespace

void add_epilogue_cases(Cases& cases) {
  cases.push_back(gelu_mlp_case(24, true, false));
  cases.push_back(gelu_mlp_case(16, true, true));
  cases.push_back(gelu_mlp_case(16, false, false));
  cases.push_back(gelu_mlp_case(11, true, false));  // cuBLASLt cannot store these GELU inputs
}

// Every weight is 1 / 16, so each hidden value is 1 and each of their gradients is `unit`.
OpCase sums_of_ones(int64_t terms) {
  constexpr int64_t width = 16;
  constexpr float unit = 0x1p-8F;  // keeps the sums in the range of the default quantum
  OpCaseBuilder builder(fmt::format("matmul that sums {} ones", terms));
  ValueId y = builder.input({terms, width});
  y = builder.times_matrix(y, builder.parameter({width, width}));
  y = builder.add(y, builder.parameter({width}));
  OpCase op_case = builder.finish(builder.times_matrix(y, builder.parameter({width, width})));
  std::ranges::fill(op_case.grain.inputs[0].as<float>(), 1.0F);
  std::ranges::fill(op_case.grain.inputs[1].as<float>(), unit);
  for (const TensorSpec& parameter : op_case.spec.parameters) {
    std::fill_n(op_case.state.parameters.begin() + parameter.offset, parameter.size(),
                parameter.shape.size() == 2 ? 1.0F / width : 0.0F);
  }
  // Tolerances are relative, so an output that should be 0 has none.
  Builder differences(op_case.graph, op_case.name);
  for (const auto& [leaf, gradient] : op_case.gradients) {
    if (op_case.graph.values[leaf].region == Region::parameters) {
      const ValueId count = differences.scale(gradient, 1 / unit);
      op_case.graph.outputs.push_back(differences.shift(count, -static_cast<double>(terms)));
    }
  }
  return op_case;
}

// The fault needs a length just above a multiple of the split count times the stage size.
void add_sums_of_ones(Cases& cases) {
  for (const int64_t terms : {385, 513, 769, 1025, 11528}) {
    cases.push_back(sums_of_ones(terms));
  }
  RandomSequence random(66);
  for (int trial = 0; trial < 4; ++trial) {
    const int64_t splits = 2 + random.below(11);
    const int64_t stages = 1 + random.below(4);
    cases.push_back(sums_of_ones(splits * stages * 64 + 1 + random.below(splits - 1)));
  }
}

}  // namespace lockstep
