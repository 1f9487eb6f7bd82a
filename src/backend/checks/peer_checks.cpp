#include "lockstep/backend/checks/op_checks.hpp"

#include <algorithm>
#include <cmath>

#include "backend/checks/attention_cases.hpp"
#include "backend/checks/residual_cases.hpp"
#include "lockstep/backend/reference/reference.hpp"
#include "lockstep/core/format.hpp"
#include "lockstep/core/random.hpp"

namespace lockstep {
namespace {

void add_long_peer_rows(std::vector<OpCase>& cases) {
  for (const int64_t columns : {2100, 2101}) {
    OpCaseBuilder builder(fmt::format("layer_norm, softmax and loss on rows of {}", columns));
    ValueId y = builder.input({3, columns});
    y = builder.checked(LayerNorm{},
                        {y, builder.parameter({columns}), builder.parameter({columns})});
    builder.checked(Sum{1, 2}, {y});
    y = builder.checked(Softmax{true}, {y});
    cases.push_back(
        builder.finish(builder.checked(CrossEntropy{0.1F}, {y, builder.labels(3, columns)})));
  }
}

void add_large_attentions(std::vector<OpCase>& cases) {
  OpCaseBuilder strips("causal attention in strips");
  const ValueId packed = strips.input({1, 300, 24});
  cases.push_back(strips.finish(strips.checked(Attention{2, 0.5F, true, true}, {packed})));

  OpCaseBuilder rounds("attention in rounds of heads");
  const Shape shape = {1027, 2, 4};
  const std::vector<ValueId> operands = {rounds.input(shape), rounds.input(shape),
                                         rounds.input(shape),
                                         rounds.literal({1, 4, 1, 2}, {0, 1, 2, 0, -1, 0, 0, 3})};
  cases.push_back(rounds.finish(rounds.checked(Attention{4, 1}, operands)));
}

void add_large_searches(std::vector<OpCase>& cases) {
  OpCaseBuilder codes("nearest_code of many deep vectors");
  const ValueId x = codes.input({2100, 11});
  cases.push_back(codes.finish(codes.checked(NearestCode{}, {x, codes.parameter({5, 11})})));

  OpCaseBuilder rows("gather of many places, and its statistics");
  const ValueId draws = rows.shift(rows.scale(rows.input({700}), 200), 200);
  const ValueId indices = rows.map(Cast{DType::i32}, draws);
  const ValueId y = rows.checked(Gather{}, {rows.parameter({401, 8}), indices});
  rows.checked(View{{3}, {1}}, {rows.checked(ActivationStats{}, {y})});
  cases.push_back(rows.finish(y));
  cases.back().constants.stats = StatsScope::whole;
}

// The graph's outputs, then the summed gradient.
std::vector<std::vector<double>> results_on(Device& device, Program& program,
                                            const OpCase& op_case) {
  std::vector<Tensor> outputs;
  const GrainJob job = {&program, &op_case.grain, &outputs};
  device.begin(op_case.constants);
  device.run({&job, 1});
  device.finish();
  std::vector<std::vector<double>> results(outputs.size());
  std::ranges::transform(outputs, results.begin(), widened);
  std::vector<float> gradient;
  device.store_gradient(gradient);
  results.emplace_back(gradient.begin(), gradient.end());
  return results;
}

// Relative, in the Euclidean norm. Equal infinities and two NaNs count as equal.
double relative_distance(const std::vector<double>& got, const std::vector<double>& expected) {
  double squared_error = 0;
  double squared_size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    const bool same = got.at(i) == expected[i] || (std::isnan(got[i]) && std::isnan(expected[i]));
    squared_error += same ? 0 : (got[i] - expected[i]) * (got[i] - expected[i]);
    squared_size += std::isfinite(expected[i]) ? expected[i] * expected[i] : 0;
  }
  return squared_error == 0 ? 0 : std::sqrt(squared_error / squared_size);
}

// For a half format, four times the largest relative error of one rounding.
double allowed_distance(DType dtype) {
  if (dtype == DType::f32) {
    return 2e-5;
  }
  return 4 * (dtype == DType::bf16 ? 0x1p-8 : 0x1p-11);
}

}  // namespace

std::vector<OpCase> large_op_cases() {
  std::vector<OpCase> cases;
  add_classifier_cases(cases);
  add_long_peer_rows(cases);
  cases.push_back(residual_case({.shape = {2, 19, 768}, .dropout = 0.1F}));
  add_large_attentions(cases);
  add_fused_attention_cases(cases);
  add_large_searches(cases);
  add_sums_of_ones(cases);
  return cases;
}

OpCase in_half_precision(OpCase op_case, DType dtype, uint64_t seed) {
  Graph& graph = op_case.graph;
  op_case.name += dtype == DType::bf16 ? ", in bf16" : ", in fp16";
  graph.autocast_dtype = dtype;
  for (Node& node : graph.nodes) {
    node.keeps_fp32 = seed % 2 == 1;
    // Rounding makes ties, which a pool that is fused into a norm never sees. As an output, the
    // pool's input exists on every back end.
    if (is_one_of<MaxPool>(node.op)) {
      graph.outputs.push_back(node.inputs[0]);
    }
  }
  RandomSequence random(random_key(seed, op_case.name));
  for (ValueId id = static_cast<ValueId>(graph.values.size()) - 1; id >= 0; --id) {
    const Value leaf = graph.values[id];
    const bool is_leaf = leaf.region != Region::arena || std::ranges::count(graph.inputs, id) > 0;
    if (is_leaf && leaf.dtype == DType::f32 && random.below(3) > 0) {
      const ValueId unrounded = graph.add_value(leaf);
      std::ranges::replace(graph.inputs, id, unrounded);
      graph.values[id] = {{leaf.shape, dtype}};
      graph.nodes.insert(graph.nodes.begin(),
                         {Elementwise{Cast{dtype}}, {unrounded}, {id}, op_case.name});
    }
  }
  return op_case;
}

std::string check_against_peer(Device& device, Device& peer, OpCase op_case) {
  // As in training, nothing but the sum reads a parameter's gradient, so that it can be fused.
  for (const Node& node : op_case.graph.nodes) {
    if (is_one_of<AddGradient>(node.op)) {
      std::erase(op_case.graph.outputs, node.inputs[0]);
    }
  }
  peer.load(op_case.spec, op_case.state);
  const auto expected = results_on(peer, *peer.compile(op_case.graph), op_case);
  device.load(op_case.spec, op_case.state);
  const std::unique_ptr<Program> program = device.compile(op_case.graph);
  const auto got = results_on(device, *program, op_case);
  const auto again = results_on(device, *program, op_case);

  for (size_t i = 0; i < expected.size(); ++i) {
    const std::string what = i + 1 < expected.size() ? fmt::format("output {}", i) : "the gradient";
    const double distance = relative_distance(got[i], expected[i]);
    if (!(distance <= allowed_distance(op_case.graph.autocast_dtype))) {
      return fmt::format("{}: {} is off by {:.2g} of its size", op_case.name, what, distance);
    }
    if (relative_distance(again[i], got[i]) != 0) {
      return fmt::format("{}: {} differs between two runs", op_case.name, what);
    }
  }
  return "";
}

}  // namespace lockstep
