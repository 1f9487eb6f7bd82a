#include <algorithm>
#include <boost/test/unit_test.hpp>
#include <cmath>
#include <map>

#include "backend/cpu/program.hpp"
#include "lockstep/backend/checks/op_checks.hpp"
#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/core/random.hpp"

using namespace lockstep;

namespace {

struct ConvFixture {
  World world;
  std::unique_ptr<Device> device = make_cpu_device(world, 1);
  RandomSequence random = RandomSequence(5);

  int64_t between(int64_t least, int64_t most) { return least + random.below(most - least + 1); }

  void check_conv(const Conv& op, const Shape& x, int64_t filters) const {
    const Shape weights = {filters, x[1] / op.groups, op.window.rows.size, op.window.columns.size};
    OpCaseBuilder builder(shape_text(x) + " with " + shape_text(weights));
    const ValueId y = builder.checked(op, {builder.input(x), builder.parameter(weights)});
    BOOST_CHECK_EQUAL(check_op(*device, builder.finish(y)), "");
  }

  std::vector<Tensor> run(Program& program, const OpCase& op_case) const {
    std::vector<Tensor> outputs;
    const GrainJob job = {&program, &op_case.grain, &outputs};
    device->begin(op_case.constants);
    device->run({&job, 1});
    device->finish();
    return outputs;
  }

  std::vector<Tensor> run(const OpCase& op_case) const {
    device->load(op_case.spec, op_case.state);
    return run(*device->compile(op_case.graph), op_case);
  }
};

ValueId add_norm(OpCaseBuilder& builder, ValueId x, int64_t channels) {
  return builder.apply(BatchNorm{},
                       {x, builder.parameter({channels}), builder.parameter({channels})});
}

OpCase norm_relu6_and_pool(const Shape& shape) {
  OpCaseBuilder builder("pooled");
  ValueId y = builder.map(Clip{0, 6}, add_norm(builder, builder.input(shape), shape[1]));
  y = builder.apply(MaxPool{{{2, 2}, {2, 2}}}, {y});
  return builder.finish(builder.checked(Elementwise{Scale{2}}, {y}));
}

// How often each op stands in the schedule.
std::map<std::string, int> count_ops(const Graph& graph) {
  std::map<std::string, int> counts;
  for (const Instruction& instruction : lower(graph, cpu::passes_for({})).instructions) {
    ++counts[op_name(instruction.op)];
  }
  return counts;
}

}  // namespace

BOOST_FIXTURE_TEST_SUITE(cpu_conv, ConvFixture)

BOOST_AUTO_TEST_CASE(random_windows_and_groups_match_the_reference) {
  const auto slide = [&] {
    return WindowDim{between(1, 4), between(1, 3), between(0, 3), between(1, 2)};
  };
  for (int trial = 0; trial < 60; ++trial) {
    const int64_t groups = trial % 3 == 0 ? 1 : between(2, trial % 3 == 1 ? 3 : 70);
    const auto channels = [&] { return groups * (trial % 3 == 2 ? 1 : between(1, 17)); };
    check_conv({{slide(), slide()}, groups},
               {between(1, 3), channels(), between(7, 11), between(7, 11)}, channels());
  }
}

BOOST_AUTO_TEST_CASE(random_3x3_convolutions_match_the_reference) {
  for (int trial = 0; trial < 12; ++trial) {
    check_conv({{{3, 1, between(0, 3)}, {3, 1, between(0, 2)}}},
               {between(1, 2), between(16, 35), between(5, 12), between(5, 12)}, between(16, 35));
  }
  for (int trial = 0; trial < 40; ++trial) {
    const int64_t channels = between(1, 40);
    check_conv({{{3, between(1, 2), 1}, {3, between(1, 2), 1}}, channels},
               {between(1, 3), channels, between(1, 6), between(1, 6)}, channels);
  }
}

BOOST_AUTO_TEST_CASE(convolutions_of_several_blocks_match_the_reference) {
  const WindowDim same = {3, 1, 1};
  check_conv({{same, same}}, {3, 16, 23, 22}, 16);
  check_conv({{same, same}}, {1, 70, 7, 8}, 67);
  check_conv({{{3, 2, 1}, {3, 2, 1}}}, {3, 32, 13, 12}, 20);
  check_conv({}, {3, 130, 10, 9}, 270);
}

