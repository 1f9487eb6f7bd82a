// Which attentions go to cuDNN, and that they agree with the CPU.

#include <algorithm>
#include <boost/test/unit_test.hpp>
#include <cmath>
#include <cstdlib>
#include <limits>

#include "backend/checks/attention_cases.hpp"
#include "cuda_double/double.hpp"
#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/backend/cuda/cuda.hpp"
#include "lockstep/core/random.hpp"
#include "support/helpers.hpp"

using namespace lockstep;

namespace {

OpCase attention_in(DType dtype, OpCase op_case) {
  op_case.graph.autocast_dtype = dtype;
  return op_case;
}

OpCase self_attention_case(const Attention& op, const Shape& packed) {
  OpCaseBuilder builder("self-attention");
  return builder.finish(builder.checked(op, {builder.input(packed)}));
}

struct AttentionDevices {
  World world;
  std::unique_ptr<Device> cpu = make_cpu_device(world, 1);

  // Checks the results too. The plans are those of the forward and the backward pass.
  std::vector<KernelPlan> checked_plans(const OpCase& op_case, FastPaths paths = {}) {
    const std::unique_ptr<Device> gpu = make_cuda_device(world, {.paths = paths});
    BOOST_CHECK_EQUAL(check_against_peer(*gpu, *cpu, op_case), "");
    return attention_plans(*gpu);
  }

  static std::vector<KernelPlan> attention_plans(const Device& gpu) {
    std::vector<KernelPlan> plans;
    std::ranges::copy_if(gpu.plans(), std::back_inserter(plans), [](const KernelPlan& plan) {
      return plan.problem.starts_with("attention");
    });
    BOOST_REQUIRE_EQUAL(plans.size(), 2);
    return plans;
  }

  void check_fused(const OpCase& op_case) {
    for (const KernelPlan& plan : checked_plans(op_case)) {
      CHECK_CONTAINS(plan.plan, "double_attention, workspace ");
      BOOST_CHECK_EQUAL(plan.fallback, "");
    }
  }

  void check_falls_back(const OpCase& op_case, const std::string& reason) {
    for (const KernelPlan& plan : checked_plans(op_case)) {
      BOOST_CHECK_EQUAL(plan.plan, "plain");
      CHECK_CONTAINS(plan.fallback, reason);
    }
  }
};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(cuda_fused_attention, AttentionDevices)

BOOST_AUTO_TEST_CASE(the_op_cases_are_fused_unless_switched_off) {
  Cases cases;
  add_fused_attention_cases(cases);
  for (const OpCase& op_case : cases) {
    check_fused(in_half_precision(op_case, DType::bf16, 0));
    check_fused(in_half_precision(op_case, DType::f16, 0));
    for (const KernelPlan& plan :
         checked_plans(attention_in(DType::bf16, op_case), {.attention = false})) {
      BOOST_CHECK_EQUAL(plan.plan + plan.fallback, "plain");
    }
  }
}

BOOST_AUTO_TEST_CASE(random_shapes_agree_with_the_cpu) {
  RandomSequence random(15);
  for (int trial = 0; trial < 40; ++trial) {
    const auto coin = [&] { return random.below(2) == 0; };
    Attention op = {.scale = 0.4F, .causal = coin(), .packed = coin(), .dropout_key = 3};
    op.group = 1 + random.below(3);
    op.heads = op.group * (1 + random.below(2));
    const int64_t samples = 1 + random.below(3);
    const int64_t width = op.heads * 8 * (1 + random.below(3));
    const int64_t queries = 2 + random.below(20);
    const int64_t keys = op.packed || coin() ? queries : queries + random.below(9);
    const bool after_prefix = op.causal && keys > queries;
    op.dropout = !after_prefix && coin() ? 0.2F : 0;
    OpCaseBuilder builder("random attention " + std::to_string(trial));
    std::vector<ValueId> operands = {
        builder.input({samples, queries, width + (op.packed ? 2 * width / op.group : 0)})};
    while (std::ssize(operands) < op.sources()) {
      operands.push_back(builder.input({samples, keys, width / op.group}));
    }
    if (!after_prefix && coin()) {
      const Shape shape = {coin() ? samples : 1, coin() ? op.heads : 1, coin() ? queries : 1, keys};
      std::vector<float> bias(element_count(shape));
      std::ranges::generate(bias, [&] { return static_cast<float>(random.below(9) - 4) / 2; });
      operands.push_back(builder.literal(shape, bias));
    }
    const OpCase op_case = builder.finish(builder.checked(op, operands));
    check_fused(attention_in(coin() ? DType::bf16 : DType::f16, op_case));
  }
}

// With padding on the left, the first queries of a causal attention see only masked keys.
BOOST_AUTO_TEST_CASE(a_row_that_a_finite_mask_hides_keeps_its_result_and_gradients) {
  for (const float masked : {-1e4F, -1e9F, std::numeric_limits<float>::lowest()}) {
    OpCaseBuilder builder("hidden rows");
    std::vector<float> mask(16, masked);
    mask[6] = mask[7] = 0;
    const std::vector<ValueId> operands = {builder.input({2, 8, 48}),
                                           builder.literal({2, 1, 1, 8}, mask)};
    const OpCase op_case = builder.finish(builder.checked(Attention{2, 1, true, true}, operands));
    check_fused(attention_in(DType::bf16, op_case));
    check_fused(attention_in(DType::f16, op_case));
  }
}

BOOST_AUTO_TEST_CASE(what_cudnn_cannot_do_takes_the_plain_path_and_says_why) {
  const Attention op = {2, 0.5F, true, true};
  check_falls_back(self_attention_case(op, {1, 5, 48}), "--precision bf16 or fp16");
  check_falls_back(attention_in(DType::bf16, self_attention_case(op, {1, 5, 36})), "multiple of 8");
  check_falls_back(attention_in(DType::bf16, self_attention_case(op, {2, 1, 48})), "one token");
  check_falls_back(attention_in(DType::bf16, self_attention_case(op, {1, 3, 6 * 264})),
                   "up to 256");
  OpCaseBuilder builder("dropout after a prefix");
  const std::vector<ValueId> operands = {builder.input({1, 4, 8}), builder.input({1, 6, 8}),
                                         builder.input({1, 6, 8})};
  const ValueId y = builder.checked(Attention{.causal = true, .dropout = 0.5F}, operands);
  check_falls_back(attention_in(DType::bf16, builder.finish(y)), "no repeatable engine");
}

BOOST_AUTO_TEST_CASE(a_backward_pass_with_a_huge_workspace_is_plain) {
  setenv("CUDA_DOUBLE_MIB", "81920", 1);
  cuda_double::only_counts() = true;
  {
    const OpCase op_case = self_attention_case({1, 1, true, true}, {1, 47000, 24});
    const std::unique_ptr<Device> gpu = make_cuda_device(world, {});
    gpu->load(op_case.spec, op_case.state);
    gpu->compile(attention_in(DType::bf16, op_case).graph);
    const std::vector<KernelPlan> plans = attention_plans(*gpu);
    BOOST_CHECK_EQUAL(plans[0].fallback, "");
    CHECK_CONTAINS(plans[1].fallback, "over 4 GiB");
  }
  cuda_double::only_counts() = false;
  unsetenv("CUDA_DOUBLE_MIB");
}

BOOST_AUTO_TEST_SUITE_END()
