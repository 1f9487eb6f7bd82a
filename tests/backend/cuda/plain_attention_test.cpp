// Grouped queries and dropout in the CPU's attention and the GPU's plain one.

#include <boost/test/unit_test.hpp>

#include "lockstep/backend/checks/op_checks.hpp"
#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/backend/cuda/cuda.hpp"
#include "lockstep/backend/reference/reference.hpp"
#include "lockstep/core/random.hpp"

using namespace lockstep;

BOOST_AUTO_TEST_SUITE(cuda_plain_attention)

BOOST_AUTO_TEST_CASE(random_groups_and_dropouts_match_the_reference) {
  World world;
  const std::unique_ptr<Device> cpu = make_cpu_device(world, 1);
  const std::unique_ptr<Device> gpu = make_cuda_device(world, {.paths = {.attention = false}});
  RandomSequence random(6);
  for (int trial = 0; trial < 12; ++trial) {
    OpCaseBuilder builder("random attention " + std::to_string(trial));
    const int64_t group = 1 + random.below(3);
    const Attention op = {.heads = group * (1 + random.below(2)),
                          .scale = 0.4F,
                          .causal = trial % 2 == 0,
                          .packed = trial % 3 == 0,
                          .group = group,
                          .dropout = trial % 4 == 3 ? 0 : 0.3F,
                          .dropout_key = random.word()};
    const int64_t depth = 1 + random.below(8);
    const Shape q = {1 + random.below(2), 2 + random.below(40), op.first_input_heads() * depth};
    const Shape k = {q[0], q[1] + random.below(9), op.key_heads() * depth};
    std::vector<ValueId> operands = {builder.input(q)};
    while (std::ssize(operands) < op.sources()) {
      operands.push_back(builder.input(k));
    }
    const OpCase op_case = builder.finish(builder.checked(op, operands));
    BOOST_CHECK_EQUAL(check_op(*cpu, op_case), "");
    BOOST_CHECK_EQUAL(check_op(*gpu, op_case), "");
    BOOST_CHECK_EQUAL(check_against_peer(*gpu, *cpu, in_half_precision(op_case, DType::bf16, 0)),
                      "");
  }
}

BOOST_AUTO_TEST_CASE(the_reference_is_the_formula_with_repeated_heads_and_a_dropout_mask) {
  OpCaseBuilder builder("spelt out");
  const ValueId q = builder.input({2, 5, 12});
  const ValueId k = builder.input({2, 7, 6});
  const ValueId v = builder.input({2, 7, 6});
  const auto by_head = [&](ValueId x, int64_t group) {
    const int64_t length = builder.shape(x)[1];
    x = builder.reshape(x, {2, length, 4 / group, 1, 3});
    x = builder.reshape(builder.broadcast(x, {2, length, 4 / group, group, 3}), {2, length, 4, 3});
    return builder.transpose(x, {0, 2, 1, 3});
  };
  const ValueId scores = builder.apply(MatMul{false, true}, {by_head(q, 1), by_head(k, 2)});
  const ValueId weights = builder.apply(Softmax{}, {builder.scale(scores, 0.5)});
  const ValueId mask = builder.apply(DropoutMask{{2, 4, 5, 7}, 0.3F, 9}, {});
  const ValueId heads = builder.apply(MatMul{}, {builder.multiply(weights, mask), by_head(v, 2)});
  const ValueId expected = builder.transpose(heads, {0, 2, 1, 3});
  const ValueId y = builder.checked(Attention{4, 0.5F, false, false, 2, 0.3F, 9}, {q, k, v});
  const OpCase op_case = builder.finish(y);
  ReferenceValues values = reference_leaves(op_case.graph, op_case.state, op_case.grain);
  run_reference(op_case.graph, op_case.constants, op_case.grain.span, values);
  for (size_t i = 0; i < values[y].size(); ++i) {
    BOOST_CHECK_SMALL(values[y][i] - values[expected][i], 1e-12);
  }
}

BOOST_AUTO_TEST_SUITE_END()
