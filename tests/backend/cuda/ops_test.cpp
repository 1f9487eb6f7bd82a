// The op suite through the double, and shapes that are too large or too many for `selftest`.

#include <algorithm>
#include <array>
#include <boost/test/unit_test.hpp>
#include <cmath>

#include "lockstep/backend/checks/op_checks.hpp"
#include "lockstep/backend/cuda/cuda.hpp"
#include "lockstep/core/random.hpp"
#include "support/helpers.hpp"

using namespace lockstep;

namespace {

struct Gpu {
  World world;
  std::unique_ptr<Device> device = make_cuda_device(world, {});

  void check(OpCaseBuilder& builder, ValueId result) const {
    BOOST_CHECK_EQUAL(check_op(*device, builder.finish(result)), "");
  }
};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(cuda_ops, Gpu)

BOOST_AUTO_TEST_CASE(every_op_matches_the_float64_reference_and_repeats) {
  for (const OpCase& op_case : op_cases()) {
    BOOST_CHECK_EQUAL(check_op(*device, op_case), "");
  }
}

BOOST_AUTO_TEST_CASE(so_does_every_large_case) {
  for (const OpCase& op_case : large_op_cases()) {
    BOOST_CHECK_EQUAL(check_op(*device, op_case), "");
  }
}

BOOST_AUTO_TEST_CASE(an_index_or_label_out_of_range_gives_nan_and_touches_nothing) {
  OpCaseBuilder builder("out of range");
  const ValueId indices = builder.labels(4, 3);
  const ValueId rows = builder.checked(Gather{}, {builder.parameter({3, 3}), indices});
  builder.checked(CrossEntropy{}, {builder.input({4, 3}), indices});
  OpCase op_case = builder.finish(rows);
  std::ranges::copy(std::array{3, -1, INT32_MAX, 1}, op_case.grain.inputs[0].as<int32_t>().begin());
  device->load(op_case.spec, op_case.state);
  const auto program = device->compile(op_case.graph);
  std::vector<Tensor> outputs;
  const GrainJob job = {program.get(), &op_case.grain, &outputs};
  device->begin({});
  device->run({&job, 1});
  device->finish();
  for (int i = 0; i < 4; ++i) {
    BOOST_CHECK_EQUAL(std::isnan(outputs[0].as<float>()[3 * i]), i < 3);
    BOOST_CHECK_EQUAL(std::isnan(outputs[1].as<float>()[i]), i == 0 || i == 2);
  }
  BOOST_CHECK_EQUAL(std::ranges::count(outputs.back().as<float>(), 0.0F), 6);
}

BOOST_AUTO_TEST_CASE(sums_reach_over_many_chunks_and_tiles) {
  for (const Shape& shape :
       {Shape{1, 300001, 1}, {1, 9001, 36}, {3, 700, 133}, {2, 70, 516}, {1500, 3, 2}}) {
    OpCaseBuilder builder("sum of " + shape_text(shape));
    check(builder, builder.checked(Sum{1, 2}, {builder.input(shape)}));
  }
}

BOOST_AUTO_TEST_CASE(batch_norm_is_accurate_far_from_zero) {
  OpCaseBuilder builder("batch_norm around 1000");
  const ValueId y = builder.checked(
      BatchNorm{}, {builder.input({4000, 4}), builder.parameter({4}), builder.parameter({4})});
  OpCase op_case = builder.finish(y);
  // Pairs of 1000 + v and 1000 - v, on a grid that keeps them and so their mean exact.
  const std::span<float> x = op_case.grain.inputs[0].as<float>();
  for (size_t i = 0; i < x.size() / 2; ++i) {
    x[i] = 1000 + std::round(x[i] * 1024) / 1024;
    x[i + x.size() / 2] = 2000 - x[i];
  }
  BOOST_CHECK_EQUAL(check_op(*device, op_case), "");
}

BOOST_AUTO_TEST_CASE(random_broadcasts_match_the_reference) {
  RandomSequence random(4);
  for (int trial = 0; trial < 40; ++trial) {
    Shape full(1 + random.below(6));
    for (int64_t& extent : full) {
      extent = 2 + random.below(3);
    }
    const auto thinned = [&] {
      Shape shape = full;
      for (int64_t& extent : shape) {
        extent = random.below(3) == 0 ? 1 : extent;
      }
      return shape;
    };
    OpCaseBuilder builder("broadcast " + std::to_string(trial));
    check(builder, builder.checked(Elementwise{Multiply{}, full},
                                   {builder.input(thinned()), builder.parameter(thinned())}));
  }
}

BOOST_AUTO_TEST_CASE(random_windows_match_the_reference) {
  RandomSequence random(5);
  const auto slide = [&] {
    const int64_t size = 1 + random.below(3);
    const int64_t dilation = 1 + random.below(2);
    return WindowDim{size, 1 + random.below(3), dilation == 1 ? random.below(size / 2 + 1) : 0,
                     dilation};
  };
  for (int trial = 0; trial < 30; ++trial) {
    OpCaseBuilder builder("windows " + std::to_string(trial));
    const Conv conv = {{slide(), slide()}, 1 + random.below(2)};
    const int64_t channels = 1 + random.below(4);
    const Shape weights = {conv.groups * (1 + random.below(4)), channels, conv.window.rows.size,
                           conv.window.columns.size};
    const ValueId x = builder.input({1 + random.below(2), channels * conv.groups, 19, 18});
    const ValueId y = builder.checked(conv, {x, builder.parameter(weights)});
    check(builder, builder.checked(MaxPool{{slide(), slide()}}, {y}));
  }
}

BOOST_AUTO_TEST_CASE(of_equal_logits_the_first_is_the_prediction) {
  OpCaseBuilder builder("tied logits");
  const ValueId zeros = builder.map(Scale{0}, builder.input({3, 700}));
  OpCase op_case = builder.finish(builder.checked(CrossEntropy{}, {zeros, builder.labels(3, 700)}));
  op_case.grain.inputs[1].as<int32_t>()[0] = 0;
  op_case.grain.inputs[1].as<int32_t>()[1] = 256;
  BOOST_CHECK_EQUAL(check_op(*device, op_case), "");
}

BOOST_AUTO_TEST_CASE(tf32_is_used_only_when_asked_for) {
  const std::unique_ptr<Device> coarse = make_cuda_device(world, {.tf32 = true});
  for (const OpCase& op_case : op_cases()) {
    if (op_case.name == "matmul 33x70x18 NN" || op_case.name == "conv 3x3, many channels") {
      CHECK_CONTAINS(check_op(*coarse, op_case), "of output 0 is");
      BOOST_CHECK_EQUAL(check_op(*device, op_case), "");
    }
  }
}

BOOST_AUTO_TEST_SUITE_END()
