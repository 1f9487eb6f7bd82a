#include <cstring>

#include "backend/cpu/blocks.hpp"
#include "backend/cpu/gemm.hpp"
#include "backend/cpu/kernel.hpp"
#include "backend/cpu/packed_weights.hpp"

namespace lockstep::cpu {
namespace {

// With more rows, packing at each call costs too little to be worth a copy of the weights.
constexpr int64_t max_rows_for_a_copy = 512;
// One large matrix would keep one worker packing while the others wait.
constexpr int64_t floats_in_a_part = 1 << 16;

// A stored matrix, as a product sees it: {rows, columns}.
Matrix factor_at(const float* data, int64_t rows, int64_t columns, bool transposed) {
  return transposed ? Matrix{data, 1, rows} : Matrix{data, columns};
}

// A selection such as x[mask] is padded to its bound with copies of one row. Equal rows of `a` give
// equal rows of c, so those that end it are multiplied once.
template <class Right>
void multiply_distinct_rows(const Context& ctx, Product p, Matrix a, Right b) {
  const int64_t rows = p.m;
  while (a.column_stride == 1 && p.m > 1 &&
         std::memcmp(a.from(p.m - 2, 0).data, a.from(p.m - 1, 0).data, p.k * sizeof(float)) == 0) {
    --p.m;
  }
  multiply(ctx, p, a, b);
  if (p.m < rows) {
    float* rest = p.c + p.m * p.c_stride;
    copy_block(ctx, {rest - p.c_stride, 0}, rows - p.m, p.n, rest, p.c_stride);
  }
}

}  // namespace

Kernel make_kernel(const MatMul& op, const Instruction& instruction, PackedWeights& packed) {
  const Operand& a = instruction.inputs[0];
  const Operand& b = instruction.inputs[1];
  const Operand& c = instruction.outputs[0];
  const int64_t m = c.shape[c.shape.size() - 2];
  const int64_t n = c.shape.back();
  const int64_t stack = c.size() / (m * n);
  const int64_t k = a.size() / (stack * m);
  const auto product = [=, &c, &in = instruction.inputs](const Context& ctx, int64_t i) {
    const float* bias = in.size() > 2 ? ctx.at(in[2]) : nullptr;
    return Product{m, n, k, ctx.at(c) + i * m * n, n, false, bias};
  };

  if (b.region != Region::arena && stack == 1 && m <= max_rows_for_a_copy &&
      packed.copies_matrices()) {
    const int64_t band = round_up(ceil_div(floats_in_a_part, k), panel_width());
    const auto pack = [=](const float* weights, float* copy, int part) {
      const int64_t first = part * band;
      pack_panels(factor_at(weights, k, n, op.transpose_b).from(0, first), k,
                  std::min(band, n - first), copy + first * k);
    };
    const PackedWeights::Source source =
        packed.add(b, op.transpose_b ? "matmul, transposed" : "matmul", packed_floats(k, n), pack,
                   static_cast<int>(ceil_div(n, band)));
    const auto run = [=, &a](const Context& ctx) {
      multiply_distinct_rows(ctx, product(ctx, 0), factor_at(ctx.at(a), m, k, op.transpose_a),
                             packed_panels(source.find(ctx), k));
    };
    return {run, 0, multiply_scratch_bytes};
  }

  const auto run = [=, &a, &b](const Context& ctx) {
    const auto left = [&](int64_t i) {
      return factor_at(ctx.at(a) + i * m * k, m, k, op.transpose_a);
    };
    const auto right = [&](int64_t i) {
      return factor_at(ctx.at(b) + i * k * n, k, n, op.transpose_b);
    };
    if (stack < 2 * int64_t{ctx.team.size}) {
      for (int64_t i = 0; i < stack; ++i) {
        multiply_distinct_rows(ctx, product(ctx, i), left(i), right(i));
      }
      return;
    }
    ctx.share(stack, product_cost(m * n * k), [&](Piece piece) {
      for (int64_t i = piece.first; i < piece.end; ++i) {
        multiply(product(ctx, i), left(i), right(i), reinterpret_cast<float*>(piece.scratch));
      }
    });
  };
  return {run, 0, multiply_scratch_bytes};
}

}  // namespace lockstep::cpu
