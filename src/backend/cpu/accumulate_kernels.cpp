// The ops that add to the rank's order-independent sums.

#include <algorithm>
#include <functional>

#include "backend/cpu/accumulator.hpp"
#include "backend/cpu/gemm.hpp"
#include "backend/cpu/kernel.hpp"
#include "lockstep/backend/sums.hpp"

namespace lockstep::cpu {
namespace {

// The gradient of a table whose rows were gathered. Each row's terms are added in index order.
Kernel add_gathered_rows(const AddGradient& op, const Operand& dy, const Operand& indices) {
  const int64_t lookups = indices.size();
  const int64_t width = dy.size() / lookups;
  const auto run = [=, &dy, &indices](const Context& ctx) {
    const int32_t* row_of = ctx.at<int32_t>(indices);
    auto* rows = reinterpret_cast<int32_t*>(ctx.scratch);
    auto* sums = reinterpret_cast<float*>(rows + lookups);
    const auto exists = [&](int32_t row) { return row >= 0 && row < op.rows; };
    int32_t* end = std::copy_if(row_of, row_of + lookups, rows, exists);
    std::sort(rows, end);
    end = std::unique(rows, end);
    std::fill_n(sums, (end - rows) * width, 0.0F);
    for (int64_t i = 0; i < lookups; ++i) {
      if (exists(row_of[i])) {
        float* sum = sums + (std::lower_bound(rows, end, row_of[i]) - rows) * width;
        std::transform(sum, sum + width, ctx.at(dy) + i * width, sum, std::plus());
      }
    }
    ctx.accumulator->add_rows(op, {rows, end}, sums, width);
  };
  return {run, (lookups + std::min(lookups, op.rows) * width) * byte_size(DType::f32)};
}

bool is_zero(const float* row, int64_t width) {
  uint32_t bits = 0;
  for (int64_t i = 0; i < width; ++i) {
    bits |= magnitude_bits(row[i]);
  }
  return bits == 0;
}

// Where a selection was padded, both factors end in rows of zeros, which add nothing.
int64_t rows_before_padding(const float* a, int64_t m, const float* b, int64_t n, int64_t rows) {
  while (rows > 1 && is_zero(a + (rows - 1) * m, m) && is_zero(b + (rows - 1) * n, n)) {
    --rows;
  }
  return rows;
}

// a {k, m} transposed, times b {k, n}: a band of rows at a time, added while it is in cache.
Kernel add_product_in_bands(const AddGradient& op, const Operand& a, const Operand& b) {
  const int64_t terms = a.shape[0];
  const int64_t m = a.shape[1];
  const int64_t n = b.shape[1];
  // Each band reads all of b, so it is no smaller than b. 48 rows are whole tiles and cache lines.
  const int64_t wanted = round_up(std::max(2 * Accumulator::chunk_floats / n, terms), 48);
  const int64_t band = m < 2 * wanted ? m : wanted;
  const auto run = [=, &a, &b](const Context& ctx) {
    const int64_t k = rows_before_padding(ctx.at(a), m, ctx.at(b), n, terms);
    const Matrix right = {ctx.at(b), n};
    const int64_t pieces = ctx.pieces_for(product_cost(m * n * k));
    const int64_t rows = std::min(band, round_up(ceil_div(m, pieces), 48));
    const auto add_bands = [&](auto factor) {
      ctx.share(ceil_div(m, rows), product_cost(rows * n * k), [&](Piece piece) {
        auto* scratch = reinterpret_cast<float*>(piece.scratch);
        float* gradient = scratch + multiply_scratch_floats;
        for (int64_t row = piece.first * rows; row < std::min(m, piece.end * rows); row += rows) {
          const int64_t count = std::min(rows, m - row);
          multiply({count, n, k, gradient, n}, {ctx.at(a) + row, 1, m}, factor, scratch);
          ctx.accumulator->add_gradient({op.parameter, op.offset + row * n}, gradient, count * n);
        }
      });
    };
    if (rows == m) {
      return add_bands(right);
    }
    add_bands(pack_panels(ctx, right, k, n, reinterpret_cast<float*>(ctx.scratch)));
  };
  return {run, packed_floats(terms, n) * byte_size(DType::f32),
          multiply_scratch_bytes + band * n * byte_size(DType::f32)};
}

}  // namespace

template <>
Kernel make_kernel(const AddGradient& op, const Instruction& instruction) {
  const std::vector<Operand>& in = instruction.inputs;
  if (in.size() > 1) {
    return op.rows > 0 ? add_gathered_rows(op, in[0], in[1])
                       : add_product_in_bands(op, in[0], in[1]);
  }
  return {[&op, &gradient = in[0]](const Context& ctx) {
    ctx.share(gradient.size(), 3, [&](Piece piece) {
      ctx.accumulator->add_gradient({op.parameter, op.offset + piece.first},
                                    ctx.at(gradient) + piece.first, piece.count());
    });
  }};
}

template <>
Kernel make_kernel(const AddTotal& op, const Instruction& instruction) {
  return {[&op, &terms = instruction.inputs[0]](const Context& ctx) {
    for (int64_t i = 0; i < terms.size(); ++i) {
      add_to_total(op.total + i % op.count, ctx.at(terms)[i], ctx.accumulator->word_adder());
    }
  }};
}

template <>
Kernel make_kernel(const AddMoments& op, const Instruction& instruction) {
  return {[&op, &in = instruction.inputs](const Context& ctx) {
    const float* mean = ctx.at(in[0]);
    const float* variance = ctx.at(in[1]);
    for (int64_t channel = 0; channel < in[0].shape[0]; ++channel) {
      add_moments(op.first_total, op.count, channel, mean[channel], variance[channel],
                  ctx.accumulator->word_adder());
    }
  }};
}

}  // namespace lockstep::cpu
