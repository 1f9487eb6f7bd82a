#include "backend/reference/node.hpp"

namespace lockstep {

template <>
void ReferenceNode::compute(const Elementwise& op) const {
  const bool in_integers = !node.inputs.empty() && !is_float(graph.values[node.inputs[0]].dtype);
  visit_function(op, [&]<class Function>(Function function) {
    for (int64_t at = 0; at < out_size(); ++at) {
      double x[2] = {};
      for (int i = 0; i < std::ssize(node.inputs); ++i) {
        x[i] = in(i)[broadcast_index(in_shape(i), out_shape(), at)];
      }
      if constexpr (TakesIntegers<Function>) {
        if (in_integers) {
          out(0)[at] = cast_to_output(evaluate(function, int64_t(x[0]), int64_t(x[1])));
          continue;
        }
      }
      out(0)[at] = cast_to_output(evaluate(function, x[0], x[1]));
    }
  });
}

}  // namespace lockstep
