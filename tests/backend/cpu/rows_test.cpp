// What the op suite cannot show: values that are not finite, bad indices, and each element of a
// gradient that is never stored.

#include <algorithm>
#include <boost/test/unit_test.hpp>
#include <cmath>

#include "lockstep/backend/checks/op_checks.hpp"
#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/backend/op_math.hpp"
#include "lockstep/backend/reference/reference.hpp"
#include "lockstep/core/random.hpp"

using namespace lockstep;

namespace {

struct RowRunner {
  World world;
  std::unique_ptr<Device> device = make_cpu_device(world, 1);
  std::unique_ptr<Program> program;

  std::vector<Tensor> run(const OpCase& op_case) {
    program.reset();
    device->load(op_case.spec, op_case.state);
    program = device->compile(op_case.graph);
    std::vector<Tensor> outputs;
    const GrainJob job = {program.get(), &op_case.grain, &outputs};
    device->begin(op_case.constants);
    device->run({&job, 1});
    device->finish();
    return outputs;
  }

  // With a NaN in one element of the first input.
  int64_t nans_from(OpCase op_case, int64_t element) {
    op_case.grain.inputs[0].as<float>()[element] = NAN;
    return std::ranges::count_if(widened(run(op_case)[0]), [](double y) { return std::isnan(y); });
  }

