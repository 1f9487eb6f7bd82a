#include "backend/reference/node.hpp"
#include "lockstep/backend/op_math.hpp"

namespace lockstep {
namespace {

// Calls visit(input index, weight index, output index) for each product of a convolution.
template <class Visit>
void for_each_product(const Conv& op, const Shape& x, const Shape& weights, const Shape& y,
                      Visit visit) {
  const int64_t filter_size = weights[1] * weights[2] * weights[3];
  for (int64_t at = 0; at < element_count(y); ++at) {
    const int64_t n = at / (y[1] * y[2] * y[3]);
    const int64_t k = at / (y[2] * y[3]) % y[1];
    const int64_t first_channel = k / (y[1] / op.groups) * weights[1];
    for (int64_t r = 0; r < weights[2]; ++r) {
      for (int64_t s = 0; s < weights[3]; ++s) {
        const int64_t h = op.window.rows.input_at(at / y[3] % y[2], r);
        const int64_t w = op.window.columns.input_at(at % y[3], s);
        if (h < 0 || h >= x[2] || w < 0 || w >= x[3]) {
          continue;
        }
        for (int64_t c = 0; c < weights[1]; ++c) {
          visit(((n * x[1] + first_channel + c) * x[2] + h) * x[3] + w,
                k * filter_size + (c * weights[2] + r) * weights[3] + s, at);
        }
      }
    }
  }
}

// The input index of one tap of a pool's output, or -1 in the padding.
int64_t pool_tap(const Window& window, const Shape& x, const Shape& y, int64_t at, int64_t tap) {
  const int64_t h = window.rows.input_at(at / y[3] % y[2], tap / window.columns.size);
  const int64_t w = window.columns.input_at(at % y[3], tap % window.columns.size);
  const bool inside = h >= 0 && h < x[2] && w >= 0 && w < x[3];
  return inside ? (at / (y[2] * y[3]) * x[2] + h) * x[3] + w : -1;
}

}  // namespace

template <>
void ReferenceNode::compute(const Conv& op) const {
  for_each_product(op, in_shape(0), in_shape(1), out_shape(),
                   [&](int64_t x, int64_t w, int64_t y) { out(0)[y] += in(0)[x] * in(1)[w]; });
}

template <>
void ReferenceNode::compute(const ConvInputGrad& op) const {
  for_each_product(op.conv, out_shape(), in_shape(1), in_shape(0),
                   [&](int64_t x, int64_t w, int64_t y) { out(0)[x] += in(0)[y] * in(1)[w]; });
}

template <>
void ReferenceNode::compute(const ConvWeightGrad& op) const {
  for_each_product(op.conv, in_shape(0), out_shape(), in_shape(1),
                   [&](int64_t x, int64_t w, int64_t y) { out(0)[w] += in(0)[x] * in(1)[y]; });
}

template <>
void ReferenceNode::compute(const MaxPool& op) const {
  for (int64_t at = 0; at < out_size(); ++at) {
    bool first = true;
    for (int64_t tap = 0; tap < op.window.rows.size * op.window.columns.size; ++tap) {
      const int64_t index = pool_tap(op.window, in_shape(0), out_shape(), at, tap);
      if (index >= 0 && (first || beats(in(0)[index], out(0)[at]))) {
        out(0)[at] = in(0)[index];
        out(1)[at] = double(tap);
        first = false;
      }
    }
  }
}

template <>
void ReferenceNode::compute(const MaxPoolGrad& op) const {
  for (int64_t at = 0; at < std::ssize(in(0)); ++at) {
    out(0)[pool_tap(op.window, op.input, in_shape(0), at, int64_t(in(1)[at]))] += in(0)[at];
  }
}

}  // namespace lockstep
