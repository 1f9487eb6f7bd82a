// Matrix products through the double: the choice of algorithm, and the epilogues.

#include <cublasLt.h>

#include <algorithm>
#include <bit>
#include <boost/test/unit_test.hpp>
#include <cmath>
#include <cstdlib>

#include "backend/cuda/cublas_plan.hpp"
#include "backend/cuda/program.hpp"
#include "lockstep/backend/checks/op_checks.hpp"
#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/backend/cuda/cuda.hpp"
#include "lockstep/core/random.hpp"
#include "support/helpers.hpp"

using namespace lockstep;

namespace {

struct ProductDevices {
  World world;
  std::unique_ptr<Device> cpu = make_cpu_device(world, 1);
  std::unique_ptr<Device> gpu = make_cuda_device(world, {});

  ~ProductDevices() { unsetenv("CUDA_DOUBLE_HEURISTIC"); }

  void check(OpCase op_case, DType dtype) const {
    op_case.graph.autocast_dtype = dtype;
    BOOST_CHECK_EQUAL(check_against_peer(*gpu, *cpu, op_case), "");
  }

  // One line for each plan so far.
  std::string plans() const {
    std::string text;
    for (const KernelPlan& plan : gpu->plans()) {
      text += fmt::format("{}: {}; {}\n", plan.problem, plan.plan, plan.fallback);
    }
    return text;
  }
};

// Two linear layers around an activation, as Net builds them.
OpCase monitored_mlp(const ElementwiseFunction& activation, const Shape& sizes = {12, 8, 24, 16},
                     bool transposed = false) {
  OpCaseBuilder builder("mlp of " + shape_text(sizes));
  const auto linear = [&](ValueId x, int64_t outputs) {
    const int64_t inputs = builder.shape(x).back();
    const Shape weights = transposed ? Shape{outputs, inputs} : Shape{inputs, outputs};
    ValueId y = builder.times_matrix(builder.reshape(x, {-1, inputs}), builder.parameter(weights),
                                     transposed);
    y = builder.add(y, builder.parameter({outputs}));
    builder.checked(ActivationStats{}, {y});
    return builder.reshape(y, {1, -1, outputs});
  };
  const ValueId hidden =
      builder.map(activation, linear(builder.input({sizes[0], sizes[1]}), sizes[2]));
  OpCase op_case = builder.finish(builder.checked(Elementwise{Copy{}}, {linear(hidden, sizes[3])}));
  op_case.constants.stats = StatsScope::whole;
  return op_case;
}

// The names of the ops in a bf16 schedule, each followed by a space.
std::string bf16_ops(OpCase op_case, const FastPaths& paths = {}) {
  op_case.graph.autocast_dtype = DType::bf16;
  std::string names;
  for (const Instruction& step : lower(op_case.graph, cuda::passes_for(paths)).instructions) {
    names += op_name(step.op) + " ";
    BOOST_CHECK(function_of<Cast>(step.op) == nullptr || step.inputs[0].region == Region::arena);
  }
  return names;
}

bool has_word(const std::string& text, const std::string& word) {
  return text.find(word) != std::string::npos;
}

// The first element of ones {8, terms} x values {terms, 8}, by the heuristic's first algorithm.
float sum_by_first_algorithm(const std::vector<float>& values, cudaDataType result_type) {
  const auto terms = static_cast<int64_t>(values.size());
  std::vector<uint16_t> factors(16 * terms, 0x3f80);
  for (int64_t i = 0; i < terms; ++i) {
    factors[8 * terms + i] = std::bit_cast<uint32_t>(values[i]) >> 16;
  }
  const cuda::Stream stream(cuda::Stream::Priority::normal);
  const auto a = cuda::Memory::on_device(16 * terms);
  const auto b = cuda::Memory::on_device(16 * terms);
  const auto d = cuda::Memory::on_device(256);
  const auto workspace = cuda::Memory::on_device(1 << 16);
  stream.upload(a.as(), factors.data(), a.bytes());
  stream.upload(b.as(), &factors[8 * terms], b.bytes());

  cuda::Owned<cublasLtHandle_t> handle(cublasLtDestroy);
  cuda::Owned<cublasLtMatmulDesc_t> operation(cublasLtMatmulDescDestroy);
  cuda::Owned<cublasLtMatmulPreference_t> preference(cublasLtMatmulPreferenceDestroy);
  const auto layout = [](cudaDataType type, int64_t rows, int64_t columns) {
    cuda::Owned<cublasLtMatrixLayout_t> made(cublasLtMatrixLayoutDestroy);
    cublasLtMatrixLayoutCreate(made.out_param(), type, rows, columns, rows);
    return made;
  };
  const auto of_a = layout(CUDA_R_16BF, 8, terms);
  const auto of_b = layout(CUDA_R_16BF, terms, 8);
  const auto of_d = layout(result_type, 8, 8);
  cublasLtCreate(handle.out_param());
  cublasLtMatmulDescCreate(operation.out_param(), CUBLAS_COMPUTE_32F, CUDA_R_32F);
  cublasLtMatmulPreferenceCreate(preference.out_param());
  const uint64_t bytes = workspace.bytes();
  cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &bytes,
                                       sizeof bytes);
  cublasLtMatmulHeuristicResult_t first = {};
  int found = 0;
  cublasLtMatmulAlgoGetHeuristic(handle, operation, of_a, of_b, of_d, of_d, preference, 1, &first,
                                 &found);
  const float one = 1;
  const float zero = 0;
  cublasLtMatmul(handle, operation, &one, a.as(), of_a, b.as(), of_b, &zero, d.as(), of_d, d.as(),
                 of_d, &first.algo, workspace.as(), bytes, stream);
  uint32_t bits = 0;
  stream.download(&bits, d.as(), sizeof bits);
  while (!stream.finished()) {
  }
  return std::bit_cast<float>(result_type == CUDA_R_32F ? bits : bits << 16);
}

}  // namespace

