#include <algorithm>
#include <boost/mp11/algorithm.hpp>
#include <span>
#include <utility>

#include "lockstep/backend/checks/op_checks.hpp"
#include "lockstep/core/format.hpp"

namespace lockstep {
namespace {

const Shape full_shape = {3, 5, 2, 7};

// On floats within 1 of `centre`, with each input broadcast in turn.
void add_float_cases(Cases& cases, const Elementwise& op, float centre) {
  const std::pair<Shape, Shape> shapes[] = {{full_shape, full_shape},
                                            {{5, 1, 1}, full_shape},
                                            {full_shape, {7}},
                                            {{3, 1, 2, 1}, {5, 1, 7}}};
  const FunctionInfo& info = op.info();
  for (const auto& [a_shape, b_shape] : std::span(shapes, info.arity < 2 ? 2 : 4)) {
    OpCaseBuilder builder(
        fmt::format("{} of {} and {}", info.name, shape_text(a_shape), shape_text(b_shape)));
    std::vector<ValueId> operands = {builder.input(a_shape), builder.parameter(b_shape)};
    operands.resize(info.arity);
    for (ValueId& operand : operands) {
      if (centre != 0) {
        operand = builder.shift(operand, centre);
      } else if (info.arity == 1 && a_shape == full_shape) {
        operand = builder.scale(operand, 5);  // activations bend outside [-1, 1) too
      }
    }
    if (info.signature == Signature::masked) {
      operands[1] = builder.integers(b_shape, DType::boolean, 0, 2);
    }
    cases.push_back(builder.finish(builder.cast(builder.checked(op, operands), DType::f32)));
  }
}

// The i64 values are beyond what a float or an i32 holds exactly.
void add_integer_cases(Cases& cases, const Elementwise& op) {
  const FunctionInfo& info = op.info();
  OpCaseBuilder builder(fmt::format("{} of integers", info.name));
  for (const DType dtype : {DType::boolean, DType::u8, DType::i32, DType::i64}) {
    const int64_t low = dtype == DType::i64 ? int64_t{1} << 40 : (dtype == DType::i32 ? -3 : 0);
    const int64_t count = dtype == DType::boolean ? 2 : 7;
    std::vector<ValueId> operands = {
        builder.integers(full_shape, dtype, low, low + count),
        builder.integers({5, 1, 7}, info.signature == Signature::masked ? DType::boolean : dtype,
                         std::min<int64_t>(low, 0), std::min<int64_t>(low, 0) + count)};
    operands.resize(info.arity);
    builder.checked(op, operands);
  }
  cases.push_back(builder.finish(builder.scale(builder.input({3}), 2)));
}

template <class Function>
void add_function_cases(Cases& cases, const Function& function) {
  const Elementwise op = {function, full_shape};
  if constexpr (requires { Function::checked_near; }) {
    add_float_cases(cases, op, Function::checked_near);
  } else {
    add_float_cases(cases, op, 0);
  }
  if (TakesIntegers<Function>) {
    add_integer_cases(cases, op);
  }
}

void add_cases_by_dtype(Cases& cases) {
  const DType dtypes[] = {DType::boolean, DType::u8, DType::i32, DType::i64};
  for (const DType dtype : dtypes) {
    OpCaseBuilder builder("casts, copies and sums of " + dtype_name(dtype));
    const int64_t low = dtype == DType::i64 ? (int64_t{1} << 33) - 100 : 0;
    const ValueId x = builder.integers({4, 3, 5}, dtype, low, low + 200);
    for (const DType other : dtypes) {
      builder.checked(Elementwise{Cast{other}}, {x});
    }
    builder.checked(Elementwise{Cast{dtype}},
                    {builder.literal({5}, {0, 0.75F, -2.5F, 3e30F, NAN})});
    builder.checked(Reshape{{60}}, {builder.transpose(x, {2, 0, 1})});
    builder.checked(Concat{1}, {x, builder.constant(1, {4, 2, 5}, dtype),
                                builder.literal(Tensor::zeros(dtype, {4, 1, 5}))});
    builder.checked(Gather{}, {x, builder.indices(builder.integers({9}, DType::i64, -1, 5))});
    builder.checked(Sum{1, 2}, {builder.cast(x, dtype == DType::i32 ? dtype : DType::i64)});
    cases.push_back(builder.finish(builder.multiply(
        builder.input({4, 3, 5}),
        builder.cast(builder.map(Less{}, x, builder.slice(x, 2, 0, 1)), DType::f32))));
  }
}

}  // namespace

void add_elementwise_cases(Cases& cases) {
  boost::mp11::mp_for_each<ElementwiseFunction>(
      [&](auto function) { add_function_cases(cases, function); });
  add_cases_by_dtype(cases);
}

}  // namespace lockstep
