// The padding of odd sizes, the fused classifier and the tied embedding's gradient.

#include <algorithm>
#include <boost/test/unit_test.hpp>
#include <cmath>
#include <cstdlib>

#include "lockstep/backend/checks/op_checks.hpp"
#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/backend/cuda/cuda.hpp"
#include "lockstep/compiler/schedule.hpp"
#include "lockstep/core/format.hpp"
#include "lockstep/core/random.hpp"
#include "support/helpers.hpp"

using namespace lockstep;

namespace {

struct HeadShape {
  int64_t rows = 6;
  int64_t width = 8;
  int64_t classes = 67;
  bool transposed = true;  // the weight is {classes, width}
  bool bias = false;
  int lookups = 0;  // of the weight, as a table
  bool second_loss = false;
  float smoothing = 0;
  DType dtype = DType::bf16;
};

// As in training: the seed is a LossSeed, and only the sums read the parameters' gradients.
// The outputs are the logits' statistics and then the loss's five.
OpCase head_case(const HeadShape& head) {
  OpCaseBuilder builder(fmt::format("head of {}x{}x{}", head.rows, head.width, head.classes));
  const ValueId labels = builder.labels(head.rows, head.classes);
  const ValueId weight = builder.parameter(head.transposed ? Shape{head.classes, head.width}
                                                           : Shape{head.width, head.classes});
  ValueId x = builder.input({head.rows, head.width});
  for (int i = 0; i < head.lookups; ++i) {
    const ValueId tokens = builder.integers({head.rows}, DType::i32, i, i + 4);
    x = builder.add(x, builder.apply(Gather{}, {weight, tokens}));
  }
  ValueId logits = builder.times_matrix(builder.scale(x, 0.125), weight, head.transposed);
  if (head.bias) {
    logits = builder.add(logits, builder.parameter({head.classes}));
  }
  builder.checked(ActivationStats{}, {logits});
  ValueId loss = builder.checked(CrossEntropy{head.smoothing}, {logits, labels});
  if (head.second_loss) {
    loss = builder.concat({builder.reshape(builder.mean(x, 1, 2), {-1}), loss}, 0);
  }
  const size_t outputs = builder.graph.outputs.size();
  OpCase op_case = builder.finish(loss);
  Graph& graph = op_case.graph;
  graph.outputs.resize(outputs);
  graph.inputs.pop_back();
  op_case.grain.inputs.pop_back();
  graph.nodes.insert(graph.nodes.begin(), {LossSeed{graph.shape(loss)}, {}, {op_case.seed}, ""});
  graph.autocast_dtype = head.dtype;
  op_case.constants.stats = StatsScope::whole;
  return op_case;
}

template <class OpType>
int64_t instruction_count(const Program& program) {
  return std::ranges::count_if(program.schedule().instructions,
                               [](const Instruction& one) { return is_one_of<OpType>(one.op); });
}

bool has_aligned_products(const Program& program) {
  return std::ranges::all_of(program.schedule().instructions, [](const Instruction& one) {
    return !is_one_of<MatMul>(one.op) ||
           (one.inputs[0].shape[1] % 8 == 0 && one.inputs[1].shape[1] % 8 == 0 &&
            one.outputs[0].shape[1] % 8 == 0);
  });
}

bool copies_values(const Program& program) {
  return std::ranges::any_of(program.schedule().instructions, [](const Instruction& one) {
    return is_one_of<ViewGrad>(one.op) || function_of<Copy>(one.op) != nullptr;
  });
}

struct HeadRun {
  std::unique_ptr<Device> device;
  std::unique_ptr<Program> program;
  std::vector<Tensor> outputs;
  std::vector<float> gradient;
  StepSums sums;

  HeadRun(World& world, const OpCase& op_case, const FastPaths& paths = {})
      : device(make_cuda_device(world, {.paths = paths})) {
    device->load(op_case.spec, op_case.state);
    program = device->compile(op_case.graph);
    step(op_case);
  }

  void step(const OpCase& op_case) {
    const GrainJob job = {program.get(), &op_case.grain, &outputs};
    device->begin(op_case.constants);
    device->run({&job, 1});
    sums = device->finish();
    device->store_gradient(gradient);
  }

