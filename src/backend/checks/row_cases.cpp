#include <cmath>

#include "lockstep/backend/checks/op_checks.hpp"
#include "lockstep/core/format.hpp"

namespace lockstep {
namespace {

// As in training, the parameters' gradients are not outputs, so lower() need not store them. They
// are still checked through their norm and their largest magnitudes.
OpCase with_hidden_gradients(OpCase op_case) {
  for (const auto& [leaf, gradient] : op_case.gradients) {
    if (op_case.graph.values[leaf].region == Region::parameters) {
      std::erase(op_case.graph.outputs, gradient);
    }
  }
  return op_case;
}

void add_layer_norms(Cases& cases) {
  for (const Shape& shape : {Shape{3, 5, 7}, {70, 64}, {2, 301}}) {
    OpCaseBuilder builder("layer_norm " + shape_text(shape));
    const ValueId x = builder.map(Shift{3}, builder.input(shape));
    const ValueId weight = builder.parameter({shape.back()});
    cases.push_back(builder.finish(
        builder.checked(LayerNorm{}, {x, weight, builder.parameter({shape.back()})})));
  }
}

void add_softmaxes(Cases& cases) {
  for (const Shape& shape : {Shape{3, 5, 7}, {2, 301}}) {
    for (const bool logarithm : {false, true}) {
      OpCaseBuilder builder((logarithm ? "log_softmax " : "softmax ") + shape_text(shape));
      const ValueId x = builder.map(Scale{6}, builder.input(shape));
      cases.push_back(builder.finish(builder.checked(Softmax{logarithm}, {x})));
    }
  }
}

// An empty shape means no bias. Every third element of a bias is -Inf, but never a row's first.
void add_attention(Cases& cases, const std::string& name, const Attention& op, const Shape& queries,
                   int64_t keys, const Shape& bias) {
  OpCaseBuilder builder("attention, " + name);
  std::vector<ValueId> operands = {builder.input(queries)};
  while (std::ssize(operands) < op.sources()) {
    operands.push_back(builder.input({queries[0], keys, queries[2] / op.group}));
  }
  if (!bias.empty()) {
    std::vector<float> values(element_count(bias));
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      values[i] = i % 3 == 1 && i % keys > 0 ? -INFINITY : static_cast<float>(i % 5) / 4;
    }
    operands.push_back(builder.literal(bias, values));
  }
  cases.push_back(builder.finish(builder.checked(op, operands)));
}

void add_attentions(Cases& cases) {
  add_attention(cases, "packed and causal", {2, 0.5F, true, true}, {2, 9, 48}, 9, {});
  add_attention(cases, "long", {1, 0.3F, true, true}, {1, 71, 96}, 71, {});
  add_attention(cases, "with padded keys", {3, 0.7F}, {2, 5, 15}, 7, {2, 1, 1, 7});
  add_attention(cases, "causal, after a prefix", {2, 1, true}, {2, 3, 32}, 18, {1, 2, 3, 18});
  add_attention(cases, "with a bias for each pair", {2, 0.6F}, {2, 21, 16}, 19, {1, 1, 21, 19});
  add_attention(cases, "of one query", {2, 0.4F, true}, {3, 1, 32}, 13, {1, 1, 1, 13});
  add_attention(cases, "in a long context", {1, 0.5F, true}, {1, 67, 20}, 259, {});
  add_attention(cases, "grouped", {6, 0.5F, false, false, 3}, {2, 5, 18}, 7, {1, 6, 1, 7});
  add_attention(cases, "grouped and packed", {4, 0.4F, true, true, 2}, {2, 6, 64}, 6, {});
  add_attention(cases, "with dropout", {3, 0.7F, false, false, 1, 0.3F, 41}, {2, 5, 15}, 7,
                {2, 1, 1, 7});
  add_attention(cases, "grouped, with dropout", {2, 0.4F, true, true, 2, 0.25F, 42}, {2, 20, 32},
                20, {});
}

void add_nearest_codes(Cases& cases) {
  const std::pair<const char*, Distance> norms[] = {
      {"1", Distance::one}, {"2", Distance::two}, {"infinity", Distance::infinity}};
  for (const auto& [name, norm] : norms) {
    OpCaseBuilder builder(fmt::format("nearest_code in norm {}", name));
    const ValueId x = builder.input({37, 3});
    cases.push_back(
        builder.finish(builder.checked(NearestCode{norm}, {x, builder.parameter({21, 3})})));

    OpCaseBuilder apart(fmt::format("nearest other code in norm {}", name));
    const ValueId codes = apart.parameter({19, 4});
    cases.push_back(apart.finish(apart.checked(NearestCode{norm, true}, {codes, codes})));
  }
}

// Products that are cut into blocks, strips or bands, with a bias behind a reshape.
void add_linear_layers(Cases& cases) {
  struct Layer {
    int64_t rows, inputs, outputs;
  };
  for (const auto [rows, inputs, outputs] : {Layer{14, 300, 131},
                                             {8, 5, 3},
                                             {2, 530, 277},
                                             {520, 9, 32},
                                             {4, 1100, 17},
                                             {130, 520, 9}}) {
    for (const bool transposed : {false, true}) {
      OpCaseBuilder builder(
          fmt::format("linear layer {}x{}x{} N{}", rows, inputs, outputs, transposed ? 'T' : 'N'));
      const ValueId x = builder.input({2, rows / 2, inputs});
      const ValueId weights =
          builder.parameter(transposed ? Shape{outputs, inputs} : Shape{inputs, outputs});
      const ValueId y =
          builder.add(builder.times_matrix(x, weights, transposed), builder.parameter({outputs}));
      cases.push_back(
          with_hidden_gradients(builder.finish(builder.checked(Reshape{{rows, outputs}}, {y}))));
    }
  }
}

void add_embedding(Cases& cases) {
  OpCaseBuilder builder("embedding");
  const ValueId draws = builder.shift(builder.scale(builder.input({5, 7}), 14), 20);
  const ValueId indices = builder.map(Cast{DType::i32}, draws);
  cases.push_back(with_hidden_gradients(
      builder.finish(builder.checked(Gather{}, {builder.parameter({41, 19}), indices}))));
}

// Broadcasts, and their gradients' sums, that are long enough for kernels to split them.
void add_long_rows(Cases& cases) {
  const std::pair<Shape, Shape> shapes[] = {
      {{2, 1100}, {2, 1}}, {{2, 1030}, {1030}}, {{2, 70, 17}, {2, 1, 17}}, {{400, 3}, {400, 1}}};
  for (const auto& [full, part] : shapes) {
    OpCaseBuilder builder(fmt::format("product of {} and {}", shape_text(full), shape_text(part)));
    const ValueId x = builder.input(full);
    cases.push_back(
        builder.finish(builder.checked(Elementwise{Multiply{}}, {x, builder.parameter(part)})));
  }
}

}  // namespace

void add_row_cases(Cases& cases) {
  add_linear_layers(cases);
  add_embedding(cases);
  add_long_rows(cases);
  add_layer_norms(cases);
  add_softmaxes(cases);
  add_attentions(cases);
  add_nearest_codes(cases);
}

}  // namespace lockstep
