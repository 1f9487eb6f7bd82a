// Reading and adding to the rows of a table by their indices.

#include <algorithm>
#include <cmath>
#include <functional>
#include <span>

#include "backend/cpu/kernel.hpp"

namespace lockstep::cpu {
namespace {

// Sets each row of `table` to the sum of its updates, in the order of the indices. Returns whether
// every index names a row.
bool sum_rows_by_index(const Context& ctx, const Operand& updates, const Operand& indices,
                       const Operand& table) {
  const int64_t rows = table.shape[0];
  const int64_t width = table.size() / rows;
  std::fill_n(ctx.at(table), table.size(), 0.0F);
  const float* update = ctx.at(updates);
  bool all_exist = true;
  for (const int64_t row : std::span(ctx.at<int32_t>(indices), indices.size())) {
    if (row >= 0 && row < rows) {
      float* sums = ctx.at(table) + row * width;
      std::transform(update, update + width, sums, sums, std::plus());
    } else {
      all_exist = false;
    }
    update += width;
  }
  return all_exist;
}

}  // namespace

template <>
Kernel make_kernel(const Gather& /*op*/, const Instruction& instruction) {
  return {[&in = instruction.inputs, &out = instruction.outputs](const Context& ctx) {
    const int64_t rows = in[0].shape[0];
    const int64_t width = in[0].size() / rows;
    visit_dtype(in[0].dtype, [&]<class T>() {
      T* y = ctx.at<T>(out[0]);
      for (const int64_t row : std::span(ctx.at<int32_t>(in[1]), in[1].size())) {
        const bool exists = row >= 0 && row < rows;
        y = exists ? std::copy_n(ctx.at<T>(in[0]) + row * width, width, y)
                   : std::fill_n(y, width, cast_to<T>(NAN));
      }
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
    if (!sum_rows_by_index(ctx, in[2], in[1], out)) {
      std::fill_n(y, out.size() / out.shape[0], NAN);
    }
    std::transform(y, y + out.size(), ctx.at(in[0]), y, std::plus());
  }};
}

template <>
Kernel make_kernel(const Lookup& /*op*/, const Instruction& instruction) {
  return {[&in = instruction.inputs, &out = instruction.outputs[0]](const Context& ctx) {
    const int64_t planes = out.shape[0] * out.shape[1];
    const int64_t pixels = out.size() / planes;
    for (int64_t plane = 0; plane < planes; ++plane) {
      const float* row = ctx.at(in[1]) + plane % in[1].shape[0] * Lookup::entries;
      const uint8_t* x = ctx.at<uint8_t>(in[0]) + plane * pixels;
      std::transform(x, x + pixels, ctx.at(out) + plane * pixels,
                     [row](uint8_t byte) { return row[byte]; });
    }
  }};
}

}  // namespace lockstep::cpu
