#include "backend/reference/node.hpp"

namespace lockstep {

template <>
void ReferenceNode::compute(const MatMul& op) const {
  const int64_t rows = out_shape()[out_shape().size() - 2];
  const int64_t columns = out_shape().back();
  const int64_t inner = std::ssize(in(0)) * columns / out_size();
  for (int64_t at = 0; at < out_size(); ++at) {
    const int64_t m = at / columns % rows;
    const int64_t n = at % columns;
    const double* a = &in(0)[at / (rows * columns) * rows * inner];
    const double* b = &in(1)[at / (rows * columns) * inner * columns];
    for (int64_t k = 0; k < inner; ++k) {
      out(0)[at] += a[op.transpose_a ? k * rows + m : m * inner + k] *
                    b[op.transpose_b ? n * inner + k : k * columns + n];
    }
  }
}

}  // namespace lockstep
