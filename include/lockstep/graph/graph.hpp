#pragma once

#include <functional>
#include <string>
#include <vector>

#include "lockstep/graph/ops.hpp"

namespace lockstep {

// The memory that a value lives in. Inputs and computed values share a worker's arena. The
// directions are the optimizer's second slot, which only Muon's element-wise ops read.
enum class Region { arena, parameters, buffers, directions };

struct Value : TensorType {
  Region region = Region::arena;
  int64_t offset = 0;  // of its storage in the region, in bytes; in the arena, set by lower()

  // The rest is set by the compiler's passes.
  ValueId base = no_value;        // for a view, the value whose storage it shares
  DType rounded_to = DType::f32;  // for half precision that is emulated in f32
  // A copy of weights in another dtype or memory format, which the device keeps up to date.
  bool is_weight_copy = false;
};

// An AddGradient or AddMoments that another node's kernel does as it writes its own outputs.
struct Epilogue {
  Op op;
  std::vector<int> outputs;  // which of that node's outputs are the op's inputs
};

struct Node {
  Op op;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  std::string layer;        // for messages and profiles
  bool keeps_fp32 = false;  // autocast leaves it alone
  std::vector<Epilogue> epilogues = {};
};

// The work on one grain, with static shapes. Nodes are in an order in which they can run.
struct Graph {
  std::vector<Value> values;
  std::vector<Node> nodes;
  std::vector<ValueId> inputs;        // filled from Grain::inputs, in order
  std::vector<ValueId> outputs;       // copied back to the host
  DType autocast_dtype = DType::f32;  // of the operands of matrix products and convolutions
  bool keeps_fp32 = false;  // given to the nodes that are added, and so to their derivatives

  Graph();
  Graph(const Graph&);
  Graph(Graph&&) noexcept;
  Graph& operator=(const Graph&);
  Graph& operator=(Graph&&) noexcept;
  ~Graph();  // these six are out of line because they are slow to compile

  ValueId add_value(Value value);
  ValueId add_input(Shape shape, DType dtype);
  // A parameter or a buffer, which starts `first_float` floats into its region.
  ValueId add_weights(Shape shape, Region region, int64_t first_float);

  // Appends a node and returns its outputs. Refuses inputs that the op cannot take.
  std::vector<ValueId> add_node(Op op, std::vector<ValueId> operands, std::string layer);
  // The same, for the first output.
  ValueId apply(Op op, std::vector<ValueId> operands, std::string layer);

  Shape shape(ValueId id) const { return values[id].shape; }
  // The value that owns the storage: `id`, or its base.
  ValueId storage(ValueId id) const { return values[id].base == no_value ? id : values[id].base; }
  // Of a parameter or a buffer, as add_weights() took it.
  int64_t first_float(ValueId id) const { return values[id].offset / byte_size(DType::f32); }
  OpFacts facts(const Node& node) const;
};

// Receives a leaf's index in `leaves` and its finished gradient.
using GradientSink = std::function<void(int leaf, ValueId gradient)>;

// Appends the backward pass from `result`, whose gradient is `seed`. `sink` is called as soon as a
// leaf's gradient is complete, and not at all for a leaf that `result` does not depend on.
// Gradients that no leaf needs are left out.
void differentiate(Graph& graph, ValueId result, ValueId seed, const std::vector<ValueId>& leaves,
                   const GradientSink& sink);

// Keeps the nodes that `results` or the totals depend on.
void remove_dead_nodes(Graph& graph, const std::vector<ValueId>& results);

// The sum of the nodes' OpFacts::flops.
double count_flops(const Graph& graph);

}  // namespace lockstep