BOOST_FIXTURE_TEST_SUITE(cuda_products, ProductDevices)

BOOST_AUTO_TEST_CASE(the_doubles_first_algorithms_give_wrong_sums) {
  BOOST_CHECK_EQUAL(sum_by_first_algorithm(std::vector<float>(384, 1), CUDA_R_32F), 384);
  BOOST_CHECK_EQUAL(sum_by_first_algorithm(std::vector<float>(385, 1), CUDA_R_32F), 384);
  // In bf16, 256 + 1 is 256.
  BOOST_CHECK_EQUAL(sum_by_first_algorithm({256, 1, 1, 1, 1}, CUDA_R_16BF), 256);
}

BOOST_AUTO_TEST_CASE(only_algorithms_that_keep_the_sum_are_safe) {
  constexpr uint32_t in_fp32 = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
  const auto problem = [](int64_t inner, DType factors, DType result, bool tf32 = false) {
    return cuda::ProductProblem({{}, 1, 64, inner, 64}, factors, result, tf32);
  };
  const auto splits_safely = [&](int32_t id, uint32_t stages, int32_t splits, int64_t inner) {
    return cuda::is_safe({.id = id, .stages = stages, .splits = splits, .reduction = in_fp32},
                         problem(inner, DType::bf16, DType::f32));
  };
  BOOST_CHECK(!splits_safely(66, CUBLASLT_MATMUL_STAGES_64xAUTO, 9, 11528));
  BOOST_CHECK(splits_safely(66, CUBLASLT_MATMUL_STAGES_64xAUTO, 8, 11528));
  BOOST_CHECK(splits_safely(66, CUBLASLT_MATMUL_STAGES_64xAUTO, 7, 11528));
  BOOST_CHECK(splits_safely(21, CUBLASLT_MATMUL_STAGES_64xAUTO, 9, 11528));
  BOOST_CHECK(!splits_safely(66, CUBLASLT_MATMUL_STAGES_32xAUTO, 2, 193));
  BOOST_CHECK(splits_safely(66, CUBLASLT_MATMUL_STAGES_64xAUTO, 2, 193));
  BOOST_CHECK(!splits_safely(66, CUBLASLT_MATMUL_STAGES_UNDEFINED, 2, 195));
  BOOST_CHECK(splits_safely(66, CUBLASLT_MATMUL_STAGES_64xAUTO, 0, 385));

  for (const DType result : {DType::bf16, DType::f32}) {
    const auto reduces_safely = [&](uint32_t scheme) {
      return cuda::is_safe({.splits = 2, .reduction = scheme}, problem(512, DType::bf16, result));
    };
    BOOST_CHECK(reduces_safely(in_fp32));
    BOOST_CHECK(!reduces_safely(CUBLASLT_REDUCTION_SCHEME_INPLACE));
    BOOST_CHECK_EQUAL(reduces_safely(CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE), result == DType::f32);
  }
  for (const bool tf32 : {false, true}) {
    BOOST_CHECK_EQUAL(cuda::is_safe({.numerical_flags = CUBLASLT_NUMERICAL_IMPL_FLAGS_INPUT_TF32},
                                    problem(8, DType::f32, DType::f32, tf32)),
                      tf32);
  }
  BOOST_CHECK(!cuda::is_safe({.numerical_flags = CUBLASLT_NUMERICAL_IMPL_FLAGS_ACCUMULATOR_16F},
                             problem(8, DType::f16, DType::f16)));
}

