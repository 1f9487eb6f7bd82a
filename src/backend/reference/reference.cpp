#include "lockstep/backend/reference/reference.hpp"

#include <algorithm>
#include <cmath>

#include "backend/reference/node.hpp"

namespace lockstep {

int64_t broadcast_index(const Shape& from, const Shape& to, int64_t at) {
  int64_t index = 0;
  int64_t stride = 1;
  for (size_t back = 1; back <= from.size(); ++back) {
    const int64_t extent = to[to.size() - back];
    index += at % extent % from[from.size() - back] * stride;
    stride *= from[from.size() - back];
    at /= extent;
  }
  return index;
}

Numbers log_softmax(const Numbers& logits, int64_t row, int64_t classes) {
  Numbers logs(logits.begin() + row * classes, logits.begin() + (row + 1) * classes);
  const double largest = *std::max_element(logs.begin(), logs.end());
  double sum = 0;
  for (const double logit : logs) {
    sum += std::exp(logit - largest);
  }
  for (double& logit : logs) {
    logit -= largest + std::log(sum);
  }
  return logs;
}

std::vector<double> widened(const Tensor& tensor) {
  std::vector<double> values;
  visit_dtype(tensor.dtype,
              [&]<class T>() { values.assign(tensor.as<T>().begin(), tensor.as<T>().end()); });
  return values;
}

ReferenceValues reference_leaves(const Graph& graph, const ModelState& state, const Grain& grain) {
  ReferenceValues values(graph.values.size());
  for (size_t id = 0; id < values.size(); ++id) {
    const Value& value = graph.values[id];
    if (value.region != Region::arena) {
      const auto& flat = value.region == Region::parameters ? state.parameters : state.buffers;
      const auto first = flat.begin() + graph.first_float(static_cast<ValueId>(id));
      values[id].assign(first, first + element_count(value.shape));
    }
  }
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    values[graph.inputs[i]] = widened(grain.inputs.at(i));
  }
  return values;
}

void run_reference(const Graph& graph, const StepConstants& constants, const GrainSpan& span,
                   ReferenceValues& values) {
  for (const Node& node : graph.nodes) {
    for (const ValueId id : node.outputs) {
      values[id].assign(element_count(graph.shape(id)), 0);
    }
    const ReferenceNode reference = {graph, node, constants, span, values};
    std::visit([&](const auto& op) { reference.compute(op); }, node.op);
  }
}

}  // namespace lockstep
