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

  // Converts a result to the first output's dtype, unless that is a float.
  template <class T>
  double cast_to_output(T value) const {
    auto result = static_cast<double>(value);
    if (const DType dtype = graph.values[node.outputs[0]].dtype; !is_float(dtype)) {
      visit_dtype(dtype, [&]<class To>() { result = static_cast<double>(cast_to<To>(value)); });
    }
    return result;
  }

  // Specialised for each op in ops/; without that, the linker names the op.
  template <class OpType>
  void compute(const OpType& op) const;
};

}  // namespace lockstep
