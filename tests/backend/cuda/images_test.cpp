// The lookup of bytes and the fused batch norms through the double.

#include <algorithm>
#include <boost/test/unit_test.hpp>
#include <cmath>

#include "lockstep/backend/checks/op_checks.hpp"
#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/backend/cuda/cuda.hpp"
#include "lockstep/core/format.hpp"
#include "lockstep/core/random.hpp"

using namespace lockstep;

namespace {

struct FusedBesideUnfused {
  World world;
  std::unique_ptr<Device> fused = make_cuda_device(world, {});
  std::unique_ptr<Device> unfused = make_cuda_device(world, {.paths = {.norms = false}});
};

Schedule schedule_on(Device& device, const OpCase& op_case) {
  device.load(op_case.spec, op_case.state);
  return device.compile(op_case.graph)->schedule();
}

int64_t count_ops(const Schedule& schedule, const std::string& name) {
  return std::ranges::count_if(schedule.instructions, [&](const Instruction& instruction) {
    return op_name(instruction.op) == name;
  });
}

ValueId maps_in(OpCaseBuilder& builder, const Shape& shape, DType dtype) {
  builder.graph.autocast_dtype = dtype;
  return builder.map(Cast{dtype}, builder.input(shape));
}

ValueId norm_of(OpCaseBuilder& builder, ValueId x) {
  const int64_t channels = builder.shape(x)[1];
  return builder.apply(BatchNorm{},
                       {x, builder.parameter({channels}), builder.parameter({channels})});
}

// The convolution gives y a gradient in y's own type, as in a network.
OpCase finish_with_conv(OpCaseBuilder& builder, ValueId y) {
  builder.checked(Elementwise{Copy{}}, {y});
  const ValueId weights = builder.parameter({8, builder.shape(y)[1], 1, 1});
  return builder.finish(builder.apply(Conv{}, {y, weights}));
}

OpCase stem_case(const Shape& shape, const WindowDim& pool, bool relu, DType dtype) {
  OpCaseBuilder builder(fmt::format("a pool of {}, padded by {}, on {} {}", pool.size, pool.padding,
                                    shape_text(shape), dtype_name(dtype)));
  ValueId y = norm_of(builder, maps_in(builder, shape, dtype));
  y = builder.apply(MaxPool{{pool, pool}}, {relu ? builder.map(Relu{}, y) : y});
  return finish_with_conv(builder, y);
}

OpCase masked_block_case(const Shape& shape, const ElementwiseFunction& relu, DType dtype) {
  OpCaseBuilder builder(fmt::format("a residual on {} {}", shape_text(shape), dtype_name(dtype)));
  const ValueId residual = maps_in(builder, shape, dtype);
  const ValueId sum =
      builder.map(Add{}, norm_of(builder, maps_in(builder, shape, dtype)), residual);
  return finish_with_conv(builder, builder.map(relu, sum));
}

Shape random_maps(RandomSequence& random) {
  const int64_t channels = random.below(3) == 0 ? 1 + random.below(70) : 8 + 8 * random.below(10);
  return {1 + random.below(3), channels, 3 + random.below(7), 3 + random.below(7)};
}

constexpr DType map_types[] = {DType::f32, DType::bf16, DType::f16};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(cuda_images, FusedBesideUnfused)

BOOST_AUTO_TEST_CASE(one_kernel_takes_bytes_to_the_first_convolutions_type_and_format) {
  OpCaseBuilder builder("bytes");
  const ValueId bytes = builder.integers({2, 3, 4, 4}, DType::u8, 0, 256);
  const ValueId table = builder.literal({3, 256}, std::vector<float>(size_t{3} * 256, 1));
  const ValueId x = builder.apply(Lookup{}, {bytes, table});
  OpCase op_case = builder.finish(builder.checked(Conv{}, {x, builder.parameter({8, 3, 1, 1})}));
  op_case.graph.autocast_dtype = DType::bf16;
  const Schedule schedule = schedule_on(*fused, op_case);
  const Instruction& lookup = schedule.instructions.at(1);
  BOOST_REQUIRE_EQUAL(op_name(lookup.op), "lookup");
  BOOST_CHECK(lookup.outputs[0].dtype == DType::bf16);
  BOOST_CHECK(lookup.outputs[0].format() == MemoryFormat::channels_last);
  BOOST_CHECK_EQUAL(schedule.instructions.at(2).inputs[0].base, lookup.outputs[0].base);
  BOOST_CHECK_EQUAL(op_name(schedule.instructions[2].op), "conv");
}

BOOST_AUTO_TEST_CASE(the_stems_pool_is_inside_its_norm_unless_that_is_switched_off) {
  const OpCase op_case = stem_case({2, 16, 8, 8}, {3, 2, 1}, true, DType::bf16);
  for (const char* name : {"relu", "relu_grad", "max_pool", "max_pool_grad"}) {
    BOOST_CHECK_EQUAL(count_ops(schedule_on(*fused, op_case), name), 0);
    BOOST_CHECK_EQUAL(count_ops(schedule_on(*unfused, op_case), name), 1);
  }
}

BOOST_AUTO_TEST_CASE(a_residuals_relu_leaves_one_bit_for_each_element) {
  const OpCase op_case = masked_block_case({2, 16, 3, 5}, Relu{}, DType::bf16);
  const Schedule schedule = schedule_on(*fused, op_case);
  BOOST_REQUIRE_EQUAL(count_ops(schedule, "batch_norm_grad"), 1);
  for (const Instruction& instruction : schedule.instructions) {
    if (is_one_of<BatchNormGrad>(instruction.op)) {
      BOOST_CHECK_EQUAL(instruction.inputs.at(6).bytes(), 2 * 16 * 3 * 5 / 8);
    }
  }
  BOOST_CHECK_EQUAL(count_ops(schedule, "relu_grad"), 0);
  BOOST_CHECK_EQUAL(count_ops(schedule_on(*unfused, op_case), "relu_grad"), 1);
}

BOOST_AUTO_TEST_CASE(the_unfused_ops_match_the_reference) {
  Cases cases;
  add_image_cases(cases);
  for (const OpCase& op_case : cases) {
    BOOST_CHECK_EQUAL(check_op(*unfused, op_case), "");
  }
}

// In 16 bits the rounding makes ties, which must fall as they do in a separate pool.
BOOST_AUTO_TEST_CASE(random_fused_pools_match_the_unfused_ops) {
  RandomSequence random(13);
  for (int trial = 0; trial < 24; ++trial) {
    const Shape shape = random_maps(random);
    const WindowDim pool = {2 + random.below(2), 2, random.below(2)};
    const OpCase op_case = stem_case(shape, pool, random.below(3) > 0, map_types[trial % 3]);
    BOOST_CHECK_EQUAL(count_ops(schedule_on(*fused, op_case), "max_pool"), 0);
    BOOST_CHECK_EQUAL(check_against_peer(*fused, *unfused, op_case), "");
  }
}

BOOST_AUTO_TEST_CASE(random_masked_residuals_match_the_cpu) {
  const std::unique_ptr<Device> cpu = make_cpu_device(world, 1);
  RandomSequence random(14);
  for (int trial = 0; trial < 18; ++trial) {
    const ElementwiseFunction relu =
        trial % 2 == 0 ? ElementwiseFunction(Relu{}) : ElementwiseFunction(Clip{0, 0.75F});
    const OpCase op_case = masked_block_case(random_maps(random), relu, map_types[trial % 3]);
    BOOST_CHECK_EQUAL(check_against_peer(*fused, *cpu, op_case), "");
  }
}

BOOST_AUTO_TEST_CASE(a_nan_reaches_its_channels_results_and_gradient_and_no_others) {
  const Shape shape = {1, 8, 4, 4};
  for (OpCase op_case : {stem_case(shape, {3, 2, 1}, true, DType::bf16),
                         masked_block_case(shape, Relu{}, DType::bf16)}) {
    // The norm's input comes just before the seed, and the NaN goes into its first channel.
    op_case.grain.inputs.end()[-2].as<float>()[5] = NAN;
    fused->load(op_case.spec, op_case.state);
    const std::unique_ptr<Program> program = fused->compile(op_case.graph);
    std::vector<Tensor> outputs;
    const GrainJob job = {program.get(), &op_case.grain, &outputs};
    fused->begin(op_case.constants);
    fused->run({&job, 1});
    BOOST_CHECK(std::isnan(fused->finish().largest.at(0)));
    const std::span<const float> y = outputs.at(0).as<float>();
    for (size_t i = 0; i < y.size(); ++i) {
      BOOST_CHECK_EQUAL(std::isnan(y[i]), i < y.size() / 8);
    }
  }
}

BOOST_AUTO_TEST_SUITE_END()
