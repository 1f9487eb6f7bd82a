#include <boost/test/unit_test.hpp>
#include <cmath>

#include "lockstep/backend/checks/op_checks.hpp"
#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/core/random.hpp"
#include "support/random_graphs.hpp"

using namespace lockstep;

namespace {

struct Cpu {
  World world;
  std::unique_ptr<Device> device = make_cpu_device(world, 2);
};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(cpu_ops, Cpu)

BOOST_AUTO_TEST_CASE(every_op_matches_the_float64_reference_and_repeats) {
  for (const OpCase& op_case : op_cases()) {
    BOOST_CHECK_EQUAL(check_op(*device, op_case), "");
  }
}

BOOST_AUTO_TEST_CASE(random_convolution_blocks_match_the_reference) {
  RandomSequence random(2);
  const auto slide = [&] {
    const int64_t size = 1 + random.below(3);
    return WindowDim{size, 1 + random.below(2), random.below(size / 2 + 1)};
  };
  for (int trial = 0; trial < 20; ++trial) {
    OpCaseBuilder builder("random block " + std::to_string(trial));
    const Conv conv = {{slide(), slide()}};
    const Shape x = {2 + random.below(3), 2 + random.below(20), 7 + random.below(4), 8};
    const int64_t filters = 1 + random.below(40);
    const Shape weights = {filters, x[1], conv.window.rows.size, conv.window.columns.size};
    ValueId y = builder.apply(conv, {builder.input(x), builder.parameter(weights)});
    y = builder.apply(BatchNorm{}, {y, builder.parameter({filters}), builder.parameter({filters})});
    y = builder.checked(MaxPool{{slide(), slide()}}, {builder.map(Relu{}, y)});
    BOOST_CHECK_EQUAL(check_op(*device, builder.finish(y)), "");
  }
}

BOOST_AUTO_TEST_CASE(a_nan_passes_through_relu_and_every_tap_of_a_pool) {
  for (int tap = 0; tap < 4; ++tap) {
    OpCaseBuilder builder("nan");
    const ValueId x = builder.map(Relu{}, builder.input({1, 1, 2, 2}));
    OpCase op_case = builder.finish(builder.checked(MaxPool{{{2, 2}, {2, 2}}}, {x}));
    op_case.grain.inputs[0].as<float>()[tap] = NAN;

    device->load(op_case.spec, op_case.state);
    const auto program = device->compile(op_case.graph);
    std::vector<Tensor> outputs;
    const GrainJob job = {program.get(), &op_case.grain, &outputs};
    device->begin({});
    device->run({&job, 1});
    BOOST_CHECK(std::isnan(outputs[0].as<float>()[0]));
  }
}

BOOST_AUTO_TEST_CASE(random_chains_of_views_match_the_reference) {
  for (int seed = 0; seed < 150; ++seed) {
    BOOST_CHECK_EQUAL(check_op(*device, test::random_view_chain(seed)), "");
  }
}

BOOST_AUTO_TEST_CASE(a_view_of_six_axes_broadcasts_into_seven) {
  OpCaseBuilder builder("seven axes");
  const ValueId view = builder.transpose(builder.input({2, 3, 2, 3, 2, 3}), {5, 4, 3, 2, 1, 0});
  const ValueId y =
      builder.checked(Elementwise{Add{}}, {view, builder.input({2, 1, 1, 1, 1, 1, 1})});
  BOOST_CHECK_EQUAL(check_op(*device, builder.finish(y)), "");
}

BOOST_AUTO_TEST_SUITE_END()
