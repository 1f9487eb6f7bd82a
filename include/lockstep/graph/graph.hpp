#pragma once

#include <functional>
#include <string>
#include <vector>

#include "lockstep/core/half.hpp"
#include "lockstep/core/tensor.hpp"
#include "lockstep/graph/ops.hpp"

namespace lockstep {

using ValueId = int;
inline constexpr ValueId no_value = -1;

// The memory that a value lives in. Inputs and computed values share a worker's arena.
enum class Region { arena, parameters, buffers };

struct Value {
  Shape shape;
  DType type = DType::f32;
  Region region = Region::arena;
  int64_t offset = 0;         // of a parameter or buffer, in floats
  DType format = DType::f32;  // set by lower()
};

struct Node {
  Op op;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  std::string layer;        // for messages and profiles
  bool keeps_fp32 = false;  // in half precision too
};

// The work on one grain, with static shapes. Nodes stand in an order in which they can run.
struct Graph {
  std::vector<Value> values;
  std::vector<Node> nodes;
  std::vector<ValueId> inputs;        // filled from Grain::inputs, in order
  std::vector<ValueId> outputs;       // copied back to the host
  DType product_format = DType::f32;  // of the factors of products and convolutions
  bool keeps_fp32 = false;  // given to the nodes that are added, and so to their derivatives

  Graph();
  Graph(const Graph&);
  Graph(Graph&&) noexcept;
  Graph& operator=(const Graph&);
  Graph& operator=(Graph&&) noexcept;
  ~Graph();  // these six are out of line because they are slow to compile

  ValueId add_value(Value value);
  ValueId add_input(Shape shape, DType type);

  // Appends a node and returns its outputs. Refuses shapes that the op cannot take.
  std::vector<ValueId> add_node(Op op, std::vector<ValueId> operands, std::string layer);
  // The same, for the first output.
  ValueId apply(Op op, std::vector<ValueId> operands, std::string layer);

  Shape shape(ValueId id) const { return values[id].shape; }
};

// Receives a leaf's place in `leaves` and its finished gradient.
using GradientSink = std::function<void(int leaf, ValueId gradient)>;

// Appends the backward pass from `result`, whose gradient is `seed`. `sink` is called as soon as a
// leaf's gradient is complete, and not at all for a leaf that `result` does not depend on.
// Gradients that no leaf needs are left out.
void differentiate(Graph& graph, ValueId result, ValueId seed, const std::vector<ValueId>& leaves,
                   const GradientSink& sink);

// Multiplications and additions of the matrix products, convolutions and attention.
double count_flops(const Graph& graph);

}  // namespace lockstep
