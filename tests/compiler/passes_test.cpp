#include "lockstep/compiler/passes.hpp"

#include <algorithm>
#include <boost/test/unit_test.hpp>

#include "lockstep/backend/checks/op_checks.hpp"
#include "lockstep/core/text.hpp"

using namespace lockstep;

namespace {

bool overlap(const Operand& a, const Operand& b) {
  return a.region == b.region && a.offset < b.offset + b.bytes() && b.offset < a.offset + a.bytes();
}

std::string op_names(const Schedule& schedule) {
  std::vector<std::string> names;
  for (const Instruction& instruction : schedule.instructions) {
    names.push_back(op_name(instruction.op));
  }
  return join(names, " ");
}

}  // namespace

BOOST_AUTO_TEST_SUITE(compiler)

BOOST_AUTO_TEST_CASE(operands_are_aligned_and_outputs_overlap_nothing) {
  for (const OpCase& op_case : op_cases()) {
    const Schedule schedule = lower(op_case.graph, {assign_strides});
    for (const Instruction& instruction : schedule.instructions) {
      std::vector<Operand> others = instruction.inputs;
      for (const Operand& output : instruction.outputs) {
        BOOST_CHECK_EQUAL(output.offset % alignment_bytes, 0);
        BOOST_CHECK_LE(output.offset + output.bytes(), schedule.arena_bytes);
        BOOST_CHECK(std::none_of(others.begin(), others.end(),
                                 [&](const Operand& other) { return overlap(output, other); }));
        others.push_back(output);
      }
    }
  }
}

BOOST_AUTO_TEST_CASE(a_chain_of_ops_needs_two_values_of_memory) {
  Graph graph;
  ValueId value = graph.add_input({1024}, DType::f32);
  for (int i = 0; i < 10; ++i) {
    value = graph.apply(Elementwise{Relu{}}, {value}, "relu");
  }
  graph.outputs = {value};
  BOOST_CHECK_EQUAL(lower(graph, {assign_strides}).arena_bytes, 2 * 4096);
}

BOOST_AUTO_TEST_CASE(a_relu_after_a_batch_norm_costs_no_pass) {
  OpCaseBuilder builder("fusion");
  const ValueId y = builder.apply(
      BatchNorm{}, {builder.input({4, 3}), builder.parameter({3}), builder.parameter({3})});
  const Schedule schedule = lower(builder.finish(builder.checked(Elementwise{Relu{}}, {y})).graph,
                                  {fuse_norm_relu, assign_strides});
  for (const Instruction& instruction : schedule.instructions) {
    BOOST_CHECK(!std::holds_alternative<Elementwise>(instruction.op));
  }
}

BOOST_AUTO_TEST_CASE(a_view_is_copied_only_for_a_reader_that_needs_it_dense) {
  const auto lowered = [](ValueId (*formula)(Builder&, ValueId)) {
    Graph graph;
    Builder builder(graph);
    graph.outputs = {formula(builder, graph.add_input({2, 3, 4, 5}, DType::f32))};
    return op_names(lower(graph, {assign_strides}));
  };
  BOOST_CHECK_EQUAL(lowered([](Builder& b, ValueId x) {
                      return b.map(Exp{}, b.slice(b.transpose(x, {3, 1, 2, 0}), 0, 4, 3, -2));
                    }),
                    "exp");
  BOOST_CHECK_EQUAL(lowered([](Builder& b, ValueId x) {
                      return b.apply(Softmax{}, {b.slice(b.transpose(x, {3, 1, 2, 0}), 0, 1, 3)});
                    }),
                    "copy softmax");
  // Channels-last maps with their channels moved last are row-major as they lie.
  BOOST_CHECK_EQUAL(
      lowered([](Builder& b, ValueId x) {
        return b.apply(Softmax{}, {b.transpose(b.apply(MaxPool{}, {x}), {0, 2, 3, 1})});
      }),
      "copy max_pool softmax");
}

BOOST_AUTO_TEST_CASE(an_output_takes_one_epilogue_and_no_parameter_is_lost) {
  Graph graph;
  Builder builder(graph);
  const ValueId gradient =
      builder.reshape(builder.sum(graph.add_input({6, 4}, DType::f32), 0, 1), {4});
  builder.add_node(AddGradient{0, 0}, {gradient});
  builder.add_node(AddGradient{1, 64}, {gradient});
  builder.add_node(AddGradient{2, 128}, {builder.slice(gradient, 0, 0, 2)});
  const Schedule schedule = lower(graph, {assign_strides, fuse_epilogues});
  BOOST_REQUIRE_EQUAL(op_names(schedule), "sum add_gradient add_gradient");
  for (int i = 0; i < 3; ++i) {
    BOOST_CHECK(accumulated_parameters(schedule.instructions[i]) == std::vector{i});
  }
}

BOOST_AUTO_TEST_SUITE_END()
