// Convolutions through the double's cuDNN, and on the plain kernels.

#include <algorithm>
#include <boost/test/unit_test.hpp>
#include <cmath>

#include "cuda_double/double.hpp"
#include "lockstep/backend/checks/op_checks.hpp"
#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/backend/cuda/cuda.hpp"
#include "lockstep/core/random.hpp"
#include "support/helpers.hpp"

using namespace lockstep;

namespace {

struct BothConvolutions {
  World world;
  std::unique_ptr<Device> cpu = make_cpu_device(world, 1);
  std::unique_ptr<Device> fused = make_cuda_device(world, {});
  std::unique_ptr<Device> plain = make_cuda_device(world, {.paths = {.convolutions = false}});
};

OpCase convolution_case(const Conv& conv, const Shape& x, int64_t filters) {
  OpCaseBuilder builder(fmt::format("conv of {} in {} groups", shape_text(x), conv.groups));
  const Shape weights = {filters, x[1] / conv.groups, conv.window.rows.size,
                         conv.window.columns.size};
  return builder.finish(builder.checked(conv, {builder.input(x), builder.parameter(weights)}));
}

OpCase random_convolution(RandomSequence& random) {
  const auto slide = [&] {
    return WindowDim{1 + random.below(3), 1 + random.below(3), random.below(4),
                     1 + random.below(4) / 3};
  };
  const Conv conv = {{slide(), slide()}, 1 + random.below(3)};
  const int64_t channels = random.below(2) == 0 ? 4 + 4 * random.below(2) : 1 + random.below(3);
  const Shape x = {1 + random.below(2), channels * conv.groups, 5 + random.below(3),
                   5 + random.below(3)};
  return convolution_case(conv, x, conv.groups * (1 + random.below(3)));
}

int64_t library_calls_of(Device& device, const OpCase& op_case) {
  const int64_t before = cuda_double::counters().library_calls;
  BOOST_CHECK_EQUAL(check_op(device, op_case), "");
  return cuda_double::counters().library_calls - before;
}

}  // namespace

BOOST_FIXTURE_TEST_SUITE(cuda_convolutions, BothConvolutions)

BOOST_AUTO_TEST_CASE(random_shapes_are_right_on_both_paths_in_every_precision) {
  RandomSequence random(15);
  for (int trial = 0; trial < 40; ++trial) {
    const OpCase op_case = random_convolution(random);
    const OpCase half = in_half_precision(op_case, trial % 4 < 2 ? DType::bf16 : DType::f16, trial);
    for (Device* device : {fused.get(), plain.get()}) {
      BOOST_CHECK_EQUAL(check_op(*device, op_case), "");
      BOOST_CHECK_EQUAL(check_against_peer(*device, *cpu, half), "");
    }
  }
}

BOOST_AUTO_TEST_CASE(a_chunk_of_a_plain_filter_gradient_may_hold_several_rows) {
  // 135,000 weights make 8 chunks of the 9 rows.
  const OpCase op_case = convolution_case({{{3, 1, 1}, {3, 1, 1}}}, {3, 120, 3, 1}, 125);
  BOOST_CHECK_EQUAL(check_against_peer(*plain, *cpu, op_case), "");
}

BOOST_AUTO_TEST_CASE(each_pass_records_its_plan_unless_the_switch_is_off) {
  const OpCase op_case = convolution_case({{{3, 1, 1}, {3, 1, 1}}}, {2, 4, 5, 5}, 8);
  BOOST_CHECK_GT(library_calls_of(*fused, op_case), 0);
  BOOST_CHECK_EQUAL(fused->plans().size(), 3);
  for (const KernelPlan& plan : fused->plans()) {
    BOOST_CHECK_EQUAL(plan.plan, "im2col, workspace 131");
    BOOST_CHECK_EQUAL(plan.fallback, "");
  }
  BOOST_CHECK_EQUAL(library_calls_of(*plain, op_case), 0);
  BOOST_CHECK(plain->plans().empty());
}

BOOST_AUTO_TEST_CASE(a_declined_pass_takes_the_plain_kernels_and_is_never_widened) {
  OpCase op_case = convolution_case({{{3, 1, 2, 2}, {3, 1, 2, 2}}}, {2, 8, 5, 5}, 8);
  op_case.graph.autocast_dtype = DType::bf16;
  BOOST_CHECK_EQUAL(check_against_peer(*fused, *cpu, op_case), "");
  BOOST_CHECK_EQUAL(fused->plans().size(), 3);
  BOOST_CHECK_EQUAL(std::ranges::count(fused->plans(), "plain", &KernelPlan::plan), 2);
  for (const KernelPlan& plan : fused->plans()) {
    BOOST_CHECK_EQUAL(plan.fallback.empty(), plan.plan != "plain");
  }
  CHECK_CONTAINS(fused->plans()[0].problem, "bfloat16");
}

BOOST_AUTO_TEST_CASE(a_nan_reaches_the_outputs_whose_windows_hold_it) {
  OpCase op_case = convolution_case({{{2}, {2}}}, {1, 1, 3, 3}, 1);
  op_case.grain.inputs[0].as<float>()[1] = NAN;
  for (Device* device : {fused.get(), plain.get()}) {
    device->load(op_case.spec, op_case.state);
    const auto program = device->compile(op_case.graph);
    std::vector<Tensor> outputs;
    const GrainJob job = {program.get(), &op_case.grain, &outputs};
    device->begin(op_case.constants);
    device->run({&job, 1});
    device->finish();
    for (int i = 0; i < 4; ++i) {
      BOOST_CHECK_EQUAL(std::isnan(outputs[0].as<float>()[i]), i < 2);
    }
  }
}

BOOST_AUTO_TEST_SUITE_END()
