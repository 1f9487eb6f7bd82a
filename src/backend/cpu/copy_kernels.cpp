// Ops that move elements, or make them from nothing. An i32 element is moved as if it were a float.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <span>

#include "backend/cpu/blocks.hpp"
#include "backend/cpu/kernel.hpp"

namespace lockstep::cpu {

Kernel make_kernel(const Strided& op, const Instruction& instruction) {
  const BlockLoops loops(strided_loops(op, instruction.layer));
  return {[&op, &instruction, loops](const Frame& frame) {
    const float* x = frame.at(instruction.inputs[0]) + op.offset;
    float* y = frame.at(instruction.outputs[0]);
    for (int64_t block = 0; block < loops.blocks(); ++block) {
      copy_block(loops.block(0, x, block), loops.rows(), loops.columns(), y, loops.columns());
      y += loops.rows() * loops.columns();
    }
  }};
}

Kernel make_kernel(const StridedGrad& op, const Instruction& instruction) {
  const BlockLoops loops(strided_loops(op.copy, instruction.layer));
  return {[&op, &in = instruction.inputs, &out = instruction.outputs, loops](const Frame& frame) {
    const int64_t rows = loops.rows();
    const int64_t columns = loops.columns();
    float* dx = frame.at(out[0]);
    if (in[0].size() < out[0].size()) {
      std::fill_n(dx, out[0].size(), 0.0F);
    }
    for (int64_t block = 0; block < loops.blocks(); ++block) {
      const Matrix dy = {frame.at(in[0]) + block * rows * columns, columns};
      const Matrix place = loops.block(0, dx + op.copy.offset, block);
      float* to = dx + (place.data - dx);
      if (place.column_stride == 1) {
        copy_block(dy, rows, columns, to, place.row_stride);
      } else if (place.row_stride == 1) {
        copy_block(dy.transposed(), columns, rows, to, place.column_stride);
      } else {
        for (int64_t row = 0; row < rows; ++row) {
          copy_block(dy.from(row, 0).transposed(), columns, 1, to + row * place.row_stride,
                     place.column_stride);
        }
      }
    }
  }};
}

Kernel make_kernel(const Concat& op, const Instruction& instruction) {
  const Operand& y = instruction.outputs[0];
  const int64_t rows = element_count({y.shape.begin(), y.shape.begin() + op.axis});
  return {[&in = instruction.inputs, &y, rows](const Frame& frame) {
    float* to = frame.at(y);
    for (const Operand& part : in) {
      const int64_t columns = part.size() / rows;
      copy_block({frame.at(part), columns}, rows, columns, to, y.size() / rows);
      to += columns;
    }
  }};
}

Kernel make_kernel(const Relayout& /*op*/, const Instruction& instruction) {
  return {[&from = instruction.inputs[0], &to = instruction.outputs[0]](const Frame& frame) {
    const int64_t channels = from.shape[1];
    const int64_t pixels = from.shape[2] * from.shape[3];
    const int64_t rows = to.order == Order::row_major ? channels : pixels;
    const int64_t columns = channels * pixels / rows;
    for (int64_t first = 0; first < from.size(); first += channels * pixels) {
      copy_block({frame.at(from) + first, 1, rows}, rows, columns, frame.at(to) + first, columns);
    }
  }};
}

Kernel make_kernel(const Gather& /*op*/, const Instruction& instruction) {
  return {[&in = instruction.inputs, &out = instruction.outputs](const Frame& frame) {
    const int64_t rows = in[0].shape[0];
    const int64_t width = in[0].size() / rows;
    float* y = frame.at(out[0]);
    for (const int64_t row : std::span(frame.at<int32_t>(in[1]), in[1].size())) {
      const bool exists = row >= 0 && row < rows;
      y = exists ? std::copy_n(frame.at(in[0]) + row * width, width, y)
                 : std::fill_n(y, width, NAN);
    }
  }};
}

// Each row sums its places first to last.
Kernel make_kernel(const GatherGrad& op, const Instruction& instruction) {
  return {[&op, &in = instruction.inputs, &out = instruction.outputs](const Frame& frame) {
    const int64_t width = out[0].size() / op.table[0];
    std::fill_n(frame.at(out[0]), out[0].size(), 0.0F);
    const float* dy = frame.at(in[0]);
    for (const int64_t row : std::span(frame.at<int32_t>(in[1]), in[1].size())) {
      if (row >= 0 && row < op.table[0]) {
        float* sums = frame.at(out[0]) + row * width;
        std::transform(dy, dy + width, sums, sums, std::plus());
      }
      dy += width;
    }
  }};
}

Kernel make_kernel(const Convert& /*op*/, const Instruction& instruction) {
  return {[&x = instruction.inputs[0], &y = instruction.outputs[0]](const Frame& frame) {
    if (x.type == y.type) {
      std::memcpy(frame.at(y), frame.at(x), x.bytes());
    } else if (y.type == DType::f32) {
      std::copy_n(frame.at<int32_t>(x), x.size(), frame.at(y));
    } else {
      std::transform(frame.at(x), frame.at(x) + x.size(), frame.at<int32_t>(y), [](float value) {
        return std::fabs(value) < 0x1p31F ? static_cast<int32_t>(value) : INT32_MAX;
      });
    }
  }};
}

Kernel make_kernel(const Literal& op, const Instruction& instruction) {
  return {[&op, &y = instruction.outputs[0]](const Frame& frame) {
    std::memcpy(frame.at(y), op.tensor->bytes.data(), y.bytes());
  }};
}

Kernel make_kernel(const Scheduled& op, const Instruction& instruction) {
  return {[&op, &y = instruction.outputs[0]](const Frame& frame) {
    *frame.at(y) = op.at(frame.constants->step);
  }};
}

}  // namespace lockstep::cpu
