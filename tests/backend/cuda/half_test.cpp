// Half precision through the double, and the copies of weights that it reads.

#include <algorithm>
#include <boost/test/unit_test.hpp>
#include <cmath>
#include <iterator>

#include "backend/cuda/halves.hpp"
#include "lockstep/backend/checks/op_checks.hpp"
#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/backend/cuda/cuda.hpp"
#include "lockstep/core/random.hpp"
#include "support/random_graphs.hpp"

using namespace lockstep;

namespace {

struct GpuBesideCpu {
  World world;
  std::unique_ptr<Device> cpu = make_cpu_device(world, 1);
  std::unique_ptr<Device> gpu = make_cuda_device(world, {});

  std::unique_ptr<Program> start(const OpCase& op_case) const {
    gpu->load(op_case.spec, op_case.state);
    return gpu->compile(op_case.graph);
  }

  float first_output(Program& program, const OpCase& op_case) const {
    std::vector<Tensor> outputs;
    const GrainJob job = {&program, &op_case.grain, &outputs};
    gpu->begin(op_case.constants);
    gpu->run({&job, 1});
    gpu->finish();
    return outputs.at(0).as<float>()[0];
  }
};

// A 2x2 convolution of two channels with one result: the sum of eight times x * weight.
OpCase eight_products(DType format, float x, float weight) {
  OpCaseBuilder builder("eight products");
  const std::vector<ValueId> operands = {builder.input({1, 2, 2, 2}),
                                         builder.parameter({1, 2, 2, 2})};
  OpCase op_case = builder.finish(builder.checked(Conv{{{2}, {2}}}, operands));
  op_case.graph.autocast_dtype = format;
  std::ranges::fill(op_case.grain.inputs[0].as<float>(), x);
  std::ranges::fill(op_case.grain.inputs[1].as<float>(), 1.0F);
  std::fill_n(op_case.state.parameters.begin(), 8, weight);
  return op_case;
}

}  // namespace

BOOST_FIXTURE_TEST_SUITE(cuda_half, GpuBesideCpu)

BOOST_AUTO_TEST_CASE(stored_bits_hold_what_the_cpu_rounds_to) {
  RandomSequence random(8);
  for (const DType format : {DType::bf16, DType::f16}) {
    int wrong = 0;
    for (int trial = 0; trial < 100'000; ++trial) {
      // Every other value has only a few low bits set, so that many are ties.
      const auto bits = static_cast<uint32_t>(random.below(int64_t{1} << 32));
      const auto value = same_bits<float>(trial % 2 == 0 ? bits : bits & 0xfffff000U);
      const float stored = cuda::from_bits(format, cuda::to_bits(format, value));
      wrong +=
          stored == rounded_to(format, value) || (std::isnan(value) && std::isnan(stored)) ? 0 : 1;
    }
    BOOST_CHECK_EQUAL(wrong, 0);
  }
}

BOOST_AUTO_TEST_CASE(every_op_agrees_with_the_cpu_on_narrow_and_mixed_operands) {
  std::vector<OpCase> cases = op_cases();
  std::ranges::move(large_op_cases(), std::back_inserter(cases));
  for (const OpCase& op_case : cases) {
    const auto check = [&](DType format, uint64_t seed) {
      BOOST_CHECK_EQUAL(check_against_peer(*gpu, *cpu, in_half_precision(op_case, format, seed)),
                        "");
    };
    check(DType::bf16, 2);
    check(DType::f16, 3);
    BOOST_CHECK_EQUAL(check_against_peer(*gpu, *cpu, op_case), "");
  }
}

