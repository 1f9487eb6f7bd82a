// Sums along axes.

#include <algorithm>
#include <array>

#include "backend/cpu/kernel.hpp"
#include "backend/cpu/lanes.hpp"

namespace lockstep::cpu {
namespace {

// Runs of rows are added first to last, and the runs' sums first to last in double.
template <class V>
LOCKSTEP_INLINE void sum_columns(const float* x, int64_t rows, int64_t width, double* totals,
                                 float* y) {
  constexpr int64_t run = 16;
  std::fill_n(totals, width, 0.0);
  for (int64_t first = 0; first < rows; first += run) {
    const int64_t end = std::min(rows, first + run);
    for_columns<V>(0, width, [&](auto columns) {
      V sums = {};
      for (int64_t row = first; row < end; ++row) {
        sums += columns.of(x + row * width);
      }
      columns.set(y, sums);
    });
    for (int64_t column = 0; column < width; ++column) {
      totals[column] += y[column];
    }
  }
  std::copy_n(totals, width, y);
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
  const auto run = [&instruction, extents](const Context& ctx) {
    const float* x = ctx.at(instruction.inputs[0]);
    float* y = ctx.at(instruction.outputs[0]);
    auto* totals = reinterpret_cast<double*>(ctx.scratch);
    with_simd([=]<class V>() {
      const auto [outer, summed, inner] = extents;
      for (int64_t o = 0; o < outer; ++o) {
        const float* terms = x + o * summed * inner;
        if (inner == 1) {
          y[o] = row_sum<V>(summed, [&](auto columns) { return columns.of(terms); });
        } else {
          sum_columns<V>(terms, summed, inner, totals, y + o * inner);
        }
      }
    });
  };
  return {run, extents[2] * byte_size(DType::f64)};
}

}  // namespace lockstep::cpu
