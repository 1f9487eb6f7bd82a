// An Elementwise runs in tiles that stay in the first-level cache. Inputs that are strided,
// broadcast or of another type are first gathered into a buffer, so each function needs only a
// contiguous loop. T is the type that the function computes in: float or int64_t.

#include <algorithm>

#include "backend/cpu/blocks.hpp"
#include "backend/cpu/elementwise_loops.hpp"
#include "backend/cpu/kernel.hpp"

namespace lockstep::cpu {
namespace {

constexpr int64_t tile_elements = 1024;

template <class T>
constexpr DType dtype_of = std::is_same_v<T, float> ? DType::f32 : DType::i64;

template <class T, class Stored>
void convert_row(const Stored* __restrict from, int64_t stride, int64_t count, T* __restrict to) {
  if (stride == 0) {
    std::fill_n(to, count, cast_to<T>(*from));
  } else if (stride == 1) {  // apart, so that it is vectorised
    std::transform(from, from + count, to, [](Stored value) { return cast_to<T>(value); });
  } else {
    for (int64_t i = 0; i < count; ++i) {
      to[i] = cast_to<T>(from[i * stride]);
    }
  }
}

// Reads the tiles of one input as contiguous arrays of T.
template <class T>
class TileReader {
 public:
  TileReader(const Context& ctx, const std::vector<Operand>& inputs, const BlockLoops& loops,
             int input)
      : data_(input < std::ssize(inputs) ? ctx.at<std::byte>(inputs[input]) : nullptr),
        dtype_(data_ == nullptr ? dtype_of<T> : inputs[input].dtype),
        row_stride_(loops.row_stride(input)),
        column_stride_(loops.column_stride(input)) {}

  // Null for an absent input.
  const T* read(int64_t start, int64_t rows, int64_t columns) {
    if (data_ == nullptr) {
      return nullptr;
    }
    if (dtype_ == dtype_of<T> && column_stride_ == 1 && (rows == 1 || row_stride_ == columns)) {
      return reinterpret_cast<const T*>(data_) + start;
    }
    // A bias or a scalar is the same in every tile, and so is gathered only once.
    if (start != buffered_start_ || rows * columns > buffered_count_) {
      gather(start, rows, columns);
      buffered_start_ = start;
      buffered_count_ = rows * columns;
    }
    return buffer_;
  }

 private:
  void gather(int64_t start, int64_t rows, int64_t columns) {
    visit_dtype(dtype_, [&]<class Stored>() {
      const Stored* from = reinterpret_cast<const Stored*>(data_) + start;
      if constexpr (std::is_same_v<Stored, float> && std::is_same_v<T, float>) {
        copy_block({from, row_stride_, column_stride_}, rows, columns, buffer_, columns);
      } else {
        for (int64_t row = 0; row < rows; ++row) {
          convert_row(from + row * row_stride_, column_stride_, columns, buffer_ + row * columns);
        }
      }
    });
  }

  const std::byte* data_;
  DType dtype_;
  int64_t row_stride_;
  int64_t column_stride_;
  int64_t buffered_start_ = -1;
  int64_t buffered_count_ = 0;
  alignas(64) T buffer_[tile_elements];
};

// The last group overlaps the one before it; a lone short group goes through a padded copy.
template <class T>
void run_loop(const ContiguousLoop<T>& loop, const T* a, const T* b, T* y, int64_t count) {
  if (count >= loop_group) {
    loop(a, b, y, count / loop_group);
    if (const int64_t last = count - loop_group; count % loop_group != 0) {
      loop(a == nullptr ? a : a + last, b == nullptr ? b : b + last, y + last, 1);
    }
    return;
  }
  T group[3][loop_group] = {};
  std::copy_n(a, a == nullptr ? 0 : count, group[0]);
  std::copy_n(b, b == nullptr ? 0 : count, group[1]);
  loop(group[0], group[1], group[2], 1);
  std::copy_n(group[2], count, y);
}

template <class T>
class TileRunner {
 public:
  TileRunner(const ContiguousLoop<T>& loop, const BlockLoops& loops, const Instruction& instruction,
             const Context& ctx)
      : loop_(loop),
        loops_(loops),
        a_(ctx, instruction.inputs, loops, 0),
        b_(ctx, instruction.inputs, loops, 1),
        dtype_(instruction.outputs[0].dtype),
        y_(ctx.at<std::byte>(instruction.outputs[0])) {}

