// Reading and adding to the rows of a table by their indices.

#include <algorithm>
#include <cmath>
#include <functional>
#include <span>

#include "backend/cpu/kernel.hpp"
#include "backend/cpu/simd.hpp"

namespace lockstep::cpu {
namespace {

// Sets each row of `table` to the sum of its updates, in the order of the indices. A thread owns
// rows of the table, and reads all the indices.
void sum_rows_by_index(const Context& ctx, const Operand& updates, const Operand& indices,
                       const Operand& table) {
  const int64_t rows = table.shape[0];
  const int64_t width = table.size() / rows;
  // Narrow rows cost less to add than their indices cost to read again.
  const int64_t bands = width < 16 ? 1 : std::min<int64_t>(rows, ctx.team.size);
  ctx.share(bands, (table.size() + updates.size()) / bands, [&](Piece piece) {
    const int64_t first = piece.first * rows / bands;
    const int64_t end = piece.end * rows / bands;
    std::fill(ctx.at(table) + first * width, ctx.at(table) + end * width, 0.0F);
    vectorised([=, sums = ctx.at(table), all_updates = ctx.at(updates),
                row_of = std::span(ctx.at<int32_t>(indices), indices.size())] {
      const float* update = all_updates;
      for (const int64_t row : row_of) {
        if (row >= first && row < end) {
          float* sum = sums + row * width;
          LOCKSTEP_NO_OVERLAP
          for (int64_t i = 0; i < width; ++i) {
            sum[i] += update[i];
          }
        }
        update += width;
      }
    });
  });
}

}  // namespace

template <>
Kernel make_kernel(const Gather& /*op*/, const Instruction& instruction) {
  return {[&in = instruction.inputs, &out = instruction.outputs](const Context& ctx) {
    const int64_t rows = in[0].shape[0];
    const int64_t width = in[0].size() / rows;
    visit_dtype(in[0].dtype, [&]<class T>() {
      ctx.share(in[1].size(), width + 4, [&](Piece piece) {
        const T* table = ctx.at<T>(in[0]);
        T* y = ctx.at<T>(out[0]) + piece.first * width;
        for (const int64_t row : std::span(ctx.at<int32_t>(in[1]) + piece.first, piece.count())) {
          const bool exists = row >= 0 && row < rows;
          if (exists && width == 1) {  // without a call to memmove
            *y++ = table[row];
          } else {
            y = exists ? std::copy_n(table + row * width, width, y)
                       : std::fill_n(y, width, cast_to<T>(NAN));
          }
        }
      });
    });
  }};
}

template <>
Kernel make_kernel(const GatherGrad& /*op*/, const Instruction& instruction) {
  return {[&in = instruction.inputs, &dtable = instruction.outputs[0]](const Context& ctx) {
    sum_rows_by_index(ctx, in[0], in[1], dtable);
  }};
}

template <>
Kernel make_kernel(const ScatterAdd& /*op*/, const Instruction& instruction) {
  return {[&in = instruction.inputs, &out = instruction.outputs[0]](const Context& ctx) {
    float* y = ctx.at(out);
    sum_rows_by_index(ctx, in[2], in[1], out);
    const auto is_stray = [rows = out.shape[0]](int32_t row) { return row < 0 || row >= rows; };
    if (std::ranges::any_of(std::span(ctx.at<int32_t>(in[1]), in[1].size()), is_stray)) {
      std::fill_n(y, out.size() / out.shape[0], NAN);
    }
    ctx.share(out.size(), 2, [&](Piece piece) {
      float* sums = y + piece.first;
      std::transform(sums, y + piece.end, ctx.at(in[0]) + piece.first, sums, std::plus());
    });
  }};
}

template <>
Kernel make_kernel(const Lookup& /*op*/, const Instruction& instruction) {
  return {[&in = instruction.inputs, &out = instruction.outputs[0]](const Context& ctx) {
    const int64_t planes = out.shape[0] * out.shape[1];
    const int64_t pixels = out.size() / planes;
    ctx.share(planes, 2 * pixels, [&](Piece piece) {
      for (int64_t plane = piece.first; plane < piece.end; ++plane) {
        const float* row = ctx.at(in[1]) + plane % in[1].shape[0] * Lookup::entries;
        const uint8_t* x = ctx.at<uint8_t>(in[0]) + plane * pixels;
        std::transform(x, x + pixels, ctx.at(out) + plane * pixels,
                       [row](uint8_t byte) { return row[byte]; });
      }
    });
  }};
}

}  // namespace lockstep::cpu