  void check_summed_gradients(const OpCase& op_case) {
    ReferenceValues values = reference_leaves(op_case.graph, op_case.state, op_case.grain);
    run_reference(op_case.graph, op_case.constants, op_case.grain.span, values);
    run(op_case);
    std::vector<float> summed;
    device->store_gradient(summed);
    double worst = 0;
    for (const auto& [leaf, gradient] : op_case.gradients) {
      const Value& value = op_case.graph.values[leaf];
      for (size_t i = 0; value.region == Region::parameters && i < values[gradient].size(); ++i) {
        const float sum = summed[value.offset / sizeof(float) + i];
        worst = std::max(std::abs(sum - values[gradient][i]), worst);
      }
    }
    BOOST_CHECK_MESSAGE(worst < 1e-4, op_case.name << " is off by " << worst);
  }
};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(cpu_rows, RowRunner)

BOOST_AUTO_TEST_CASE(gradients_that_are_never_stored_reach_their_places_in_the_sums) {
  int checked = 0;
  for (const OpCase& op_case : op_cases()) {
    if (!op_case.name.starts_with("linear layer") && op_case.name != "embedding") {
      continue;
    }
    check_summed_gradients(op_case);
    const auto is_fused = [](const Instruction& instruction) {
      return is_one_of<AddGradient>(instruction.op) && instruction.inputs.size() == 2;
    };
    const auto is_elementwise = [](const Instruction& instruction) {
      return is_one_of<Elementwise>(instruction.op);
    };
    const std::vector<Instruction>& instructions = program->schedule().instructions;
    BOOST_CHECK_EQUAL(std::ranges::count_if(instructions, is_fused), 1);
    BOOST_CHECK(op_case.name == "embedding" || std::ranges::none_of(instructions, is_elementwise));
    ++checked;
  }
  BOOST_CHECK_GT(checked, 2);
}

BOOST_AUTO_TEST_CASE(a_nan_spoils_its_own_row_and_no_other) {
  const auto case_of = [](const Op& op, const std::vector<Shape>& shapes) {
    OpCaseBuilder builder("nan");
    std::vector<ValueId> operands(shapes.size());
    std::ranges::transform(shapes, operands.begin(),
                           [&](const Shape& shape) { return builder.input(shape); });
    return builder.finish(builder.checked(op, operands));
  };
  for (const int64_t element : {0, 20, 41}) {
    BOOST_CHECK_EQUAL(nans_from(case_of(Softmax{}, {{3, 21}}), element), 21);
    BOOST_CHECK_EQUAL(nans_from(case_of(Softmax{true}, {{3, 21}}), element), 21);
    BOOST_CHECK_EQUAL(nans_from(case_of(LayerNorm{}, {{3, 21}, {21}, {21}}), element), 21);
    const OpCase attention = case_of(Attention{3}, {{1, 3, 21}, {1, 4, 21}, {1, 4, 21}});
    BOOST_CHECK_EQUAL(nans_from(attention, element), 7);
    for (const Distance norm : {Distance::one, Distance::two, Distance::infinity}) {
      BOOST_CHECK_EQUAL(nans_from(case_of(NearestCode{norm}, {{21, 3}, {5, 3}}), element), 2);
    }
  }
}

BOOST_AUTO_TEST_CASE(cross_entropy_takes_ties_masked_classes_and_labels_out_of_range) {
  OpCaseBuilder builder("labels");
  const ValueId logits = builder.input({5, 3});
  OpCase op_case = builder.finish(builder.checked(CrossEntropy{}, {logits, builder.labels(5, 3)}));
  const float values[] = {1, 1, -INFINITY, 1, 1, -INFINITY, 0, 1, 2, 0, 1, 2, 0, 1, NAN};
  const int32_t labels[] = {0, 1, 3, INT32_MAX, 1};
  std::ranges::copy(values, op_case.grain.inputs[0].as<float>().begin());
  std::ranges::copy(labels, op_case.grain.inputs[1].as<int32_t>().begin());
  const std::vector<Tensor> outputs = run(op_case);
  const std::vector<double> losses = widened(outputs[0]);
  BOOST_CHECK_CLOSE(losses[0], std::log(2.0), 1e-4);
  BOOST_CHECK(std::isnan(losses[2]) && std::isnan(losses[3]) && std::isnan(losses[4]));
  BOOST_CHECK_EQUAL(widened(outputs[1])[0], 1);
  BOOST_CHECK_EQUAL(widened(outputs[1])[1], 0);
}

BOOST_AUTO_TEST_CASE(an_index_outside_a_table_gives_nan_and_no_gradient) {
  OpCaseBuilder builder("indices");
  const ValueId indices = builder.labels(4, 1);
  OpCase op_case = builder.finish(builder.checked(Gather{}, {builder.parameter({3, 2}), indices}));
  const int32_t rows[] = {-1, 2, 3, INT32_MAX};
  std::ranges::copy(rows, op_case.grain.inputs[0].as<int32_t>().begin());
  for (const size_t outputs : {2, 1}) {  // with the gradient stored, and without
    op_case.graph.outputs.resize(outputs);
    const std::vector<double> y = widened(run(op_case)[0]);
    BOOST_CHECK_EQUAL(std::ranges::count_if(y, [](double value) { return std::isnan(value); }), 6);
    check_summed_gradients(op_case);
  }
}

BOOST_AUTO_TEST_CASE(a_dropout_mask_is_its_random_sequence_bit_for_bit) {
  for (const int64_t elements : {1, 63, 64, 259}) {
    OpCaseBuilder builder("dropout");
    const DropoutMask op = {{3, elements}, 0.3F, 0xfedcba9876543210};
    const ValueId mask = builder.checked(op, {});
    OpCase op_case = builder.finish(builder.map(Multiply{}, builder.input(op.shape), mask));
    op_case.constants.step = (int64_t{5} << 32) + 9;
    std::vector<double> expected;
    for (uint32_t sample = 0; sample < 3; ++sample) {
      RandomSequence words(op.key, op_case.constants.step, op_case.grain.span.position + sample);
      for (int64_t i = 0; i < elements; ++i) {
        expected.push_back(dropout_factor(words.word(), op.probability));
      }
    }
    BOOST_CHECK(widened(run(op_case)[0]) == expected);
  }
}

BOOST_AUTO_TEST_CASE(random_attentions_match_the_reference) {
  RandomSequence random(3);
  for (int trial = 0; trial < 40; ++trial) {
    OpCaseBuilder builder("random attention " + std::to_string(trial));
    const Attention op = {1 + random.below(3), 0.4F, trial % 2 == 0, trial % 3 == 0};
    const Shape q = {1 + random.below(2), 2 + random.below(40), op.heads * (1 + random.below(17))};
    const int64_t keys = q[1] + (op.packed ? 0 : random.below(9));
    std::vector<ValueId> operands = {builder.input({q[0], q[1], q[2] * (op.packed ? 3 : 1)})};
    while (std::ssize(operands) < op.sources()) {
      operands.push_back(builder.input({q[0], keys, q[2]}));
    }
    if (trial % 5 > 0) {
      Shape bias = {q[0], op.heads, q[1], keys};
      for (int64_t& extent : bias) {
        extent = random.below(2) == 0 ? 1 : extent;
      }
      operands.push_back(builder.detach(builder.input(bias)));
    }
    BOOST_CHECK_EQUAL(check_op(*device, builder.finish(builder.checked(op, operands))), "");
  }
}

BOOST_AUTO_TEST_SUITE_END()
