#pragma once

#include <set>
#include <vector>

#include "lockstep/comm/world.hpp"
#include "lockstep/graph/graph.hpp"
#include "lockstep/graph/model_spec.hpp"

// Muon, as torch.optim.Muon with adjust_lr_fn="match_rms_adamw". A tensor of more than two axes
// counts as a matrix with a row for each index of the first.

namespace lockstep {

bool is_matrix(const Shape& shape);

// The offsets of the parameters that a forward graph uses only in hidden layers: in products or
// convolutions with another such layer, or an embedding, before them, and another after them.
std::set<int64_t> hidden_layer_parameters(const Graph& forward);

// Replaces directions with their nearest orthogonal matrices, approximately.
struct Orthogonalization {
  Graph graph;
  std::vector<Value> directions;  // which the graph reads, and its outputs replace
};

// For the parameters in `own` with TensorSpec::is_muon_matrix. Their directions count from its
// start. `products` is the dtype of their operands.
Orthogonalization orthogonalization(const ModelSpec& spec, Range own, DType products);

}  // namespace lockstep
