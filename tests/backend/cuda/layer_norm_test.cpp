// The layer norms that fuse the residual stream's ops.

#include <boost/test/unit_test.hpp>

#include "backend/checks/residual_cases.hpp"
#include "backend/cuda/program.hpp"
#include "lockstep/backend/cpu/cpu.hpp"
#include "lockstep/core/random.hpp"

using namespace lockstep;

namespace {

struct LayerNormDevices {
  World world;
  std::unique_ptr<Device> cpu = make_cpu_device(world, 1);
  std::unique_ptr<Device> gpu = make_cuda_device(world, {});
};

// The norms with their fused forms, and the other ops that give or sum an array of x's size.
std::string ops_on_the_stream(const ResidualStack& stack, bool fuses = true) {
  Graph graph = residual_case(stack).graph;
  graph.autocast_dtype = DType::bf16;
  // The products' own passes would take or add some of the same ops.
  const FastPaths paths = {.epilogues = false, .padding = false, .norms = fuses};
  std::string text;
  const auto note = [&](bool holds, const std::string& word) { text += holds ? word : ""; };
  for (const Instruction& step : lower(graph, cuda::passes_for(paths)).instructions) {
    if (const auto* norm = std::get_if<LayerNorm>(&step.op)) {
      text += "norm";
      note(norm->adds_residual, "+add");
      note(norm->dropout.probability > 0, "+dropout");
      note(norm->rounds_copy, "+cast");
    } else if (const auto* grad = std::get_if<LayerNormGrad>(&step.op)) {
      text += "grad";
      note(grad->adds_to_dy, "+dy");
      note(grad->adds_to_dx, "+dx");
      note(grad->dropout.probability > 0, "+dropout");
      note(grad->sums_columns && step.epilogues.size() == 3, "+bias");
      note(grad->gives_branch && is_half(step.outputs.back().dtype), "+cast");
    } else if (is_one_of<Elementwise, Sum, DropoutMask>(step.op) &&
               (is_one_of<Sum>(step.op) ? step.inputs : step.outputs)[0].size() ==
                   element_count(stack.shape)) {
      text += op_name(step.op);
    } else {
      continue;
    }
    text += " ";
  }
  return text;
}

}  // namespace

BOOST_FIXTURE_TEST_SUITE(cuda_layer_norm, LayerNormDevices)

// The adds that remain forwards are the biases'.
BOOST_AUTO_TEST_CASE(the_residual_stream_is_fused) {
  const Shape shape = {2, 5, 24};
  BOOST_CHECK_EQUAL(ops_on_the_stream({shape}),
                    "norm add norm+add add norm+add grad+bias+cast grad+dx+bias+cast grad+dx ");
  BOOST_CHECK_EQUAL(ops_on_the_stream({.shape = shape, .dropout = 0.1F}),
                    "norm add norm+add+dropout add norm+add+dropout "
                    "grad+dropout+bias+cast grad+dx+dropout+bias+cast grad+dx ");
  BOOST_CHECK_EQUAL(ops_on_the_stream({.shape = shape, .has_bias = false, .dropout = 0.1F}),
                    "norm norm+add+dropout norm+add+dropout "
                    "grad+dropout+cast grad+dx+dropout+cast grad+dx ");
  BOOST_CHECK_EQUAL(ops_on_the_stream({.shape = shape, .post_norm = true, .dropout = 0.1F}),
                    "cast add norm+add+dropout+cast add norm+add+dropout "
                    "grad+dropout+bias+cast grad+dy+dropout+bias+cast add ");
}

