#include "backend/cpu/blocks.hpp"

#include "backend/cpu/lanes.hpp"

namespace lockstep::cpu {
namespace {

void copy_elements(Matrix from, int64_t rows, int64_t columns, float* to, int64_t to_stride) {
  for (int64_t row = 0; row < rows; ++row) {
#pragma GCC unroll 1
    for (int64_t column = 0; column < columns; ++column) {
      to[row * to_stride + column] = *from.from(row, column).data;
    }
  }
}

// The first or the second halves of a and b, interleaved.
template <int first>
Floats4 zipped(Floats4 a, Floats4 b) {
  return Floats4{a[first], b[first], a[first + 1], b[first + 1]};
}

void transpose_four(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  const auto a = load<Floats4>(from);
  const auto b = load<Floats4>(from + from_stride);
  const auto c = load<Floats4>(from + 2 * from_stride);
  const auto d = load<Floats4>(from + 3 * from_stride);
  store(to, zipped<0>(zipped<0>(a, c), zipped<0>(b, d)));
  store(to + to_stride, zipped<2>(zipped<0>(a, c), zipped<0>(b, d)));
  store(to + 2 * to_stride, zipped<0>(zipped<2>(a, c), zipped<2>(b, d)));
  store(to + 3 * to_stride, zipped<2>(zipped<2>(a, c), zipped<2>(b, d)));
}

// For a source whose columns are contiguous, with at least four rows and columns. It goes in bands
// of columns, so that both sides use whole cache lines. The last squares overlap those before them.
void copy_transposed(Matrix from, int64_t rows, int64_t columns, float* to, int64_t to_stride) {
  constexpr int64_t band = 16;
  for (int64_t first = 0; first < columns; first += band) {
    const int64_t end = std::min(columns, first + band);
    for (int64_t next_row = 0; next_row < rows; next_row += 4) {
      const int64_t row = std::min(next_row, rows - 4);
      for (int64_t next_column = first; next_column < end; next_column += 4) {
        const int64_t column = std::min(next_column, columns - 4);
        transpose_four(from.data + column * from.column_stride + row, from.column_stride,
                       to + row * to_stride + column, to_stride);
      }
    }
  }
}

// For rows of at least one vector, which are contiguous or repeat one element.
template <class V>
LOCKSTEP_INLINE void copy_rows(Matrix from, int64_t rows, int64_t columns, float* to,
                               int64_t to_stride) {
  for (int64_t row = 0; row < rows; ++row, to += to_stride) {
    const float* source = from.from(row, 0).data;
    if (from.column_stride == 0) {
      const V values = splat<V>(*source);
      for_each_vector<V>(columns, [&](int64_t at) { store(to + at, values); });
    } else {
      for_each_vector<V>(columns, [&](int64_t at) { store(to + at, load<V>(source + at)); });
    }
  }
}

}  // namespace

void copy_block(Matrix from, int64_t rows, int64_t columns, float* to, int64_t to_stride) {
  if (columns >= 4 && (from.column_stride == 0 || from.column_stride == 1)) {
    with_simd([=]<class V>() {
      if (columns >= lanes_of<V>) {
        copy_rows<V>(from, rows, columns, to, to_stride);
      } else {
        copy_rows<Floats4>(from, rows, columns, to, to_stride);
      }
    });
  } else if (columns >= 4 && rows >= 4 && from.row_stride == 1) {
    copy_transposed(from, rows, columns, to, to_stride);
  } else {
    copy_elements(from, rows, columns, to, to_stride);
  }
}

void copy_block(const Context& ctx, Matrix from, int64_t rows, int64_t columns, float* to,
                int64_t to_stride) {
  if (rows >= 4 * int64_t{ctx.team.size}) {
    return ctx.share(rows, 2 * columns, [&](Piece piece) {
      copy_block(from.from(piece.first, 0), piece.count(), columns, to + piece.first * to_stride,
                 to_stride);
    });
  }
  ctx.share(columns, 2 * rows, [&](Piece piece) {
    copy_block(from.from(0, piece.first), rows, piece.count(), to + piece.first, to_stride);
  });
}

void fill_with_zeros(const Context& ctx, float* values, int64_t count) {
  ctx.share(count, 1, [&](Piece piece) { std::fill_n(values + piece.first, piece.count(), 0.0F); });
}

}  // namespace lockstep::cpu
