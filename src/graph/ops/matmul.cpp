#include "lockstep/graph/ops/matmul.hpp"

#include <algorithm>

#include "lockstep/graph/builder.hpp"

namespace lockstep {

OpFacts MatMul::facts(Inputs& in) const {
  const Shape& a = in[0];
  const Shape& b = in[1];
  in.require(a.size() >= 2 && a.size() == b.size() && std::equal(a.begin(), a.end() - 2, b.begin()),
             "two matrices, or equal stacks of them");
  const size_t rows = a.size() - 2;
  const size_t columns = a.size() - 1;
  in.require(a[transpose_a ? rows : columns] == b[transpose_b ? columns : rows],
             "equal inner sizes");
  Shape y = a;
  y[rows] = a[transpose_a ? columns : rows];
  y[columns] = b[transpose_b ? rows : columns];
  const Samples samples = transpose_a && a.size() == 2 ? Samples::mixed : Samples::separate;
  std::vector<TensorType> outputs = {{y}};
  if (fused == Fused::gelu_and_input) {
    outputs.push_back({y});
  } else if (fused == Fused::sums_of_a || fused == Fused::sums_of_b) {
    outputs.push_back({{y[fused == Fused::sums_of_a ? rows : columns]}});
  }
  return {
      outputs, {Autocast::half, {0, 1}}, Needs::row_major, samples, 2 * in.size(0) * y[columns]};
}

ValueId MatMul::vjp(BackwardBuilder& b, int i) const {
  if (i == 0) {
    return transpose_a ? b.apply(MatMul{transpose_b, true}, {b.in(1), b.dy})
                       : b.apply(MatMul{false, !transpose_b}, {b.dy, b.in(1)});
  }
  return transpose_b ? b.apply(MatMul{true, transpose_a}, {b.dy, b.in(0)})
                     : b.apply(MatMul{!transpose_a, false}, {b.in(0), b.dy});
}

}  // namespace lockstep
