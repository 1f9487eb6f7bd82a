#pragma once

#include <algorithm>

#include "backend/cpu/gemm.hpp"
#include "lockstep/compiler/schedule.hpp"

// Strided arrays, seen as matrices: the two innermost of their loops.

namespace lockstep::cpu {

// Copies {rows, columns} elements into rows that lie `to_stride` apart. A stride of 0 repeats.
void copy_block(Matrix from, int64_t rows, int64_t columns, float* to, int64_t to_stride);
void copy_block(const Context& ctx, Matrix from, int64_t rows, int64_t columns, float* to,
                int64_t to_stride);

void fill_with_zeros(const Context& ctx, float* values, int64_t count);

class BlockLoops {
 public:
  // Some rows of a block, or some columns of one row: a run of elements in the loops' own order.
  struct Part {
    int64_t block;
    int64_t row;
    int64_t column;
    int64_t rows;
    int64_t columns;
    int64_t first;  // in that order
  };

  explicit BlockLoops(const StridedLoops& loops) : loops_(loops) {}

  int64_t columns() const { return loops_.extent[loops_.axes - 1]; }
  int64_t rows() const { return loops_.axes > 1 ? loops_.extent[loops_.axes - 2] : 1; }

  int64_t blocks() const {
    int64_t count = 1;
    for (int axis = 0; axis < loops_.axes - 2; ++axis) {
      count *= loops_.extent[axis];
    }
    return count;
  }

  // Where one block of an array starts, in elements.
  int64_t start(int array, int64_t block) const {
    int64_t index = loops_.first[array];
    for (int axis = loops_.axes - 3; axis >= 0; --axis) {
      index += block % loops_.extent[axis] * loops_.stride[array][axis];
      block /= loops_.extent[axis];
    }
    return index;
  }

  // Divides the elements among the team, in Parts of at most `most`. For each of its pieces, a
  // thread calls make_visit(), and gives the Parts to what that returns. `cost` is that of an
  // element.
  template <class MakeVisit>
  void share(const Context& ctx, int64_t most, int64_t cost, MakeVisit make_visit) const {
    const int64_t height = rows();
    const int64_t width = columns();
    const int64_t band = std::clamp<int64_t>(most / width, 1, height);
    const int64_t down = ceil_div(height, band);
    const int64_t across = ceil_div(width, most);
    ctx.share(blocks() * down * across, cost * band * std::min(width, most), [&](Piece parts) {
      auto visit = make_visit();
      int64_t block = parts.first / (down * across);
      int64_t row = parts.first / across % down * band;
      int64_t column = parts.first % across * most;
      for (int64_t part = parts.first; part < parts.end; ++part) {
        visit(Part{block, row, column, std::min(band, height - row), std::min(most, width - column),
                   (block * height + row) * width + column});
        column = column + most < width ? column + most : 0;
        row += column == 0 ? band : 0;
        if (row >= height) {
          row = 0;
          ++block;
        }
      }
    });
  }

  // The size of Part for a copy. Where it transposes, a Part has the rows of a whole cache line.
  int64_t copy_part(int array) const {
    constexpr int64_t usual = 32 * 1024;
    return row_stride(array) == 1 ? round_up(usual, 16 * columns()) : usual;
  }

  int64_t start(int array, const Part& part) const {
    return start(array, part.block) + part.row * row_stride(array) +
           part.column * column_stride(array);
  }

  int64_t row_stride(int array) const {
    return loops_.axes > 1 ? loops_.stride[array][loops_.axes - 2] : 0;
  }
  int64_t column_stride(int array) const { return loops_.stride[array][loops_.axes - 1]; }

 private:
  StridedLoops loops_;
};

}  // namespace lockstep::cpu