  std::vector<float> output(size_t i) const {
    const auto values = outputs.at(i).as<float>();
    return {values.begin(), values.end()};
  }
};

// Three rows of 12 logits, with the gradient from a LossSeed as output 5.
OpCase bare_loss(int64_t padding, float smoothing) {
  OpCaseBuilder builder("bare loss");
  const std::vector<ValueId> in = {builder.input({3, 12}), builder.labels(3, 12 - padding)};
  const ValueId loss = builder.checked(CrossEntropy{smoothing, padding}, in);
  const ValueId seed = builder.apply(LossSeed{{3}}, {});
  builder.checked(CrossEntropyGrad{smoothing, padding},
                  {seed, in[0], in[1], builder.graph.outputs.back()});
  return builder.finish(loss);
}

struct OneRank {
  World world;
};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(cuda_classifier, OneRank)

BOOST_AUTO_TEST_CASE(the_op_cases_match_the_reference_and_the_cpu) {
  const auto cpu = make_cpu_device(world, 1);
  const auto gpu = make_cuda_device(world, {.paths = {.classifier = false}});
  Cases cases;
  add_classifier_cases(cases);
  for (const OpCase& op_case : cases) {
    BOOST_CHECK_EQUAL(check_op(*gpu, op_case), "");
    BOOST_CHECK_EQUAL(check_against_peer(*gpu, *cpu, in_half_precision(op_case, DType::f16, 2)),
                      "");
  }
}

BOOST_AUTO_TEST_CASE(random_heads_are_padded_and_fused_and_agree_with_the_cpu) {
  const auto cpu = make_cpu_device(world, 1);
  RandomSequence random(12);
  const auto flip = [&] { return random.below(2) == 1; };
  for (int trial = 0; trial < 24; ++trial) {
    HeadShape head = {.rows = 1 + random.below(9),
                      .width = 8 * (1 + random.below(2)),
                      .classes = (trial % 6 == 0 ? 1025 : 65) + 2 * random.below(30),
                      .transposed = flip(),
                      .bias = flip(),
                      .second_loss = flip(),
                      .smoothing = flip() ? 0.2F : 0,
                      .dtype = flip() ? DType::bf16 : DType::f16};
    head.lookups = head.transposed ? static_cast<int>(random.below(4)) : 0;
    const FastPaths paths = {.padding = trial % 4 != 3, .classifier = trial % 3 != 2};
    BOOST_TEST_CONTEXT("trial " << trial) {
      const OpCase op_case = head_case(head);
      const HeadRun run(world, op_case, paths);
      BOOST_CHECK_EQUAL(has_aligned_products(*run.program), paths.padding);
      BOOST_CHECK(head.second_loss || !copies_values(*run.program));
      BOOST_CHECK_EQUAL(instruction_count<CrossEntropyGrad>(*run.program), !paths.classifier);
      BOOST_CHECK_EQUAL(run.output(0)[3], head.rows * head.classes);
      const auto gpu = make_cuda_device(world, {.paths = paths});
      BOOST_CHECK_EQUAL(check_against_peer(*gpu, *cpu, op_case), "");
    }
  }
}

BOOST_AUTO_TEST_CASE(an_odd_hidden_width_stays_padded_only_through_functions_that_keep_zeros) {
  const auto cpu = make_cpu_device(world, 1);
  for (const bool keeps_zeros : {true, false}) {
    OpCaseBuilder builder("hidden width of 69");
    ValueId y = builder.times_matrix(builder.input({5, 8}), builder.parameter({69, 8}), true);
    y = builder.map(Tanh{}, builder.add(y, builder.parameter({69})));
    y = keeps_zeros ? y : builder.divide(y, builder.shift(y, 2));
    OpCase op_case =
        builder.finish(builder.checked(MatMul{false, true}, {y, builder.parameter({16, 69})}));
    op_case.graph.autocast_dtype = DType::bf16;
    op_case.graph.outputs.resize(1);
    const HeadRun run(world, op_case);
    BOOST_CHECK(has_aligned_products(*run.program));
    BOOST_CHECK_EQUAL(copies_values(*run.program), !keeps_zeros);
    BOOST_CHECK_EQUAL(check_against_peer(*make_cuda_device(world, {}), *cpu, op_case), "");
  }
}

BOOST_AUTO_TEST_CASE(a_prediction_has_the_true_shape_and_takes_no_extra_pass) {
  OpCaseBuilder builder("prediction");
  const ValueId y =
      builder.times_matrix(builder.input({2, 3, 8}), builder.parameter({67, 8}), true);
  builder.checked(Elementwise{Add{}}, {y, builder.parameter({67})});
  const Graph forward = builder.graph;
  OpCase op_case = builder.finish(y);
  op_case.graph = forward;
  op_case.graph.autocast_dtype = DType::bf16;
  const HeadRun padded(world, op_case);
  const HeadRun plain(world, op_case, {.padding = false});
  BOOST_CHECK(has_aligned_products(*padded.program));
  BOOST_CHECK(!copies_values(*padded.program));
  BOOST_CHECK(padded.outputs[0].shape == (Shape{2, 3, 67}));
  BOOST_CHECK_EQUAL(check_against_peer(*make_cuda_device(world, {}), *plain.device, op_case), "");
}

BOOST_AUTO_TEST_CASE(statistics_do_not_see_the_padding) {
  OpCase op_case = head_case({.bias = true});
  std::ranges::fill(op_case.state.parameters, 0.0F);
  std::fill_n(op_case.state.parameters.begin() + op_case.spec.parameters[1].offset, 67, 3.0F);
  BOOST_CHECK(HeadRun(world, op_case).output(0) == (std::vector<float>{3, 3, 3, 6 * 67}));
}

BOOST_AUTO_TEST_CASE(padded_copies_follow_an_update) {
  for (const bool transposed : {false, true}) {
    OpCase op_case = head_case({.transposed = transposed, .bias = true});
    HeadRun run(world, op_case);
    const std::vector<float> before = run.output(1);
    run.device->update({{{PlainSgd{0.5F}}}});
    run.step(op_case);
    run.device->store(op_case.state);
    BOOST_CHECK(run.output(1) != before);
    BOOST_CHECK(run.output(1) == HeadRun(world, op_case).output(1));
  }
}

BOOST_AUTO_TEST_CASE(the_padding_is_no_class_gets_no_gradient_and_leaks_no_nan) {
  for (const bool fused : {false, true}) {
    OpCase op_case = bare_loss(3, 0.1F);
    BOOST_CHECK_EQUAL(check_op(*make_cuda_device(world, {.paths = {.classifier = fused}}), op_case),
                      "");
    const HeadRun clean(world, op_case, {.classifier = fused});
    for (int64_t row = 0; row < 3; ++row) {
      std::ranges::copy(std::array{NAN, INFINITY, 1e30F},
                        op_case.grain.inputs[0].as<float>().begin() + 12 * row + 9);
    }
    const HeadRun dirty(world, op_case, {.classifier = fused});
    for (size_t i = 0; i < 6; ++i) {
      BOOST_CHECK(dirty.output(i) == clean.output(i));
    }
    BOOST_CHECK_EQUAL(std::ranges::count(dirty.output(5), 0.0F), 9);
    op_case.grain.inputs[1].as<int32_t>()[1] = 9;
    BOOST_CHECK(std::isnan(HeadRun(world, op_case, {.classifier = fused}).output(0)[1]));
  }
}

BOOST_AUTO_TEST_CASE(the_classifier_absorbs_a_mask_but_not_a_nan_or_an_overflow) {
  OpCase op_case = bare_loss(0, 0);
  const std::span<float> logits = op_case.grain.inputs[0].as<float>();
  std::ranges::fill(logits, 1000.0F);
  std::fill_n(logits.begin(), 8, -INFINITY);
  logits[12] = NAN;
  logits[35] = INFINITY;
  std::ranges::fill(op_case.grain.inputs[1].as<int32_t>(), 8);
  const HeadRun run(world, op_case);
  BOOST_CHECK_EQUAL(run.output(0)[0], std::log(4.0F));
  BOOST_CHECK_EQUAL(run.output(1)[0], 1);
  BOOST_CHECK_EQUAL(run.output(5)[0], 0);
  BOOST_CHECK_EQUAL(run.output(5)[8], 0.25F * (0.25F - 1));
  for (const size_t row : {1, 2}) {
    BOOST_CHECK(std::isnan(run.output(0)[row]) && std::isnan(run.output(5)[12 * row + 1]));
  }
}

BOOST_AUTO_TEST_CASE(a_tied_tables_gradient_is_not_stored_and_keeps_its_bits) {
  for (const int lookups : {1, 2, 3}) {
    OpCase op_case = head_case({.rows = 40, .lookups = lookups, .dtype = DType::f32});
    const HeadRun fused(world, op_case);
    // As an output, the gradient has to be stored.
    op_case.graph.outputs.push_back(op_case.gradients.back().gradient);
    const HeadRun stored(world, op_case);
    BOOST_CHECK_EQUAL(instruction_count<GatherGrad>(*fused.program), lookups == 3);
    BOOST_CHECK_EQUAL(instruction_count<GatherGrad>(*stored.program), lookups);
    BOOST_CHECK(fused.gradient == stored.gradient);
    BOOST_CHECK(fused.sums.largest == stored.sums.largest);
    const HeadRun plain(world, head_case({.lookups = lookups}), {.classifier = false});
    BOOST_CHECK_EQUAL(instruction_count<GatherGrad>(*plain.program), lookups);
  }
}

BOOST_AUTO_TEST_CASE(copies_of_weights_that_do_not_fit_are_refused) {
  // The state and the sums take 64 MiB, cuBLAS 32, and the reserve a sixteenth of the card.
  const OpCase op_case = head_case({.rows = 1, .width = 1024, .classes = 4095});
  setenv("CUDA_DOUBLE_MIB", "108", 1);
  // The device outlives the error, because one that an error destroys does not free its memory.
  const auto gpu = make_cuda_device(world, {});
  gpu->load(op_case.spec, op_case.state);
  CHECK_CONTAINS(test::error_of([&] { gpu->compile(op_case.graph); }),
                 "copies of the model's weights need 8.0 MiB of GPU memory");
  unsetenv("CUDA_DOUBLE_MIB");
}

BOOST_AUTO_TEST_SUITE_END()