BOOST_AUTO_TEST_CASE(sums_of_ones_are_exact_at_any_length) {
  RandomSequence random(9);
  for (int trial = 0; trial < 12; ++trial) {
    check(sums_of_ones(64 * (2 + random.below(12)) + random.below(4)),
          trial % 2 == 0 ? DType::bf16 : DType::f16);
  }
  check(sums_of_ones(385), DType::bf16);
  CHECK_CONTAINS(plans(),
                 "matmul bf16 to fp32 tn 16x385x16 bgrada: algo 66 tile 20 stages 35 splits 1");
  check(sums_of_ones(400), DType::bf16);
  CHECK_CONTAINS(plans(),
                 "tn 16x400x16: algo 66 tile 20 stages 35 splits 3 reduction 2 option 0 cluster 0 "
                 "workspace 3072");
}

BOOST_AUTO_TEST_CASE(one_missing_term_shows_in_the_sums_of_ones_in_bf16) {
  OpCase op_case = sums_of_ones(1025);
  op_case.graph.autocast_dtype = DType::bf16;
  const auto outputs_of = [&](const OpCase& run) {
    gpu->load(run.spec, run.state);
    const auto program = gpu->compile(run.graph);
    std::vector<Tensor> outputs;
    const GrainJob job = {program.get(), &run.grain, &outputs};
    gpu->begin(run.constants);
    gpu->run({&job, 1});
    gpu->finish();
    return outputs;
  };
  for (const float difference : {0.0F, -1.0F}) {
    const std::vector<Tensor> outputs = outputs_of(op_case);
    for (size_t i = outputs.size() - 3; i < outputs.size(); ++i) {
      BOOST_CHECK_EQUAL(std::ranges::min(outputs[i].as<float>()), difference);
      BOOST_CHECK_EQUAL(std::ranges::max(outputs[i].as<float>()), difference);
    }
    std::ranges::fill(op_case.grain.inputs[1].as<float>().last(16), 0.0F);
  }
}

BOOST_AUTO_TEST_CASE(if_every_split_is_faulty_the_sum_is_not_split) {
  setenv("CUDA_DOUBLE_HEURISTIC", "bad-splits", 1);
  check(sums_of_ones(513), DType::bf16);
  CHECK_CONTAINS(plans(), "tn 16x513x16: algo 66 tile 20 stages 35 splits 1 reduction 0");
}

BOOST_AUTO_TEST_CASE(an_error_of_the_heuristic_is_not_taken_for_a_missing_epilogue) {
  setenv("CUDA_DOUBLE_HEURISTIC", "error", 1);
  const OpCase op_case = monitored_mlp(TanhGelu{});
  gpu->load(op_case.spec, op_case.state);
  BOOST_CHECK_EXCEPTION(gpu->compile(op_case.graph), Error, [](const Error& error) {
    return has_word(error.what(), "matmul fp32 nn 12x8x24 bias failed: an internal operation");
  });
}

BOOST_AUTO_TEST_CASE(a_monitored_mlp_is_only_products_unless_epilogues_are_off) {
  const OpCase op_case = monitored_mlp(TanhGelu{});
  for (const char* op : {"add ", "tanh_gelu"}) {
    BOOST_CHECK(!has_word(bf16_ops(op_case), op));
    BOOST_CHECK(has_word(bf16_ops(op_case, {.epilogues = false}), op));
  }
  BOOST_CHECK(!has_word(bf16_ops(sums_of_ones(8)), "sum "));
  BOOST_CHECK(has_word(bf16_ops(sums_of_ones(8), {.epilogues = false}), "sum "));
  gpu = make_cuda_device(world, {.paths = {.epilogues = false}});
  check(op_case, DType::bf16);
  BOOST_CHECK(!has_word(plans(), "bias") && !has_word(plans(), "gelu"));
}

