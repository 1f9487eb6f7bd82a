#include <boost/test/unit_test.hpp>
#include <cmath>
#include <numeric>
#include <set>

#include "lockstep/backend/checks/op_checks.hpp"
#include "lockstep/backend/reference/reference.hpp"
#include "lockstep/compiler/passes.hpp"
#include "lockstep/core/random.hpp"
#include "support/helpers.hpp"

using namespace lockstep;

namespace {

// The scalar whose gradients the case's backward nodes compute.
double objective(const OpCase& op_case, ReferenceValues values) {
  run_reference(op_case.graph, op_case.constants, op_case.grain.span, values);
  const std::vector<double>& result = values[op_case.result];
  return std::inner_product(result.begin(), result.end(), values[op_case.seed].begin(), 0.0);
}

}  // namespace

BOOST_AUTO_TEST_SUITE(graph)

// Along random directions, so that every element of a gradient counts in every probe.
BOOST_AUTO_TEST_CASE(every_derivative_matches_finite_differences) {
  constexpr double step = 1e-7;
  for (OpCase& op_case : op_cases()) {
    RandomSequence random(random_key(1, op_case.name));
    // A straight-through gradient is by design not its value's, but that of a sum.
    for (Node& node : op_case.graph.nodes) {
      if (op_name(node.op) == StraightThrough::info.name) {
        std::get<Elementwise>(node.op).function = Add{};
      }
    }
    ReferenceValues values = reference_leaves(op_case.graph, op_case.state, op_case.grain);
    run_reference(op_case.graph, op_case.constants, op_case.grain.span, values);
    for (const auto& [leaf, gradient] : op_case.gradients) {
      for (int probe = 0; probe < 2; ++probe) {
        ReferenceValues ahead = values;
        ReferenceValues behind = values;
        double slope = 0;
        for (size_t i = 0; i < values[leaf].size(); ++i) {
          const double direction = random.uniform(-1, 1);
          ahead[leaf][i] += step * direction;
          behind[leaf][i] -= step * direction;
          slope += direction * values[gradient][i];
        }
        const double measured = (objective(op_case, ahead) - objective(op_case, behind)) / 2 / step;
        BOOST_CHECK_MESSAGE(std::abs(measured - slope) < 1e-6 * (1 + std::abs(slope)),
                            op_case.name << ": " << slope << " against " << measured);
      }
    }
  }
}

BOOST_AUTO_TEST_CASE(the_op_cases_reach_every_op) {
  std::set<size_t> reached = {Op(Reshape{}).index(), Op(View{}).index()};
  for (const OpCase& op_case : op_cases()) {
    for (const Instruction& instruction : lower(op_case.graph, {assign_strides}).instructions) {
      reached.insert(instruction.op.index());
    }
  }
  // Running statistics show only after an update; the training tests compare them with PyTorch's.
  reached.insert(Op(AddMoments{}).index());
  BOOST_CHECK_EQUAL(reached.size(), std::variant_size_v<Op>);
}

BOOST_AUTO_TEST_CASE(gradients_that_no_leaf_needs_are_left_out) {
  Graph graph;
  const ValueId x = graph.add_input({2, 3, 4, 4}, DType::f32);
  const ValueId weights = graph.add_weights({5, 3, 1, 1}, Region::parameters, 0);
  const ValueId y = graph.apply(Conv{}, {x, weights}, "conv");
  differentiate(graph, y, graph.add_input(graph.shape(y), DType::f32), {weights},
                [](int /*leaf*/, ValueId /*gradient*/) {});
  BOOST_REQUIRE_EQUAL(graph.nodes.size(), 2);
  BOOST_CHECK_EQUAL(op_name(graph.nodes[1].op), "conv_weight_grad");
  BOOST_CHECK_EQUAL(count_flops(graph), 2 * 2.0 * (2 * 5 * 4 * 4 * 3));
}

BOOST_AUTO_TEST_CASE(a_bad_shape_is_refused_with_the_op_and_the_layer) {
  Graph graph;
  const ValueId a = graph.add_input({2, 3}, DType::f32);
  CHECK_CONTAINS(test::error_of([&] {
                   graph.apply(MatMul{}, {a, a}, "fc1");
                 }),
                 "matmul in layer fc1 needs equal inner sizes, but got 2x3 and 2x3");
}

BOOST_AUTO_TEST_CASE(an_op_refuses_integers_unless_it_takes_them) {
  Graph graph;
  Builder builder(graph, "fc1");
  const ValueId floats = graph.add_input({2, 2}, DType::f32);
  const ValueId integers = graph.add_input({2, 2}, DType::i64);
  CHECK_CONTAINS(test::error_of([&] {
                   builder.apply(MatMul{}, {floats, integers});
                 }),
                 "matmul in layer fc1 needs floats, but got 2x2 and 2x2 of int64");
  CHECK_CONTAINS(test::error_of([&] { builder.map(Exp{}, integers); }),
                 "exp in layer fc1 needs floats");
  CHECK_CONTAINS(test::error_of([&] { builder.add(floats, integers); }), "inputs of one type");
  CHECK_CONTAINS(test::error_of([&] { builder.map(KeepWhere{}, floats, floats); }), "Boolean");
  CHECK_CONTAINS(test::error_of([&] { builder.apply(Gather{}, {floats, integers}); }), "int32");
  CHECK_CONTAINS(test::error_of([&] { builder.cast(floats, DType::f64); }), "float64");
  BOOST_CHECK(builder.dtype(builder.map(Less{}, floats, floats)) == DType::boolean);
  BOOST_CHECK(builder.dtype(builder.multiply(integers, integers)) == DType::i64);
}

// The reference shares cast_to() and the functions with the kernels, so their values are pinned
// here.
BOOST_AUTO_TEST_CASE(integers_convert_and_divide_as_stated) {
  BOOST_CHECK_EQUAL(cast_to<int32_t>(-2.9F), -2);
  BOOST_CHECK_EQUAL(cast_to<int32_t>(NAN), INT32_MAX);
  BOOST_CHECK_EQUAL(cast_to<int32_t>(-3e9F), INT32_MAX);
  BOOST_CHECK_EQUAL(cast_to<int64_t>(-3e9F), -3'000'000'000);
  BOOST_CHECK_EQUAL(cast_to<int32_t>(int64_t{1} << 32 | 5), 5);
  BOOST_CHECK(cast_to<bool>(0.25F) && cast_to<bool>(NAN) && !cast_to<bool>(-0.0F));
  BOOST_CHECK_EQUAL(Divide{}(int64_t{-7}, int64_t{2}), -3);
  BOOST_CHECK_EQUAL(Divide{}(int64_t{7}, int64_t{0}), 0);
  BOOST_CHECK_EQUAL(evaluate(Add{}, INT64_MAX, int64_t{1}), INT64_MIN);
  BOOST_CHECK_EQUAL(evaluate(Multiply{}, INT64_MAX, int64_t{2}), -2);
  BOOST_CHECK_EQUAL(evaluate(Divide{}, INT64_MIN, int64_t{-1}), INT64_MIN);
  BOOST_CHECK_EQUAL(evaluate(Abs{}, INT64_MIN, int64_t{0}), INT64_MIN);
}

BOOST_AUTO_TEST_SUITE_END()
