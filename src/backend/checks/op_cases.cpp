// The cases of the op suite. Sizes are odd on purpose, to leave a remainder after every vector.

#include "lockstep/backend/checks/op_checks.hpp"

#include <utility>

#include "lockstep/core/format.hpp"

namespace lockstep {
namespace {

void add_matmuls(Cases& cases) {
  for (const auto& [m, k, n] : {std::array<int64_t, 3>{5, 7, 3}, {1, 1, 1}, {33, 70, 18}}) {
    for (const MatMul op : {MatMul{}, {true, false}, {false, true}, {true, true}}) {
      OpCaseBuilder builder(fmt::format("matmul {}x{}x{} {}{}", m, k, n, op.transpose_a ? 'T' : 'N',
                                        op.transpose_b ? 'T' : 'N'));
      const ValueId a = builder.input(op.transpose_a ? Shape{k, m} : Shape{m, k});
      const ValueId b = builder.parameter(op.transpose_b ? Shape{n, k} : Shape{k, n});
      cases.push_back(builder.finish(builder.checked(op, {a, b})));
    }
  }
  for (const MatMul op : {MatMul{}, {true, true}}) {
    OpCaseBuilder builder(op.transpose_a ? "matmul of transposed stacks" : "matmul of stacks");
    const ValueId a = builder.input(op.transpose_a ? Shape{2, 3, 7, 5} : Shape{2, 3, 5, 7});
    const ValueId b = builder.input(op.transpose_b ? Shape{2, 3, 9, 7} : Shape{2, 3, 7, 9});
    cases.push_back(builder.finish(builder.checked(op, {a, b})));
  }
  OpCaseBuilder builder("matmul and bias");
  const ValueId product =
      builder.apply(MatMul{false, true}, {builder.input({13, 21}), builder.parameter({35, 21})});
  cases.push_back(
      builder.finish(builder.checked(Elementwise{Add{}}, {product, builder.parameter({35})})));
}

void add_losses(Cases& cases) {
  for (const auto& [classes, smoothing] : {std::pair(3, 0.0F), {10, 0.1F}, {301, 0.0F}}) {
    OpCaseBuilder builder(fmt::format("cross_entropy of {}, smoothing {}", classes, smoothing));
    const ValueId logits = builder.map(Scale{8}, builder.input({11, classes}));
    const ValueId labels = builder.labels(11, classes);
    const ValueId loss = builder.checked(CrossEntropy{smoothing}, {logits, labels});
    builder.checked(AddTotal{loss_total}, {loss});
    builder.checked(LossSeed{{11}}, {});
    cases.push_back(builder.finish(loss));
  }
}

void add_copies(Cases& cases) {
  const auto add = [&](const std::string& name, ValueId (*compose)(Builder&, ValueId)) {
    OpCaseBuilder builder(name);
    const ValueId y = compose(builder, builder.input({3, 6, 5, 8}));
    cases.push_back(builder.finish(builder.checked(Reshape{builder.shape(y)}, {y})));
  };
  add("transpose", [](Builder& c, ValueId x) { return c.transpose(x, {0, 3, 2, 1}); });
  add("transpose of rows", [](Builder& c, ValueId x) { return c.transpose(x, {0, 2, 1, 3}); });
  add("slice", [](Builder& c, ValueId x) { return c.slice(x, 1, 1, 3, 2); });
  add("flip", [](Builder& c, ValueId x) { return c.slice(x, 3, 6, 7, -1); });
  add("slice of a transposition, times a flip", [](Builder& c, ValueId x) {
    const ValueId part = c.slice(c.transpose(x, {0, 3, 2, 1}), 1, 1, 6);
    return c.multiply(part, c.slice(part, 3, 5, 6, -1));
  });
  add("unaligned slices, added",
      [](Builder& c, ValueId x) { return c.add(c.slice(x, 3, 1, 4), c.slice(x, 3, 4, 4)); });
  add("feature maps, viewed as they lie", [](Builder& c, ValueId x) {
    return c.apply(Softmax{}, {c.transpose(c.apply(MaxPool{}, {x}), {0, 2, 3, 1})});
  });
  add("view across the axes of feature maps", [](Builder& c, ValueId x) {
    return c.apply(View{{4, 50}, {170, 3}, 7}, {c.apply(MaxPool{}, {x})});
  });
  add("pad", [](Builder& c, ValueId x) { return c.pad(x, 2, 1, 2); });
  add("concat", [](Builder& c, ValueId x) { return c.concat({x, c.slice(x, 3, 0, 3), x}, 3); });
  add("concat of feature maps", [](Builder& c, ValueId x) {
    const ValueId pooled = c.apply(MaxPool{{{3, 1, 1}, {3, 1, 1}}}, {x});
    return c.concat({pooled, c.scale(pooled, 2), x}, 1);
  });
  add("a literal, and a factor by the step", [](Builder& c, ValueId x) {
    const ValueId factor = c.apply(Scheduled{3, {2, 7, 8}, {0, 0.5F, 9}}, {});
    return c.multiply(c.multiply(x, factor), c.literal({5, 1}, {1, 2, 3, 4, 5}));
  });
}

void add_gathers(Cases& cases) {
  for (const int64_t width : {1, 12, 37}) {
    OpCaseBuilder builder(fmt::format("gather of rows of {}", width));
    const ValueId draws = builder.shift(builder.scale(builder.input({4, 9}), 5), 5);
    const ValueId indices = builder.checked(Elementwise{Cast{DType::i32}}, {draws});
    builder.checked(Elementwise{Cast{DType::f32}}, {builder.transpose(indices, {1, 0})});
    cases.push_back(
        builder.finish(builder.checked(Gather{}, {builder.parameter({11, width}), indices})));
  }
}

// With 36 updates for 11 rows, most rows get several and some get none.
void add_scatters(Cases& cases) {
  for (const int64_t width : {1, 12}) {
    OpCaseBuilder builder(fmt::format("scatter_add to rows of {}", width));
    const std::vector<ValueId> operands = {builder.parameter({11, width}),
                                           builder.integers({4, 9}, DType::i32, 1, 10),
                                           builder.input({4, 9, width})};
    cases.push_back(builder.finish(builder.checked(ScatterAdd{}, operands)));
  }
}

void add_statistics(Cases& cases) {
  for (const StatsScope scope : {StatsScope::centre, StatsScope::whole}) {
    OpCaseBuilder builder(scope == StatsScope::centre ? "statistics of centres"
                                                      : "statistics of whole maps");
    const ValueId x = builder.input({3, 5, 4, 7});
    const ValueId y = builder.apply(Conv{}, {x, builder.parameter({6, 5, 1, 1})});
    const ValueId weight = builder.parameter({6});
    const ValueId bias = builder.parameter({6});
    const std::vector<ValueId> norm = builder.add_node(BatchNorm{}, {y, weight, bias});
    const std::vector<ValueId> observed[] = {
        {x}, {y}, {y, weight, bias, norm[1], norm[2]}, {builder.input({9, 2, 70})}};
    for (const std::vector<ValueId>& operands : observed) {
      // The large count widens the tolerance, so the other three are also checked alone.
      const ValueId summary = builder.checked(ActivationStats{}, operands);
      builder.checked(View{{3}, {1}}, {summary});
    }
    builder.checked(AddTotal{loss_total, 3}, {builder.input({5, 3})});
    cases.push_back(builder.finish(builder.checked(Elementwise{Relu{}}, {norm[0]})));
    cases.back().constants.stats = scope;
  }
}

void add_sums(Cases& cases) {
  for (const Sum op : {Sum{0, 1}, {1, 2}, {1, 3}, {0, 3}}) {
    OpCaseBuilder builder(fmt::format("sum over axes {} to {}", op.first_axis, op.end_axis - 1));
    cases.push_back(builder.finish(builder.checked(op, {builder.input({6, 37, 19})})));
  }
}

// A value with two uses, an addition across both memory formats, and a reshape that needs a copy.
void add_mixed_formats(Cases& cases) {
  OpCaseBuilder builder("dropout and a residual, flattened");
  const Shape shape = {3, 18, 5, 7};
  const ValueId x = builder.input(shape);
  const ValueId y = builder.apply(Conv{}, {x, builder.parameter({18, 18, 1, 1})});
  const ValueId mask = builder.checked(DropoutMask{shape, 0.3F, 99}, {});
  const ValueId sum = builder.apply(Elementwise{Add{}}, {builder.map(Multiply{}, y, mask), x});
  cases.push_back(builder.finish(builder.checked(Reshape{{3, 18 * 5 * 7}}, {sum})));
}

// Sizes that are whole vectors, or that split a sum among a GPU's blocks, take other kernels.
void add_wide_and_long(Cases& cases) {
  for (const int64_t channels : {40, 33}) {
    OpCaseBuilder builder(fmt::format("a long block of {} channels", channels));
    const Shape shape = {2, channels, 9, 10};
    ValueId y = builder.checked(BatchNorm{}, {builder.input(shape), builder.parameter({channels}),
                                              builder.parameter({channels})});
    y = builder.map(Multiply{}, y, builder.checked(DropoutMask{shape, 0.5F, 7}, {}));
    y = builder.checked(Elementwise{Add{}}, {y, builder.parameter({channels, 1, 1})});
    y = builder.apply(Reshape{{180, channels}}, {y});
    cases.push_back(
        builder.finish(builder.checked(Elementwise{Add{}}, {y, builder.parameter({channels})})));
  }
}

}  // namespace

std::vector<OpCase> op_cases() {
  Cases cases;
  add_matmuls(cases);
  add_conv_cases(cases);
  add_image_cases(cases);
  add_row_cases(cases);
  add_losses(cases);
  add_elementwise_cases(cases);
  add_copies(cases);
  add_gathers(cases);
  add_scatters(cases);
  add_order_cases(cases);
  add_statistics(cases);
  add_sums(cases);
  add_mixed_formats(cases);
  add_wide_and_long(cases);
  add_epilogue_cases(cases);
  return cases;
}

}  // namespace lockstep
