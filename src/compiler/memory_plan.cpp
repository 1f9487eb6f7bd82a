#include <algorithm>
#include <numeric>

#include "compiler/passes.hpp"
#include "lockstep/graph/model_spec.hpp"

namespace lockstep {
namespace {

// Memory that is alive from node `born` to node `last_used`, both included.
struct Block {
  int64_t bytes = 0;  // 0 for a value that needs none of its own
  int born = 0;
  int last_used = 0;
  int64_t offset = 0;
};

// A reshaped value lives in the memory of its source.
std::vector<ValueId> find_owners(const Graph& graph) {
  std::vector<ValueId> owner(graph.values.size());
  std::iota(owner.begin(), owner.end(), 0);
  for (const Node& node : graph.nodes) {
    if (std::holds_alternative<Reshape>(node.op)) {
      owner[node.outputs[0]] = owner[node.inputs[0]];
    }
  }
  return owner;
}

Operand unplaced(const Value& value, const Abilities& abilities) {
  return {.shape = value.shape,
          .type = value.type,
          .format = value.format,
          .narrow = abilities.narrow_storage && value.format != DType::f32};
}

std::vector<Block> find_lifetimes(const Graph& graph, const std::vector<ValueId>& owner,
                                  const Abilities& abilities) {
  std::vector<Block> blocks(graph.values.size());
  const auto create = [&](ValueId id, int at) {
    const int64_t bytes = unplaced(graph.values[id], abilities).bytes();
    blocks[id] = {owner[id] == id ? round_up(bytes, alignment_bytes) : 0, at, at};
  };
  for (const ValueId id : graph.inputs) {
    create(id, -1);
  }
  const int node_count = static_cast<int>(graph.nodes.size());
  for (int at = 0; at < node_count; ++at) {
    for (const ValueId id : graph.nodes[at].inputs) {
      blocks[owner[id]].last_used = at;
    }
    for (const ValueId id : graph.nodes[at].outputs) {
      create(id, at);
    }
  }
  for (const ValueId id : graph.outputs) {
    blocks[owner[id]].last_used = node_count;
  }
  return blocks;
}

// Largest first, each in the lowest gap that is free for its whole life. Returns the arena's size.
int64_t place_blocks(std::vector<Block>& blocks) {
  std::vector<Block*> by_size;
  for (Block& block : blocks) {
    if (block.bytes > 0) {
      by_size.push_back(&block);
    }
  }
  std::stable_sort(by_size.begin(), by_size.end(),
                   [](const Block* a, const Block* b) { return a->bytes > b->bytes; });

  std::vector<const Block*> by_offset;
  int64_t arena_bytes = 0;
  for (Block* block : by_size) {
    for (const Block* other : by_offset) {
      const bool meet = other->born <= block->last_used && block->born <= other->last_used;
      if (meet && other->offset < block->offset + block->bytes) {
        block->offset = std::max(block->offset, other->offset + other->bytes);
      }
    }
    const auto later = [&](const Block* other) { return other->offset > block->offset; };
    by_offset.insert(std::find_if(by_offset.begin(), by_offset.end(), later), block);
    arena_bytes = std::max(arena_bytes, block->offset + block->bytes);
  }
  return arena_bytes;
}

}  // namespace

Schedule plan_memory(const Graph& graph, const std::vector<Order>& orders,
                     const Abilities& abilities) {
  const std::vector<ValueId> owner = find_owners(graph);
  std::vector<Block> blocks = find_lifetimes(graph, owner, abilities);
  Schedule schedule;
  schedule.arena_bytes = place_blocks(blocks);

  const auto operands = [&](const std::vector<ValueId>& ids) {
    std::vector<Operand> list;
    for (const ValueId id : ids) {
      const Value& home = graph.values[owner[id]];
      Operand& operand = list.emplace_back(unplaced(graph.values[id], abilities));
      operand.order = orders[id];
      operand.region = home.region;
      operand.offset = home.region == Region::arena ? blocks[owner[id]].offset
                                                    : home.offset * byte_size(DType::f32);
    }
    return list;
  };
  for (const Node& node : graph.nodes) {
    if (!std::holds_alternative<Reshape>(node.op)) {
      schedule.instructions.push_back(
          {node.op, operands(node.inputs), operands(node.outputs), node.layer});
    }
  }
  schedule.inputs = operands(graph.inputs);
  schedule.outputs = operands(graph.outputs);
  return schedule;
}

}  // namespace lockstep