BOOST_AUTO_TEST_CASE(relu_the_exact_gelu_and_any_gelu_in_fp32_keep_their_kernels) {
  CHECK_CONTAINS(bf16_ops(monitored_mlp(Relu{})), " relu ");
  CHECK_CONTAINS(bf16_ops(monitored_mlp(Gelu{})), " gelu ");
  check(monitored_mlp(Gelu{}), DType::bf16);
  check(monitored_mlp(TanhGelu{}), DType::f32);
  CHECK_CONTAINS(plans(), "matmul fp32 nn 12x8x24 bias:");
  BOOST_CHECK(!has_word(plans(), "gelu"));
}

BOOST_AUTO_TEST_CASE(the_selftests_cases_reach_every_epilogue_and_its_fallback) {
  Cases cases;
  add_epilogue_cases(cases);
  for (const bool has_epilogues : {true, false}) {
    setenv("CUDA_DOUBLE_HEURISTIC", has_epilogues ? "" : "no-epilogues", 1);
    gpu = make_cuda_device(world, {});
    for (const OpCase& op_case : cases) {
      BOOST_CHECK_EQUAL(check_against_peer(*gpu, *cpu, in_half_precision(op_case, DType::bf16, 0)),
                        "");
    }
    for (const char* epilogue : {"8 bias", "16 gelu", "bias gelu", "16 gelu_aux", "bias gelu_aux",
                                 "dgelu", "bgrada", "bgradb"}) {
      CHECK_CONTAINS(plans(), epilogue + std::string(has_epilogues ? ": algo" : ": separate"));
    }
    CHECK_CONTAINS(plans(), "10x8x11 bias gelu_aux: separate kernels; cuBLASLt lacks the epilogue");
  }
}

BOOST_AUTO_TEST_CASE(mlps_of_random_sizes_match_the_cpu) {
  RandomSequence random(10);
  const auto size = [&] {
    return random.below(3) == 0 ? 5 + random.below(20) : 8 + 8 * random.below(3);
  };
  for (int trial = 0; trial < 24; ++trial) {
    check(monitored_mlp(TanhGelu{}, {size(), size(), size(), size()}, trial % 4 < 2),
          trial % 2 == 0 ? DType::bf16 : DType::f16);
  }
}

BOOST_AUTO_TEST_CASE(a_bias_may_be_a_slice_at_an_odd_place_and_serve_a_stack) {
  OpCaseBuilder builder("sliced bias");
  const ValueId a = builder.input({3, 4, 8});
  const ValueId bias = builder.slice(builder.parameter({20}), 0, 3, 7);
  const ValueId y = builder.apply(MatMul{}, {a, builder.parameter({3, 8, 7})});
  const OpCase op_case = builder.finish(builder.checked(Elementwise{Add{}}, {y, bias}));
  check(op_case, DType::f32);
  check(op_case, DType::bf16);
  CHECK_CONTAINS(plans(), "matmul fp32 nn 3 of 4x8x7 bias: algo");
  CHECK_CONTAINS(plans(), "matmul bf16 nn 3 of 4x8x7 bias: algo");
}

BOOST_AUTO_TEST_CASE(a_stack_may_be_taller_than_one_call_takes) {
  OpCaseBuilder builder("tall stack");
  const std::vector<ValueId> factors = {builder.input({65537, 1, 2}), builder.input({65537, 2, 3})};
  builder.checked(MatMul{}, factors);
  BOOST_CHECK_EQUAL(check_op(*gpu, builder.finish(builder.input({1}))), "");
}

BOOST_AUTO_TEST_CASE(a_nan_passes_through_the_epilogues) {
  OpCase op_case = monitored_mlp(TanhGelu{});
  op_case.state.parameters[op_case.spec.parameters[1].offset] = NAN;
  // The integer sum of a NaN has no meaning.
  std::erase_if(op_case.graph.nodes,
                [](const Node& node) { return is_one_of<AddGradient>(node.op); });
  op_case.graph.outputs = {op_case.result, op_case.gradients.back().gradient};
  check(op_case, DType::bf16);  // which needs NaN wherever the CPU has it
}

BOOST_AUTO_TEST_SUITE_END()
