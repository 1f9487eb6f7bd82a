// Sums along axes.

#include <algorithm>
#include <array>

#include "backend/cpu/kernel.hpp"
#include "backend/cpu/lanes.hpp"

namespace lockstep::cpu {
namespace {

constexpr int64_t max_columns = 1024;

// Runs of rows are added first to last, and the runs' sums first to last in double.
template <class V>
LOCKSTEP_INLINE void sum_columns(const float* x, int64_t stride, int64_t rows, int64_t width,
                                 float* y) {
  constexpr int64_t run = 16;
  double totals[max_columns];
  std::fill_n(totals, width, 0.0);
  for (int64_t first = 0; first < rows; first += run) {
    const int64_t end = std::min(rows, first + run);
    for_columns<V>(0, width, [&](auto columns) {
      V sums = {};
      for (int64_t row = first; row < end; ++row) {
        sums += columns.of(x + row * stride);
      }
      columns.set(y, sums);
    });
    for (int64_t column = 0; column < width; ++column) {
      totals[column] += y[column];
    }
  }
  std::copy_n(totals, width, y);
}

// From x {outer, summed, inner} to y {outer, segments, inner}, for segments of `length` terms.
void sum_segments(const Context& ctx, const std::array<int64_t, 3>& extents, int64_t length,
                  const float* x, float* y) {
  const int64_t summed = extents[1];
  const int64_t inner = extents[2];
  const int64_t segments = ceil_div(summed, length);
  const int64_t bands = ceil_div(inner, max_columns);
  const int64_t cost = std::min(length, summed) * std::min(inner, max_columns);
  ctx.share(extents[0] * segments * bands, cost, [&](Piece piece) {
    with_simd([=]<class V>() {
      if (inner == 1 && segments == 1) {
        for (int64_t row = piece.first; row < piece.end; ++row) {
          y[row] = row_sum<V>(summed, [&](auto columns) { return columns.of(x + row * summed); });
        }
        return;
      }
      for (int64_t item = piece.first; item < piece.end; ++item) {
        const int64_t row = item / bands;
        const int64_t column = item % bands * max_columns;
        const int64_t first = row % segments * length;
        const int64_t count = std::min(length, summed - first);
        const float* terms = x + (row / segments * summed + first) * inner + column;
        if (inner == 1) {
          y[row] = row_sum<V>(count, [&](auto columns) { return columns.of(terms); });
        } else {
          sum_columns<V>(terms, inner, count, std::min(max_columns, inner - column),
                         y + row * inner + column);
        }
      }
    });
  });
}

// Unsigned, so that an overflow wraps around. The order of the terms then cannot matter.
template <class Unsigned>
Kernel integer_sum(const std::array<int64_t, 3>& extents, const Operand& x, const Operand& y) {
  return {[&x, &y, summed = extents[1], inner = extents[2]](const Context& ctx) {
    std::fill_n(ctx.at<Unsigned>(y), y.size(), 0);
    for (int64_t i = 0, count = x.size(); i < count; ++i) {
      ctx.at<Unsigned>(y)[i / (summed * inner) * inner + i % inner] += ctx.at<Unsigned>(x)[i];
    }
  }};
}

}  // namespace

template <>
Kernel make_kernel(const Sum& op, const Instruction& instruction) {
  const std::array<int64_t, 3> extents = op.extents(instruction.inputs[0].shape);
  if (const DType dtype = instruction.inputs[0].dtype; dtype != DType::f32) {
    const auto make = dtype == DType::i32 ? integer_sum<uint32_t> : integer_sum<uint64_t>;
    return make(extents, instruction.inputs[0], instruction.outputs[0]);
  }
  // A long sum is cut into segments, by its shape alone, so that a team has several to share.
  const int64_t length = std::max<int64_t>(256, 32768 / extents[2]);
  const std::array partial = {extents[0], ceil_div(extents[1], length), extents[2]};
  const auto run = [=, &x = instruction.inputs[0],
                    &y = instruction.outputs[0]](const Context& ctx) {
    if (partial[1] == 1) {
      return sum_segments(ctx, extents, length, ctx.at(x), ctx.at(y));
    }
    auto* sums = reinterpret_cast<float*>(ctx.scratch);
    sum_segments(ctx, extents, length, ctx.at(x), sums);
    sum_segments(ctx, partial, partial[1], sums, ctx.at(y));
  };
  return {run, partial[1] == 1 ? 0 : partial[0] * partial[1] * partial[2] * byte_size(DType::f32)};
}

}  // namespace lockstep::cpu
