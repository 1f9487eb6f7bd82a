// Reduce, Scan, Sort and Scatter, and the sources that captured graphs use.

#include "lockstep/backend/checks/op_checks.hpp"
#include "lockstep/core/format.hpp"

namespace lockstep {
namespace {

// Few distinct values, so that there are ties. Half precision holds them, and their sums, exactly.
ValueId tied_values(OpCaseBuilder& builder, const Shape& shape, DType dtype) {
  if (dtype == DType::f32) {
    return builder.cast(builder.integers(shape, DType::i32, -3, 4), dtype);
  }
  return builder.integers(shape, dtype, dtype == DType::boolean ? 0 : -3,
                          dtype == DType::boolean ? 2 : 4);
}

// These ops have no gradient, and a case needs one.
OpCase without_gradient(OpCaseBuilder& builder) {
  return builder.finish(builder.scale(builder.input({3}), 2));
}

void add_line_cases(Cases& cases, DType dtype) {
  OpCaseBuilder builder("reductions, scans and sorts of " + dtype_name(dtype));
  for (const Shape& shape : {Shape{3, 5, 37}, {2, 301, 1}, {5, 1, 2}}) {
    const ValueId x = tied_values(builder, shape, dtype);
    for (const Combine how : {Combine::maximum, Combine::minimum}) {
      builder.checked(Reduce{how}, {x});
      builder.checked(Scan{how}, {x});
      builder.checked(Sort{how == Combine::maximum}, {builder.reshape(x, {shape[0], -1})});
    }
    if (dtype != DType::boolean) {
      builder.checked(Scan{}, {x});
    }
    if (shape[1] <= 5) {
      builder.checked(Reduce{Combine::multiply}, {x});
      builder.checked(Scan{Combine::multiply}, {x});
    }
  }
  cases.push_back(without_gradient(builder));
}

// Some indices lie outside the table, and some rows get no update.
void add_scatter_case(Cases& cases, DType dtype) {
  OpCaseBuilder builder("scatters of " + dtype_name(dtype));
  const std::vector<ValueId> operands = {tied_values(builder, {11, 3}, dtype),
                                         builder.integers({23}, DType::i32, -1, 13),
                                         tied_values(builder, {23, 3}, dtype)};
  for (const Combine how :
       {Combine::add, Combine::multiply, Combine::maximum, Combine::minimum, Combine::replace}) {
    builder.checked(Scatter{how}, operands);
  }
  cases.push_back(without_gradient(builder));
}

}  // namespace

void add_order_cases(Cases& cases) {
  for (const DType dtype : {DType::f32, DType::i64, DType::boolean}) {
    add_line_cases(cases, dtype);
  }
  add_scatter_case(cases, DType::f32);
  add_scatter_case(cases, DType::i64);

  OpCaseBuilder builder("uniform numbers and a value of the batch");
  builder.checked(Uniform{{3, 2, 5}, 11}, {});
  builder.checked(Uniform{{7}, 11, false}, {});
  builder.checked(BatchValue{2}, {});
  cases.push_back(without_gradient(builder));
  cases.back().constants.batch_values = {1, 2, 0.75F};
}

}  // namespace lockstep