  void operator()(const BlockLoops::Part& tile) {
    const int64_t count = tile.rows * tile.columns;
    alignas(64) T results[tile_elements];
    run_loop(loop_, a_.read(loops_.start(0, tile), tile.rows, tile.columns),
             b_.read(loops_.start(1, tile), tile.rows, tile.columns),
             dtype_ == dtype_of<T> ? reinterpret_cast<T*>(y_) + tile.first : results, count);
    if (dtype_ != dtype_of<T>) {
      visit_dtype(dtype_, [&]<class Stored>() {
        convert_row(results, 1, count, reinterpret_cast<Stored*>(y_) + tile.first);
      });
    }
  }

 private:
  const ContiguousLoop<T>& loop_;
  const BlockLoops& loops_;
  TileReader<T> a_;
  TileReader<T> b_;
  DType dtype_;
  std::byte* y_;
};

template <class T>
void run_tiles(const ContiguousLoop<T>& loop, const BlockLoops& loops,
               const Instruction& instruction, const Context& ctx) {
  loops.share(ctx, tile_elements, 2, [&] { return TileRunner<T>(loop, loops, instruction, ctx); });
}

// Floats that are only moved need no buffer, and transposing large blocks is faster.
void copy_blocks(const Context& ctx, const BlockLoops& loops, const float* x, float* y) {
  loops.share(ctx, loops.copy_part(0), 2, [&] {
    return [&](const BlockLoops::Part& part) {
      const Matrix from = {x + loops.start(0, part), loops.row_stride(0), loops.column_stride(0)};
      copy_block(from, part.rows, part.columns, y + part.first, part.columns);
    };
  });
}

// A block of a few short rows, such as a voxel's channels at each tap of a window, costs more to
// find than to copy.
bool has_tiny_blocks(const StridedLoops& loops) {
  const int last = loops.axes - 1;
  return loops.axes > 2 && loops.extent[last - 1] <= 8 && loops.extent[last - 2] >= 16 &&
         loops.extent[last - 1] * loops.extent[last] <= tile_elements;
}

// Takes each tiny block as one row, and copies the same row of many blocks together.
void copy_tiny_blocks(const Context& ctx, StridedLoops loops, const float* x, float* y) {
  const int last = --loops.axes;
  const int64_t rows = loops.extent[last - 1];
  const int64_t columns = loops.extent[last];
  loops.extent[last - 1] = rows * columns;
  const BlockLoops outer(loops);
  outer.share(ctx, 4 * tile_elements, 2, [&] {
    return [&](const BlockLoops::Part& part) {
      for (int64_t row = 0; row < rows; ++row) {
        const Matrix from = {x + outer.start(0, part) + row * loops.stride[0][last - 1],
                             outer.row_stride(0), loops.stride[0][last]};
        copy_block(from, part.rows, columns, y + part.first + row * columns, rows * columns);
      }
    };
  });
}

}  // namespace

template <>
Kernel make_kernel(const Elementwise& op, const Instruction& instruction) {
  const StridedLoops strided = elementwise_loops(instruction);
  const BlockLoops loops(strided);
  const Operand& y = instruction.outputs[0];
  const Operand& x = instruction.inputs.empty() ? y : instruction.inputs[0];
  if (x.dtype != DType::f32) {
    return {[&instruction, loops, loop = integer_loop(op)](const Context& ctx) {
      run_tiles(loop, loops, instruction, ctx);
    }};
  }
  if (std::holds_alternative<Copy>(op.function) && has_tiny_blocks(strided)) {
    return {[&x, &y, strided](const Context& ctx) {
      copy_tiny_blocks(ctx, strided, ctx.at(x), ctx.at(y));
    }};
  }
  if (std::holds_alternative<Copy>(op.function)) {
    return {[&x, &y, loops](const Context& ctx) { copy_blocks(ctx, loops, ctx.at(x), ctx.at(y)); }};
  }
  return {[&instruction, loops, loop = float_loop(op)](const Context& ctx) {
    run_tiles(loop, loops, instruction, ctx);
  }};
}

}  // namespace lockstep::cpu