BOOST_AUTO_TEST_CASE(the_switch_and_long_rows_give_the_plain_kernels) {
  const ResidualStack stack = {.shape = {2, 5, 24}, .dropout = 0.1F};
  BOOST_CHECK_EQUAL(ops_on_the_stream(stack, false).find('+'), std::string::npos);
  const std::unique_ptr<Device> plain = make_cuda_device(world, {.paths = {.norms = false}});
  BOOST_CHECK_EQUAL(check_op(*plain, residual_case(stack)), "");
  for (const int64_t width : {1023, 1025, 4096, 4100}) {
    const ResidualStack wide = {.shape = {1, 2, width}, .post_norm = true, .has_bias = false};
    BOOST_CHECK_EQUAL(ops_on_the_stream(wide).find('+') != std::string::npos,
                      width == 1023 || width == 4096);
    BOOST_CHECK_EQUAL(check_against_peer(*gpu, *cpu, residual_case(wide)), "");
  }
}

BOOST_AUTO_TEST_CASE(random_stacks_match_the_reference_and_the_cpu) {
  RandomSequence random(5);
  for (int trial = 0; trial < 16; ++trial) {
    const int64_t packs = 8 + random.below(trial % 4 == 0 ? 200 : 30);
    const ResidualStack stack = {
        .shape = {1 + random.below(3), 1 + random.below(9), packs * (random.below(3) > 0 ? 4 : 1)},
        .post_norm = random.below(2) == 0,
        .has_bias = random.below(3) > 0,
        .dropout = random.below(2) == 0 ? 0 : 0.2F};
    OpCase op_case = residual_case(stack);
    BOOST_CHECK_EQUAL(check_op(*gpu, op_case), "");
    op_case.graph.autocast_dtype = trial % 2 == 0 ? DType::bf16 : DType::f16;
    BOOST_CHECK_EQUAL(check_against_peer(*gpu, *cpu, op_case), "");
  }
}

// One Add is both the first norm's residual gradient and the second's dy, and both norms read one
// sum.
BOOST_AUTO_TEST_CASE(norms_that_share_their_adds_match_the_reference) {
  OpCaseBuilder builder("shared adds");
  const auto norm = [&](ValueId x) {
    const ValueId weight = builder.parameter({12});
    return builder.apply(LayerNorm{}, {x, weight, builder.parameter({12})});
  };
  const ValueId x = builder.input({3, 12});
  const ValueId first = norm(builder.add(x, x));
  const ValueId sum = builder.add(norm(first), first);
  const ValueId left = norm(sum);
  const ValueId both = builder.add(left, norm(sum));
  BOOST_CHECK_EQUAL(check_op(*gpu, builder.finish(builder.checked(Reshape{{36}}, {both}))), "");
}

// As in ConvNeXt: the stream is channels-last, and the norm reads it as {N, H, W, C}.
BOOST_AUTO_TEST_CASE(a_norm_over_channels_matches_the_reference) {
  OpCaseBuilder builder("norm over channels");
  const Shape shape = {2, 8, 3, 5};
  const auto block = [&](ValueId x) {
    const ValueId y = builder.apply(Conv{{{1}, {1}}}, {x, builder.parameter({8, 8, 1, 1})});
    return builder.multiply(y, builder.apply(DropoutMask{shape, 0.2F, 3}, {}));
  };
  const ValueId x = block(builder.input(shape));
  const ValueId rows = builder.transpose(builder.add(x, block(x)), {0, 2, 3, 1});
  const ValueId weight = builder.parameter({8});
  const ValueId y = builder.checked(LayerNorm{}, {rows, weight, builder.parameter({8})});
  BOOST_CHECK_EQUAL(check_op(*gpu, builder.finish(y)), "");
}

BOOST_AUTO_TEST_CASE(gradients_sum_over_more_rows_than_the_blocks_take_at_once) {
  OpCaseBuilder builder("many rows");
  const ValueId x = builder.input({40'000, 3});
  const ValueId weight = builder.parameter({3});
  const ValueId y = builder.checked(LayerNorm{0.1F}, {x, weight, builder.parameter({3})});
  BOOST_CHECK_EQUAL(check_op(*gpu, builder.finish(y)), "");
}

BOOST_AUTO_TEST_SUITE_END()
