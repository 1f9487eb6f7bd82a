#include "lockstep/compiler/schedule.hpp"

#include "compiler/memory_plan.hpp"

namespace lockstep {

Schedule lower(Graph graph, const std::vector<Pass>& passes) {
  for (const Pass pass : passes) {
    pass(graph);
  }
  Schedule schedule = {.arena_bytes = plan_memory(graph)};
  const auto operands = [&](const std::vector<ValueId>& ids) {
    std::vector<Operand> list;
    for (const ValueId id : ids) {
      // An alias has its own type, but its base's place.
      Operand& operand = list.emplace_back(graph.values[graph.storage(id)]);
      static_cast<TensorType&>(operand) = graph.values[id];
      operand.base = graph.storage(id);
    }
    return list;
  };
  for (const Node& node : graph.nodes) {
    schedule.instructions.push_back(
        {node.op, operands(node.inputs), operands(node.outputs), node.layer, node.epilogues});
  }
  schedule.inputs = operands(graph.inputs);
  schedule.outputs = operands(graph.outputs);
  return schedule;
}

std::vector<int> accumulated_parameters(const Instruction& instruction) {
  std::vector<int> parameters;
  const auto note = [&](const Op& op) {
    if (const auto* add = std::get_if<AddGradient>(&op)) {
      parameters.push_back(add->parameter);
    }
  };
  note(instruction.op);
  for (const Epilogue& epilogue : instruction.epilogues) {
    note(epilogue.op);
  }
  return parameters;
}

std::vector<float> to_floats(const TensorType& operand, const std::byte* storage) {
  std::vector<float> values(operand.size());
  const bool is_dense = operand.is_dense(operand.format());
  visit_dtype(operand.dtype, [&]<class Stored>() {
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      const int64_t index =
          is_dense ? i : operand.first + strided_index(operand.shape, operand.strides, i);
      values[i] = static_cast<float>(reinterpret_cast<const Stored*>(storage)[index]);
    }
  });
  return values;
}

}  // namespace lockstep
