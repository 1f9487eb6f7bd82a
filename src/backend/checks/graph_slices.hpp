#pragma once

// Relates a fused schedule to the graph that it came from. It knows no fusion: it relies only on
// the passes' rule that a value keeps its id.

#include <vector>

#include "lockstep/compiler/schedule.hpp"

namespace lockstep {

// The part of a graph that one instruction computes, as a graph of its own.
struct GraphSlice {
  Graph graph;
  // For each input of `graph`, its value in the whole graph: an input there, or an earlier result.
  std::vector<ValueId> sources;
  // The outputs of `graph` are these values of the whole graph, then these parameters' gradients.
  std::vector<ValueId> results;
  std::vector<int> parameters;
};

// One for each instruction. That of a cast or a copy which a pass added has no outputs.
std::vector<GraphSlice> slice_graph(const Graph& graph, const Schedule& schedule);

// A value in row-major order and in the graph's shape, without any padding. `read` gives the
// elements of an instruction's output, which is dense.
std::vector<float> read_value(const Graph& graph, const Schedule& schedule, ValueId id,
                              const std::function<std::vector<float>(const Operand&)>& read);

}  // namespace lockstep