BOOST_AUTO_TEST_CASE(frozen_weights_are_packed_again_when_the_state_is_replaced) {
  OpCaseBuilder builder("frozen");
  OpCase op_case = builder.finish(builder.input({1, 1, 1, 1}));
  Graph& graph = op_case.graph;
  op_case.spec.add_buffer("weight", {1, 1, 1, 1});
  op_case.state.buffers.assign(op_case.spec.buffer_floats, 2);
  const ValueId weight = graph.add_weights({1, 1, 1, 1}, Region::buffers, 0);
  graph.outputs = {graph.apply(Conv{}, {graph.inputs[0], weight}, "conv")};
  op_case.grain.inputs[0].as<float>()[0] = 5;

  device->load(op_case.spec, op_case.state);
  const auto program = device->compile(graph);
  BOOST_CHECK_EQUAL(run(*program, op_case)[0].as<float>()[0], 10);
  op_case.state.buffers[0] = 3;
  device->replace(op_case.state);
  BOOST_CHECK_EQUAL(run(*program, op_case)[0].as<float>()[0], 15);
}

BOOST_AUTO_TEST_CASE(a_small_variance_survives_a_large_mean) {
  OpCaseBuilder builder("offset");
  const ValueId x = builder.input({4, 1, 100, 100});
  OpCase op_case = builder.finish(
      builder.checked(BatchNorm{}, {x, builder.parameter({1}), builder.parameter({1})}));
  const std::span<float> values = op_case.grain.inputs[0].as<float>();
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = 10000 + static_cast<float>(i % 5) / 8;
  }
  const std::vector<Tensor> outputs = run(op_case);
  BOOST_CHECK_EQUAL(outputs[1].as<float>()[0], 10000.25F);
  BOOST_CHECK_CLOSE(outputs[2].as<float>()[0], 2.0 / 64, 1e-4);
}

BOOST_AUTO_TEST_CASE(a_fused_pool_gives_a_tie_to_the_first) {
  OpCase op_case = norm_relu6_and_pool({2, 9, 6, 6});
  for (float& value : op_case.grain.inputs[0].as<float>()) {
    value = std::round(value);
  }
  BOOST_CHECK_EQUAL(check_op(*device, op_case), "");
}

BOOST_AUTO_TEST_CASE(a_nan_passes_through_a_fused_norm) {
  for (int tap = 0; tap < 4; ++tap) {
    OpCase op_case = norm_relu6_and_pool({1, 1, 2, 2});
    op_case.grain.inputs[0].as<float>()[tap] = NAN;
    const std::vector<Tensor> outputs = run(op_case);
    for (const int output : {0, 1, 2}) {  // y, dx and dgain; dbias does not depend on x
      BOOST_CHECK(std::isnan(outputs[output].as<float>()[0]));
    }
  }
}

BOOST_AUTO_TEST_CASE(a_relu6_and_a_pool_cost_no_pass) {
  const auto counts = count_ops(norm_relu6_and_pool({2, 3, 4, 4}).graph);
  for (const Op& op : {Op(Elementwise{Clip{}}), Op(Elementwise{Clip{}, {}, true}), Op(MaxPool{}),
                       Op(MaxPoolGrad{})}) {
    BOOST_CHECK(!counts.contains(op_name(op)));
  }
}

BOOST_AUTO_TEST_CASE(residuals_and_an_average_pool_cost_no_pass) {
  OpCaseBuilder builder("residuals");
  ValueId x = builder.apply(Conv{}, {builder.input({2, 1, 4, 4}), builder.parameter({3, 1, 1, 1})});
  for (int block = 0; block < 3; ++block) {
    x = builder.apply(Elementwise{Relu{}}, {builder.map(Add{}, add_norm(builder, x, 3), x)});
  }
  const auto counts = count_ops(builder.finish(builder.checked(Sum{2, 4}, {x})).graph);
  for (const Op& op : {Op(Elementwise{Relu{}}), Op(Elementwise{ReluGrad{}})}) {
    BOOST_CHECK(!counts.contains(op_name(op)));
  }
  BOOST_CHECK_EQUAL(counts.at("add"), 1);   // of the two gradients of the first block's input
  BOOST_CHECK_EQUAL(counts.at("copy"), 1);  // the broadcast of the average's gradient
}

BOOST_AUTO_TEST_SUITE_END()
