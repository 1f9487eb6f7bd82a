#pragma once

#include "lockstep/backend/reference/reference.hpp"

namespace lockstep {

using Numbers = std::vector<double>;

// The index in `from` of the element that is broadcast to index `at` of `to`.
int64_t broadcast_index(const Shape& from, const Shape& to, int64_t at);

Numbers log_softmax(const Numbers& logits, int64_t row, int64_t classes);

// One node of the float64 reference. Its outputs start as zeros.
struct ReferenceNode {
  const Graph& graph;
  const Node& node;
  const StepConstants& constants;
  const GrainSpan& span;
  ReferenceValues& values;

  const Numbers& in(int i) const { return values[node.inputs[i]]; }
  Numbers& out(int i) const { return values[node.outputs[i]]; }
  const Shape& in_shape(int i) const { return graph.values[node.inputs[i]].shape; }
  const Shape& out_shape() const { return graph.values[node.outputs[0]].shape; }
  int64_t out_size() const { return std::ssize(out(0)); }

  // reference_rows.cpp
  void compute(const LayerNorm& op) const;
  void compute(const LayerNormGrad& op) const;
  void compute(const Softmax& op) const;
  void compute(const SoftmaxGrad& op) const;
  void compute(const Attention& op) const;
  void compute(const AttentionGrad& op) const;
  void compute(const NearestCode& op) const;
  void compute(const NearestCodeGrad& op) const;

  // reference_copies.cpp
  void compute(const Strided& op) const;
  void compute(const StridedGrad& op) const;
  void compute(const Concat& op) const;
  void compute(const Gather& op) const;
  void compute(const GatherGrad& op) const;
  void compute(const Convert& op) const;
  void compute(const ActivationStats& op) const;
};

}  // namespace lockstep
