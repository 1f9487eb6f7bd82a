#pragma once

#include <string>
#include <vector>

#include "lockstep/graph/graph.hpp"

namespace lockstep {

// Appends formulas to a graph. Its nodes belong to `layer`. A negative axis counts from the end.
class Builder {
 public:
  explicit Builder(Graph& target, std::string layer_name = "");

  Shape shape(ValueId x) const { return graph.shape(x); }
  DType dtype(ValueId x) const { return graph.values[x].dtype; }
  ValueId apply(const Op& op, const std::vector<ValueId>& operands);
  std::vector<ValueId> add_node(const Op& op, const std::vector<ValueId>& operands);

  ValueId map(const ElementwiseFunction& function, ValueId a);
  ValueId map(const ElementwiseFunction& function, ValueId a, ValueId b);
  ValueId add(ValueId a, ValueId b) { return map(Add{}, a, b); }
  ValueId subtract(ValueId a, ValueId b) { return map(Subtract{}, a, b); }
  ValueId multiply(ValueId a, ValueId b) { return map(Multiply{}, a, b); }
  ValueId divide(ValueId a, ValueId b) { return map(Divide{}, a, b); }
  ValueId scale(ValueId x, double factor);
  ValueId shift(ValueId x, double amount) { return map(Shift{amount}, x); }
  ValueId cast(ValueId x, DType dtype);
  // As i32, for Gather and CrossEntropy. An i64 that does not fit stays out of range.
  ValueId indices(ValueId x);

  ValueId constant(float value, const Shape& shape = {}, DType dtype = DType::f32);
  ValueId literal(Tensor tensor);
  ValueId literal(const Shape& shape, const std::vector<float>& values);

  ValueId reshape(ValueId x, Shape shape);  // one extent may be -1
  ValueId detach(ValueId x);
  ValueId broadcast(ValueId x, const Shape& shape);
  ValueId transpose(ValueId x, const std::vector<int>& axes);
  ValueId slice(ValueId x, int axis, int64_t first, int64_t count, int64_t step = 1);
  ValueId pad(ValueId x, int axis, int64_t before, int64_t after);  // with zeros
  ValueId concat(const std::vector<ValueId>& parts, int axis);

  // Over the axes [first_axis, end_axis), which stay with extent 1.
  ValueId sum(ValueId x, int first_axis, int end_axis);
  ValueId mean(ValueId x, int first_axis, int end_axis);
  // Undoes broadcasting.
  ValueId sum_to(ValueId x, const Shape& shape);

  // x {..., K} times one matrix {K, N}, or {N, K} if `transposed`, to {..., N}.
  ValueId times_matrix(ValueId x, ValueId matrix, bool transposed = false);

  Graph& graph;
  std::string layer;

 private:
  int checked_axis(ValueId x, int axis) const;
};

// What an op's vjp() works with: the forward node, and the gradient `dy` of its first output.
class BackwardBuilder : public Builder {
 public:
  BackwardBuilder(Graph& target, const Node& forward, ValueId gradient)
      : Builder(target, forward.layer), node(forward), dy(gradient) {}

  ValueId in(int i) const { return node.inputs[i]; }
  ValueId out(int i) const { return node.outputs[i]; }

  // Output i of one node that gives the gradients of all inputs. The first call adds that node.
  ValueId jointly(const Op& op, const std::vector<ValueId>& operands, int i);

  const Node& node;
  const ValueId dy;

 private:
  std::vector<ValueId> joint_;
};

}  // namespace lockstep
