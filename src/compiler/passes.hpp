#pragma once

#include <vector>

#include "lockstep/compiler/schedule.hpp"

// The passes of lower(), in their order.

namespace lockstep {

// Folds a ReLU, a residual or a max pool into the batch norm before it, forward and backward.
void fuse_norms(Graph& graph, const Abilities& abilities);

// In half precision, gives each value its format, and adds the copies that round factors to it.
void choose_formats(Graph& graph);

// Folds biases into products, and products and gathers into the sums of their gradients.
void fuse_products(Graph& graph, const Abilities& abilities);

// Gives each value its memory order, and adds a Relayout where an op needs the other one.
std::vector<Order> choose_orders(Graph& graph);

// Gives each value its place. Values that are never alive together share memory.
Schedule plan_memory(const Graph& graph, const std::vector<Order>& orders,
                     const Abilities& abilities);

}  // namespace lockstep
