// Ops that move elements, or make them from nothing.

#include <algorithm>
#include <cstring>

#include "backend/cpu/blocks.hpp"
#include "backend/cpu/kernel.hpp"

namespace lockstep::cpu {

template <>
Kernel make_kernel(const ViewGrad& op, const Instruction& instruction) {
  const BlockLoops loops(view_loops(op.view, instruction.layer));
  return {[&in = instruction.inputs, &out = instruction.outputs, loops](const Context& ctx) {
    float* dx = ctx.at(out[0]);
    if (in[0].size() < out[0].size()) {
      fill_with_zeros(ctx, dx, out[0].size());
    }
    const auto copy = [&](const BlockLoops::Part& part) {
      const Matrix dy = {ctx.at(in[0]) + part.first, part.columns};
      float* to = dx + loops.start(0, part);
      const Matrix place = {to, loops.row_stride(0), loops.column_stride(0)};
      if (place.column_stride == 1) {
        copy_block(dy, part.rows, part.columns, to, place.row_stride);
      } else if (place.row_stride == 1) {
        copy_block(dy.transposed(), part.columns, part.rows, to, place.column_stride);
      } else {
        for (int64_t row = 0; row < part.rows; ++row) {
          copy_block(dy.from(row, 0).transposed(), part.columns, 1, to + row * place.row_stride,
                     place.column_stride);
        }
      }
    };
    loops.share(ctx, loops.copy_part(0), 2, [&] { return copy; });
  }};
}

template <>
Kernel make_kernel(const Concat& op, const Instruction& instruction) {
  const Operand& y = instruction.outputs[0];
  const int64_t rows = element_count({y.shape.begin(), y.shape.begin() + op.axis});
  return {[&in = instruction.inputs, &y, rows](const Context& ctx) {
    const int64_t row_bytes = y.bytes() / rows;
    auto* to = ctx.at<std::byte>(y);
    for (const Operand& part : in) {
      const int64_t part_bytes = part.bytes() / rows;
      if (y.dtype == DType::f32) {
        const int64_t columns = part.size() / rows;
        copy_block(ctx, {ctx.at(part), columns}, rows, columns, reinterpret_cast<float*>(to),
                   y.size() / rows);
      } else {
        for (int64_t row = 0; row < rows; ++row) {
          std::memcpy(to + row * row_bytes, ctx.at<std::byte>(part) + row * part_bytes, part_bytes);
        }
      }
      to += part_bytes;
    }
  }};
}

template <>
Kernel make_kernel(const Literal& op, const Instruction& instruction) {
  return {[&op, &y = instruction.outputs[0]](const Context& ctx) {
    std::memcpy(ctx.at(y), op.tensor->bytes.data(), y.bytes());
  }};
}

template <>
Kernel make_kernel(const Scheduled& op, const Instruction& instruction) {
  return {[&op, &y = instruction.outputs[0]](const Context& ctx) {
    *ctx.at(y) = op.at(ctx.constants->step);
  }};
}

}  // namespace lockstep::cpu