BOOST_AUTO_TEST_CASE(overflow_underflow_and_rounding_are_real) {
  const auto result = [&](DType format, float x, float weight) {
    const OpCase op_case = eight_products(format, x, weight);
    return first_output(*start(op_case), op_case);
  };
  BOOST_CHECK_EQUAL(result(DType::f16, 128, 64), INFINITY);
  BOOST_CHECK_EQUAL(result(DType::bf16, 128, 64), 65536);
  BOOST_CHECK_EQUAL(result(DType::f16, 1, 0x1p-26F), 0);
  BOOST_CHECK_EQUAL(result(DType::bf16, 1, 0x1p-26F), 0x1p-23F);
  BOOST_CHECK_EQUAL(result(DType::f16, 1, 1 + 0x1p-9F), 8 + 0x1p-6F);
  BOOST_CHECK_EQUAL(result(DType::bf16, 1, 1 + 0x1p-9F), 8);
}

BOOST_AUTO_TEST_CASE(copies_of_weights_follow_an_update_and_a_replacement) {
  for (const DType format : {DType::f32, DType::bf16}) {
    OpCase op_case = eight_products(format, 1, 2);
    const auto program = start(op_case);
    BOOST_CHECK_EQUAL(first_output(*program, op_case), 16);
    gpu->update({{{PlainSgd{0.5F}}}});
    BOOST_CHECK_EQUAL(first_output(*program, op_case), 12);
    std::fill_n(op_case.state.parameters.begin(), 8, 3);
    gpu->replace(op_case.state);
    BOOST_CHECK_EQUAL(first_output(*program, op_case), 24);
  }
}

BOOST_AUTO_TEST_CASE(a_grain_casts_no_weights_and_a_trace_reads_narrow_values) {
  const OpCase op_case = eight_products(DType::f16, 3, 0.5F);
  const auto program = start(op_case);
  int convolutions = 0;
  gpu->begin({});
  gpu->trace(*program, op_case.grain, [&](const Instruction& done, const OperandReader& read) {
    BOOST_CHECK(!is_one_of<Elementwise>(done.op) || done.inputs[0].region == Region::arena);
    if (is_one_of<Conv>(done.op)) {
      ++convolutions;
      BOOST_CHECK_EQUAL(done.inputs[1].bytes(), 16);
      BOOST_CHECK(read(done.inputs[1]) == std::vector<float>(8, 0.5F));
      BOOST_CHECK(read(done.outputs[0]) == std::vector<float>{12});
    }
    return true;
  });
  BOOST_CHECK_EQUAL(convolutions, 1);
}

BOOST_AUTO_TEST_CASE(random_chains_of_views_match_the_reference_and_the_cpu) {
  for (int seed = 0; seed < 150; ++seed) {
    BOOST_CHECK_EQUAL(check_op(*gpu, test::random_view_chain(seed)), "");
    const OpCase half = in_half_precision(test::random_view_chain(seed), DType::bf16, seed);
    BOOST_CHECK_EQUAL(check_against_peer(*gpu, *cpu, half), "");
  }
}

BOOST_AUTO_TEST_CASE(a_scatter_to_a_missing_row_gives_nan_on_both_back_ends) {
  OpCaseBuilder builder("bad index");
  const std::vector<ValueId> operands = {
      builder.input({3, 2}), builder.integers({4}, DType::i32, 3, 5), builder.input({4, 2})};
  const OpCase op_case = builder.finish(builder.checked(ScatterAdd{}, operands));
  BOOST_CHECK(std::isnan(first_output(*start(op_case), op_case)));
  BOOST_CHECK_EQUAL(check_against_peer(*gpu, *cpu, op_case), "");
}

BOOST_AUTO_TEST_CASE(filters_gathered_from_a_parameter_get_the_cpus_gradient) {
  OpCaseBuilder builder("gathered filters");
  const ValueId filters = builder.apply(
      Gather{}, {builder.parameter({4, 3, 2, 2}), builder.integers({5}, DType::i32, 0, 4)});
  const ValueId y = builder.checked(Conv{{{2}, {2}}}, {builder.input({2, 3, 4, 4}), filters});
  BOOST_CHECK_EQUAL(check_against_peer(*gpu, *cpu, builder.finish(y)), "");
}

BOOST_AUTO_TEST_SUITE_END()
