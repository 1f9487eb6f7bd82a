#pragma once

#include <vector>

#include "lockstep/graph/graph.hpp"

namespace lockstep {

// C++ does not say whether add(f(x), g(x)) calls f or g first, and compilers differ. But the order
// of the nodes decides the order in which gradients are added, and which fusions are possible.
// This gives the nodes from `first` on an order that follows from their dataflow alone. They
// compute `results`, or are sinks: totals, gradients and statistics.
//
// A node moves only among its neighbours of the same layer, and never past a sink, so the order of
// statements is otherwise kept. An expression must therefore not create two layers or parameters
// as the arguments of one call.
void canonicalize_order(Graph& graph, size_t first, const std::vector<ValueId>& results);

}  // namespace lockstep
