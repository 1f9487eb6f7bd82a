// lower(): the passes, and then the plan of the arena.

#include <algorithm>

#include "lockstep/compiler/schedule.hpp"
#include "lockstep/graph/model_spec.hpp"

namespace lockstep {

std::vector<ArenaBlock> find_lifetimes(const Graph& graph) {
  std::vector<ArenaBlock> blocks(graph.values.size());
  const auto create = [&](ValueId id, int at) {
    blocks[id] = {round_up(graph.values[id].bytes(), alignment_bytes), at, at};
  };
  for (const ValueId id : graph.inputs) {
    create(id, -1);
  }
  const int node_count = static_cast<int>(graph.nodes.size());
  for (int at = 0; at < node_count; ++at) {
    for (const ValueId id : graph.nodes[at].inputs) {
      blocks[graph.storage(id)].last_node = at;
    }
    for (const ValueId id : graph.nodes[at].outputs) {
      create(id, at);
    }
  }
  for (const ValueId id : graph.outputs) {
    blocks[graph.storage(id)].last_node = node_count;
  }
  return blocks;
}

int64_t Schedule::place(ArenaBlock block) {
  for (const ArenaBlock& other : blocks) {
    const bool coexist = other.first_node <= block.last_node && block.first_node <= other.last_node;
    if (coexist && other.offset < block.offset + block.bytes) {
      block.offset = std::max(block.offset, other.offset + other.bytes);
    }
  }
  blocks.insert(std::ranges::upper_bound(blocks, block.offset, {}, &ArenaBlock::offset), block);
  arena_bytes = std::max(arena_bytes, block.offset + block.bytes);
  return block.offset;
}

Schedule lower(Graph graph, const std::vector<Pass>& passes) {
  for (const Pass pass : passes) {
    pass(graph);
  }
  Schedule schedule;
  std::vector<ArenaBlock> blocks = find_lifetimes(graph);
  std::vector<ArenaBlock*> by_size;
  for (ArenaBlock& block : blocks) {
    if (block.bytes > 0) {
      by_size.push_back(&block);
    }
  }
  std::ranges::stable_sort(by_size, std::greater(), &ArenaBlock::bytes);
  for (ArenaBlock* block : by_size) {
    block->offset = schedule.place(*block);
  }
  for (ValueId id = 0; id < std::ssize(graph.values); ++id) {
    // An alias has its own type, but its base's place.
    ValueId base = id;
    while (graph.storage(base) != base) {
      base = graph.storage(base);
    }
    Operand& operand = schedule.values.emplace_back(graph.values[base]);
    static_cast<TensorType&>(operand) = graph.values[id];
    operand.base = base;
    if (operand.region == Region::arena) {
      operand.offset = blocks[operand.base].offset;
    }
  }
  const auto operands = [&](const std::vector<ValueId>& ids) {
    std::vector<Operand> list(ids.size());
    std::ranges::transform(ids, list.begin(), [&](ValueId id) { return schedule.values[id]; });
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
