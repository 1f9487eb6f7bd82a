#include <boost/test/unit_test.hpp>
#include <cmath>

#include "lockstep/compiler/passes.hpp"
#include "lockstep/compiler/schedule.hpp"
#include "lockstep/core/half.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/graph/builder.hpp"
#include "lockstep/models/registry.hpp"
#include "lockstep/nn/model.hpp"

using namespace lockstep;

namespace {

// By the definition: the nearest multiple of the format's step at that size, ties to even.
double nearest_in_format(double value, int bits, int min_exponent, double largest) {
  const double step = std::ldexp(1.0, std::max(std::ilogb(value), min_exponent) - bits);
  const double nearest = std::nearbyint(value / step) * step;
  return std::abs(nearest) > largest ? value * INFINITY : nearest;
}

}  // namespace

BOOST_AUTO_TEST_SUITE(precision)

BOOST_AUTO_TEST_CASE(rounding_is_to_the_nearest_even_over_the_whole_range) {
  RandomSequence random(3);
  int wrong = 0;
  for (int draw = 0; draw < 200000; ++draw) {
    // Clearing the low bits makes ties common.
    const auto value = same_bits<float>(random.word() & (draw % 2 == 0 ? ~0U : ~0xfffU));
    if (std::isnormal(value)) {
      wrong += rounded_to_fp16(value) != nearest_in_format(value, 10, -14, 65504) ? 1 : 0;
      wrong += rounded_to_bf16(value) != nearest_in_format(value, 7, -126, 0x1.fep127) ? 1 : 0;
    }
  }
  BOOST_CHECK_EQUAL(wrong, 0);
  BOOST_CHECK_EQUAL(rounded_to_fp16(65519.996F), 65504);
  BOOST_CHECK_EQUAL(rounded_to_fp16(-65520), -INFINITY);
  BOOST_CHECK_EQUAL(rounded_to_fp16(0x1p-25F), 0);
  for (const DType format : {DType::bf16, DType::f16}) {
    BOOST_CHECK(std::isnan(rounded_to(format, same_bits<float>(0x7fffffffU))));
    BOOST_CHECK(std::isnan(rounded_to(format, same_bits<float>(0x7f800001U))));
    BOOST_CHECK_EQUAL(rounded_to(format, INFINITY), INFINITY);
  }
}

BOOST_AUTO_TEST_CASE(products_read_halves_and_sums_read_floats) {
  Recipe recipe = {.model = {.name = "cnn", .dropout = 0.5}, .precision = Precision::fp16};
  resolve_model(recipe.model);
  const Model model = make_model(recipe, {{1, 8, 8}, {10}});
  const Schedule schedule = lower(model.graph({4}, Mode::train), {autocast, assign_strides});
  int products = 0;
  for (const Instruction& at : schedule.instructions) {
    if (is_one_of<MatMul, Conv, ConvInputGrad, ConvWeightGrad>(at.op)) {
      ++products;
      BOOST_CHECK(is_half(at.inputs[0].dtype) && is_half(at.inputs[1].dtype));
    } else if (is_one_of<AddGradient, AddTotal, AddMoments>(at.op)) {
      BOOST_CHECK_MESSAGE(at.inputs[0].dtype == DType::f32, at.layer);
    } else if (is_one_of<BatchNorm>(at.op)) {
      BOOST_CHECK(is_half(at.outputs[0].dtype) && !is_half(at.outputs[1].dtype));
    }
  }
  BOOST_CHECK_EQUAL(products, 4 * 3 - 1);
  BOOST_CHECK_LT(schedule.arena_bytes,
                 lower(model.graph({4}, Mode::train), {assign_strides}).arena_bytes);
}

BOOST_AUTO_TEST_CASE(a_comparison_of_halves_does_not_promote_and_integers_stay_integers) {
  Graph graph;
  graph.autocast_dtype = DType::bf16;
  Builder b(graph);
  const ValueId x = graph.add_input({4, 4}, DType::f32);
  const ValueId y = b.apply(MatMul{}, {x, x});
  const ValueId by_halves = b.map(KeepWhere{}, y, b.map(Less{}, y, b.scale(y, 2)));
  const ValueId by_floats = b.map(KeepWhere{}, y, b.map(Less{}, x, y));
  const ValueId counts = b.cast(y, DType::i32);
  graph.outputs = {by_halves, by_floats, counts};
  autocast(graph);
  BOOST_CHECK(b.dtype(by_halves) == DType::bf16);
  BOOST_CHECK(b.dtype(by_floats) == DType::f32);
  BOOST_CHECK(b.dtype(graph.outputs[2]) == DType::i32);
}

BOOST_AUTO_TEST_SUITE_END()
