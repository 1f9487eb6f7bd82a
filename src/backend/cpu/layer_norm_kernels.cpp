// Layer norm. Each pass goes over a few rows before the next begins, so that the processor can
// overlap their sums; row_sum() gives the order within a row.

#include <algorithm>

#include "backend/cpu/kernel.hpp"
#include "backend/cpu/lanes.hpp"
#include "backend/cpu/partial_sums.hpp"
#include "lockstep/backend/op_math.hpp"

namespace lockstep::cpu {
namespace {

constexpr int64_t rows_together = 8;

struct NormedRows {
  int64_t rows;
  int64_t width;
  const float* x;
  const float* weight;
  float* mean;
  float* inverse;  // 1 / standard deviation

  // Rows of x with mean 0 and variance 1.
  template <class Columns>
  LOCKSTEP_INLINE auto unit(int64_t row, Columns columns) const {
    return (columns.of(x + row * width) - mean[row]) * inverse[row];
  }
};

template <class V>
LOCKSTEP_INLINE void normalise_rows(const NormedRows& in, int64_t first, int64_t end, float epsilon,
                                    const float* bias, float* y) {
  const int64_t width = in.width;
  const auto count = static_cast<float>(width);
  for (int64_t row = first; row < end; ++row) {
    const float* x = in.x + row * width;
    in.mean[row] = row_sum<V>(width, [&](auto columns) { return columns.of(x); }) / count;
  }
  for (int64_t row = first; row < end; ++row) {
    const auto squares = [&](auto columns) {
      const V centred = columns.of(in.x + row * width) - in.mean[row];
      return centred * centred;
    };
    in.inverse[row] = inverse_deviation(row_sum<V>(width, squares) / count, epsilon);
  }
  for_columns<V>(0, width, [&](auto columns) {
    const V weights = columns.of(in.weight);
    const V biases = columns.of(bias);
    for (int64_t row = first; row < end; ++row) {
      columns.set(y + row * width, mul_add(in.unit(row, columns), weights, biases));
    }
  });
}

// Writes dx, and adds these rows' terms, first to last, to dweight and dbias.
template <class V>
LOCKSTEP_INLINE void backward_rows(const NormedRows& in, int64_t first, int64_t end,
                                   const float* dy, float* dx, float* dweight, float* dbias) {
  const int64_t width = in.width;
  float offsets[rows_together];
  float slopes[rows_together];
  for (int64_t row = first; row < end; ++row) {
    const auto dunit = [&](auto columns) {
      return columns.of(dy + row * width) * columns.of(in.weight);
    };
    const auto along_unit = [&](auto columns) { return dunit(columns) * in.unit(row, columns); };
    offsets[row - first] = row_sum<V>(width, dunit) / static_cast<float>(width);
    slopes[row - first] = row_sum<V>(width, along_unit) / static_cast<float>(width);
  }
  for_columns<V>(0, width, [&](auto columns) {
    const V weights = columns.of(in.weight);
    V weight_sums = {};
    V bias_sums = {};
    for (int64_t row = first; row < end; ++row) {
      const V unit = in.unit(row, columns);
      const V gradient = columns.of(dy + row * width);
      const V along = mul_add(slopes[row - first], unit, splat<V>(offsets[row - first]));
      columns.set(dx + row * width, (gradient * weights - along) * in.inverse[row]);
      weight_sums = mul_add(gradient, unit, weight_sums);
      bias_sums += gradient;
    }
    columns.set(dweight, columns.of(dweight) + weight_sums);
    columns.set(dbias, columns.of(dbias) + bias_sums);
  });
}

}  // namespace

template <>
Kernel make_kernel(const LayerNorm& op, const Instruction& instruction) {
  return {[&op, &in = instruction.inputs, &out = instruction.outputs](const Context& ctx) {
    const NormedRows rows = {out[1].size(), in[1].size(),   ctx.at(in[0]),
                             ctx.at(in[1]), ctx.at(out[1]), ctx.at(out[2])};
    const float* bias = ctx.at(in[2]);
    float* y = ctx.at(out[0]);
    ctx.share(rows.rows, 3 * rows.width, [&](Piece piece) {
      with_simd([=, epsilon = op.epsilon]<class V>() {
        for (int64_t first = piece.first; first < piece.end; first += rows_together) {
          const int64_t end = std::min(piece.end, first + rows_together);
          normalise_rows<V>(rows, first, end, epsilon, bias, y);
        }
      });
    });
  }};
}

template <>
Kernel make_kernel(const LayerNormGrad& /*op*/, const Instruction& instruction) {
  const std::vector<Operand>& in = instruction.inputs;
  const int64_t width = in[2].size();
  ScratchPlan plan;
  const PartialSums partial(plan, ceil_div(in[3].size(), rows_together), 2 * width);
  return plan.kernel([=, &in, &out = instruction.outputs](const Context& ctx) {
    const NormedRows rows = {in[3].size(),  width,         ctx.at(in[1]),
                             ctx.at(in[2]), ctx.at(in[3]), ctx.at(in[4])};
    const auto add_rows = [&](const PartialSums::Step& step) {
      if (!step.adds) {
        std::fill_n(step.sums, 2 * width, 0.0F);
      }
      with_simd([rows, first = step.block * rows_together, dy = ctx.at(in[0]), dx = ctx.at(out[0]),
                 sums = step.sums]<class V>() {
        const int64_t end = std::min(rows.rows, first + rows_together);
        backward_rows<V>(rows, first, end, dy, dx, sums, sums + rows.width);
      });
    };
    const float* sums = partial.sum(ctx, 4 * rows_together * width, 1, add_rows);
    std::copy_n(sums, width, ctx.at(out[1]));
    std::copy_n(sums + width, width, ctx.at(out[2]));
  });
}

}  // namespace lockstep::cpu
