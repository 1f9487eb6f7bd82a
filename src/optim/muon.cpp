#include "lockstep/optim/muon.hpp"

#include <algorithm>
#include <cmath>

#include "lockstep/graph/builder.hpp"

namespace lockstep {
namespace {

// What a value of a forward graph is computed from.
struct Provenance {
  bool has_samples = false;
  bool is_after_layer = false;
  std::set<ValueId> weights;  // for a value without samples
};

// The weights that the node multiplies with the samples, or looks up.
std::set<ValueId> layer_weights(const Node& node, const std::vector<Provenance>& values) {
  if (is_one_of<Gather>(node.op) && values[node.inputs[1]].has_samples) {
    return values[node.inputs[0]].weights;
  }
  if (!is_one_of<MatMul, Conv, ConvInputGrad>(node.op)) {
    return {};
  }
  const Provenance& a = values[node.inputs[0]];
  const Provenance& b = values[node.inputs[1]];
  return a.has_samples ? b.weights : b.has_samples ? a.weights : std::set<ValueId>();
}

// Five steps of the quintic Newton-Schulz iteration, on a matrix of norm 1 or less. The Gram matrix
// is taken along the shorter axis.
ValueId newton_schulz(Builder& b, ValueId x) {
  const bool is_tall = b.shape(x)[0] > b.shape(x)[1];
  for (int step = 0; step < 5; ++step) {
    const ValueId gram = b.apply(MatMul{is_tall, !is_tall}, {x, x});
    const ValueId quadratic = b.scale(b.apply(MatMul{}, {gram, gram}), 2.0315);
    const ValueId factor = b.add(b.scale(gram, -4.775), quadratic);
    const ValueId product = b.apply(MatMul{}, {is_tall ? x : factor, is_tall ? factor : x});
    x = b.add(b.scale(x, 3.4445), product);
  }
  return x;
}

}  // namespace

bool is_matrix(const Shape& shape) {
  return shape.size() >= 2 && shape[0] > 1 && element_count(shape) > shape[0];
}

std::set<int64_t> hidden_layer_parameters(const Graph& forward) {
  std::vector<Provenance> values(forward.values.size());
  for (ValueId id = 0; id < std::ssize(values); ++id) {
    values[id].has_samples = std::ranges::count(forward.inputs, id) > 0;
    if (forward.values[id].region != Region::arena && is_matrix(forward.shape(id))) {
      values[id].weights = {id};
    }
  }
  for (const Node& node : forward.nodes) {
    Provenance result = {.is_after_layer = !layer_weights(node, values).empty()};
    for (const ValueId id : node.inputs) {
      result.has_samples |= values[id].has_samples;
      result.is_after_layer |= values[id].is_after_layer;
      result.weights.insert(values[id].weights.begin(), values[id].weights.end());
    }
    if (result.has_samples) {
      result.weights.clear();
    }
    for (const ValueId id : node.outputs) {
      values[id] = result;
    }
  }

  std::vector<bool> is_before_layer(values.size());
  std::set<int64_t> hidden;
  std::set<int64_t> outer;
  for (auto node = forward.nodes.rbegin(); node != forward.nodes.rend(); ++node) {
    const std::set<ValueId> weights = layer_weights(*node, values);
    const bool feeds_layer =
        std::ranges::any_of(node->outputs, [&](ValueId id) { return bool(is_before_layer[id]); });
    const bool follows_layer =
        std::ranges::any_of(node->inputs, [&](ValueId id) { return values[id].is_after_layer; });
    const bool is_hidden = feeds_layer && follows_layer && !is_one_of<Gather>(node->op);
    for (const ValueId id : weights) {
      if (forward.values[id].region == Region::parameters) {
        (is_hidden ? hidden : outer).insert(forward.first_float(id));
      }
    }
    for (const ValueId id : node->inputs) {
      is_before_layer[id] = is_before_layer[id] || feeds_layer || !weights.empty();
    }
  }
  std::erase_if(hidden, [&](int64_t offset) { return outer.contains(offset); });
  return hidden;
}

Orthogonalization orthogonalization(const ModelSpec& spec, Range own, DType products) {
  Orthogonalization result;
  Graph& graph = result.graph;
  graph.autocast_dtype = products;
  for (const TensorSpec& tensor : spec.parameters) {
    if (!tensor.is_muon_matrix || tensor.offset < own.first || tensor.offset >= own.end()) {
      continue;
    }
    const Shape shape = {tensor.shape[0], tensor.size() / tensor.shape[0]};
    const ValueId direction =
        graph.add_weights(shape, Region::directions, tensor.offset - own.first);
    result.directions.push_back(graph.values[direction]);
    Builder b(graph, tensor.name);
    graph.keeps_fp32 = true;
    const ValueId norm = b.map(Sqrt{}, b.sum(b.multiply(direction, direction), 0, 2));
    const ValueId normalized = b.divide(direction, b.map(Clip{1e-7F, INFINITY}, norm));
    graph.keeps_fp32 = false;
    const ValueId orthogonal = newton_schulz(b, normalized);
    // The step then has the root mean square of AdamW's, so one rate serves both.
    graph.keeps_fp32 = true;
    const double factor = 0.2 * std::sqrt(static_cast<double>(std::ranges::max(shape)));
    graph.outputs.push_back(b.map(Scale{factor}, orthogonal));
  }
  return result;
}

}  // namespace lockstep
