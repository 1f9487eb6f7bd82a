#include "lockstep/backend/checks/op_checks.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "lockstep/backend/reference/reference.hpp"
#include "lockstep/core/format.hpp"
#include "lockstep/core/random.hpp"

namespace lockstep {
namespace {

// Relative to the largest expected magnitude.
constexpr double float_tolerance = 2e-5;

std::string mismatch(const std::string& what, const std::vector<double>& got,
                     const std::vector<double>& expected, double tolerance = float_tolerance) {
  if (got.size() != expected.size()) {
    return fmt::format("{} has {} elements, not {}; ", what, got.size(), expected.size());
  }
  double scale = 0;
  for (const double value : expected) {
    scale = std::max(scale, std::abs(value));
  }
  for (size_t i = 0; i < got.size(); ++i) {
    if (!(std::abs(got[i] - expected[i]) <= tolerance * scale)) {
      return fmt::format("element {} of {} is {}, not {}; ", i, what, got[i], expected[i]);
    }
  }
  return "";
}

// Compares the device's sums with what the AddGradient and AddTotal nodes should have added.
std::string check_sums(const OpCase& op_case, const ReferenceValues& values, const StepSums& sums) {
  std::vector<double> largest(op_case.spec.parameters.size());
  std::vector<double> totals(common_totals);
  double squares = 0;
  for (const Node& node : op_case.graph.nodes) {
    if (const auto* gradient = std::get_if<AddGradient>(&node.op)) {
      for (const double value : values[node.inputs[0]]) {
        largest[gradient->parameter] = std::max(largest[gradient->parameter], std::abs(value));
        squares += value * value;
      }
    } else if (const auto* total = std::get_if<AddTotal>(&node.op)) {
      int64_t at = 0;
      for (const double value : values[node.inputs[0]]) {
        totals[total->total + at++ % total->count] += value;
      }
    }
  }
  return mismatch("the gradient norm", {sums.gradient_norm}, {std::sqrt(squares)}) +
         mismatch("the largest gradients", {sums.largest.begin(), sums.largest.end()}, largest) +
         mismatch("the totals", sums.totals, totals);
}

}  // namespace

OpCaseBuilder::OpCaseBuilder(const std::string& name)
    : OpCaseBuilder(std::make_unique<OpCase>(OpCase{name})) {}

OpCaseBuilder::OpCaseBuilder(std::unique_ptr<OpCase> op_case)
    : Builder(op_case->graph, op_case->name), case_(std::move(op_case)) {
  case_->constants = {.step = 7, .loss_seed = 0.25F};
  case_->grain.span.position = 3;
}

std::vector<float> OpCaseBuilder::draw(int64_t count) {
  RandomSequence random(random_key(graph.values.size(), case_->name));
  std::vector<float> values(count);
  for (float& value : values) {
    value = random.uniform(-1, 1);
  }
  return values;
}

ValueId OpCaseBuilder::input(const Shape& shape) {
  Tensor& tensor = case_->grain.inputs.emplace_back(Tensor::zeros(DType::f32, shape));
  std::ranges::copy(draw(element_count(shape)), tensor.as<float>().begin());
  leaves_.push_back(graph.add_input(shape, DType::f32));
  return leaves_.back();
}

ValueId OpCaseBuilder::parameter(const Shape& shape) {
  const TensorSpec& spec = case_->spec.add_parameter(std::to_string(leaves_.size()), shape);
  case_->state.parameters.resize(case_->spec.parameter_floats);
  std::ranges::copy(draw(spec.size()), case_->state.parameters.begin() + spec.offset);
  leaves_.push_back(graph.add_weights(shape, Region::parameters, spec.offset));
  return leaves_.back();
}

ValueId OpCaseBuilder::integers(const Shape& shape, DType dtype, int64_t low, int64_t high) {
  Tensor& tensor = case_->grain.inputs.emplace_back(Tensor::zeros(dtype, shape));
  RandomSequence random(random_key(graph.values.size(), case_->name));
  visit_dtype(dtype, [&]<class T>() {
    std::ranges::generate(tensor.as<T>(),
                          [&] { return static_cast<T>(low + random.below(high - low)); });
  });
  return graph.add_input(shape, dtype);
}

ValueId OpCaseBuilder::labels(int64_t count, int64_t classes) {
  Tensor& tensor = case_->grain.inputs.emplace_back(Tensor::zeros(DType::i32, {count}));
  RandomSequence random(random_key(0, case_->name));
  for (int64_t n = 0; n < count; ++n) {
    tensor.as<int32_t>()[n] = static_cast<int32_t>(n % 5 == 4 ? -1 : random.below(classes));
  }
  return graph.add_input({count}, DType::i32);
}

ValueId OpCaseBuilder::checked(Op op, std::vector<ValueId> operands) {
  const auto outputs = graph.add_node(std::move(op), std::move(operands), case_->name);
  graph.outputs.insert(graph.outputs.end(), outputs.begin(), outputs.end());
  return outputs.empty() ? -1 : outputs[0];
}

OpCase OpCaseBuilder::finish(ValueId result) {
  const std::vector<ValueId> leaves = leaves_;
  case_->result = result;
  case_->seed = input(graph.shape(result));
  case_->grain.span.samples = graph.shape(graph.inputs.at(0)).at(0);
  differentiate(graph, result, case_->seed, leaves, [&](int leaf, ValueId gradient) {
    case_->gradients.push_back({leaves[leaf], gradient});
    graph.outputs.push_back(gradient);
    if (graph.values[leaves[leaf]].region == Region::parameters) {
      const auto& parameters = case_->spec.parameters;
      const int64_t offset = graph.first_float(leaves[leaf]);
      const auto found = std::ranges::find(parameters, offset, &TensorSpec::offset);
      add_node(AddGradient{static_cast<int>(found - parameters.begin()), offset}, {gradient});
    }
  });
  return *case_;
}

std::string check_op(Device& device, const OpCase& op_case) {
  const Graph& graph = op_case.graph;
  ReferenceValues values = reference_leaves(graph, op_case.state, op_case.grain);
  run_reference(graph, op_case.constants, op_case.grain.span, values);

  device.load(op_case.spec, op_case.state);
  const std::unique_ptr<Program> program = device.compile(graph);
  std::vector<Tensor> outputs[2];
  std::string faults;
  for (std::vector<Tensor>& run_outputs : outputs) {
    const GrainJob job = {program.get(), &op_case.grain, &run_outputs};
    device.begin(op_case.constants);
    device.run({&job, 1});
    faults += check_sums(op_case, values, device.finish());
  }
  for (size_t i = 0; i < graph.outputs.size(); ++i) {
    const std::string what = fmt::format("output {}", i);
    const double allowed = is_float(graph.values[graph.outputs[i]].dtype) ? float_tolerance : 0;
    faults += mismatch(what, widened(outputs[0].at(i)), values[graph.outputs[i]], allowed);
    if (outputs[0][i].bytes != outputs[1].at(i).bytes) {
      faults += what + " differs between two runs; ";
    }
  }
  return faults.empty() ? "" : op_case.name + ": " + faults.substr(0, faults.size() - 2);
}

}  // namespace lockstep
