#include "backend/cpu/gemm.hpp"

#include <algorithm>
#include <array>

#include "backend/cpu/blocks.hpp"
#include "backend/cpu/lanes.hpp"
#include "lockstep/core/shape.hpp"

namespace lockstep::cpu {
namespace {

// A tile of c stays in registers, of which Arm and AVX-512 have 32 and the others 16.
constexpr int tile_rows = 6;
#ifdef __aarch64__
template <class V>
constexpr int tile_vectors = 4;
#else
template <class V>
constexpr int tile_vectors = lanes_of<V> == 16 ? 4 : 2;
#endif

static_assert(widest_panel == tile_vectors<Floats16> * max_lanes);

// A block of b stays in the second-level cache while the rows of `a` pass over it.
constexpr int64_t block_depth = 256;
constexpr int64_t block_floats = block_depth * 256;
// A tile of a transposed a takes a cache line for each term, and must fit in the first-level cache.
constexpr int64_t transposed_depth = 128;
// A transposed a is copied in blocks, with an odd number of cache lines to a row.
constexpr int64_t block_rows = 96;
constexpr int64_t block_stride = 112;
// Rows of b that lie no further apart are read where they are.
constexpr int64_t max_stride_in_place = 128;
// An a of this size stays near the core, while strips of b come from further away.
constexpr int64_t max_resident_floats = 128 * 1024;
constexpr int64_t strip_floats = 16 * 1024;
static_assert(block_floats + block_depth * block_stride <= multiply_scratch_floats);

// Memory to prefetch. A tile prefetches `step` bytes of it for each term that it sums.
struct Prefetch {
  uintptr_t address = 0;  // a number, because it may pass the end
  int64_t step = 0;
};

template <class V, int rows, int vectors, bool prefetches>
LOCKSTEP_INLINE void sum_tile(int64_t depth, Matrix a, const float* b, int64_t b_stride,
                              Prefetch prefetch, V (&sums)[rows][vectors]) {
  // Two bases leave enough registers for the addresses.
  const float* a_rows[] = {a.data, a.data + (rows > 3 ? 3 * a.row_stride : 0)};
  do {
    V b_row[vectors];
#pragma GCC unroll 4
    for (int j = 0; j < vectors; ++j) {
      b_row[j] = load<V>(b + j * lanes_of<V>);
    }
#pragma GCC unroll 6
    for (int i = 0; i < rows; ++i) {
      const V factor = splat<V>(a_rows[i / 3][i % 3 * a.row_stride]);
#pragma GCC unroll 4
      for (int j = 0; j < vectors; ++j) {
        sums[i][j] = mul_add(factor, b_row[j], sums[i][j]);
      }
    }
    if constexpr (prefetches) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      __builtin_prefetch(reinterpret_cast<const void*>(prefetch.address), 0, 2);
      prefetch.address += prefetch.step;
    }
    a_rows[0] += a.column_stride;
    a_rows[1] += a.column_stride;
    b += b_stride;
  } while (--depth > 0);
}

// The tile of c at (row, column). Unless it is `whole`, its last vector ends with the row.
template <class V, int rows, int vectors, bool whole, bool prefetches>
LOCKSTEP_INLINE void multiply_tile(const Product& p, int64_t row, int64_t column, const Matrix& a,
                                   const float* b, int64_t b_stride, Prefetch prefetch) {
  V sums[rows][vectors] = {};
  sum_tile<V, rows, vectors, prefetches>(p.k, a.from(row, 0), b, b_stride, prefetch, sums);
  const int64_t stride = p.c_stride;
  float* c = p.c + row * stride + column;
  const int64_t last_first = (vectors - 1) * lanes_of<V>;
  const Columns<V, whole> last = {last_first, p.n - column - last_first};
  if (p.adds || p.bias != nullptr) {
    const Matrix terms = p.adds ? Matrix{c, stride} : Matrix{p.bias + column, 0};
#pragma GCC unroll 6
    for (int i = 0; i < rows; ++i) {
      const float* from = terms.from(i, 0).data;
#pragma GCC unroll 4
      for (int j = 0; j < vectors; ++j) {
        sums[i][j] += j + 1 < vectors ? load<V>(from + j * lanes_of<V>) : last.of(from);
      }
    }
  }
#pragma GCC unroll 6
  for (int i = 0; i < rows; ++i, c += stride) {
#pragma GCC unroll 4
    for (int j = 0; j + 1 < vectors; ++j) {
      store(c + j * lanes_of<V>, sums[i][j]);
    }
    last.set(c, sums[i][vectors - 1]);
  }
}

// The last panel of a row of tiles, where it is not whole.
template <class V, int rows, int vectors>
LOCKSTEP_INLINE void multiply_edge(const Product& p, int64_t row, int64_t column, const Matrix& a,
                                   const float* b, int64_t b_stride) {
  if constexpr (vectors > 1) {
    if (p.n - column <= (vectors - 1) * lanes_of<V>) {
      return multiply_edge<V, rows, vectors - 1>(p, row, column, a, b, b_stride);
    }
  }
  multiply_tile<V, rows, vectors, false, false>(p, row, column, a, b, b_stride, {});
}

// The rows [first, end) of c, in tiles of `rows`.
template <int rows, bool prefetches = false>
void multiply_rows(const Product& p, const Matrix& a, const Panels& b, int64_t first, int64_t end,
                   Prefetch prefetch) {
  with_simd([&p, &a, &b, first, end, prefetch]<class V>() {
    constexpr int64_t width = tile_vectors<V> * lanes_of<V>;
    Prefetch next = prefetch;
    for (int64_t row = first; row < end; row += rows) {
      const float* panel = b.data;
      int64_t column = 0;
      for (; column + width <= p.n; column += width, panel += b.panel_stride) {
        multiply_tile<V, rows, tile_vectors<V>, true, prefetches>(p, row, column, a, panel,
                                                                  b.row_stride, next);
        next.address += next.step * p.k;
      }
      if (column < p.n) {
        multiply_edge<V, rows, tile_vectors<V>>(p, row, column, a, panel, b.row_stride);
      }
    }
  });
}

Product part_of(const Product& p, int64_t row, int64_t rows, int64_t column, int64_t columns) {
  return {rows,
          columns,
          p.k,
          p.c + row * p.c_stride + column,
          p.c_stride,
          p.adds,
          p.bias == nullptr ? nullptr : p.bias + column};
}

// Also prefetches as many bytes as b has from `next` on, unless that is null.
void multiply_tiles(const Product& product, Matrix a, Panels b, const float* next) {
  // A tile of one or two rows would wait for its own sums, so the last two tiles share the rest.
  const int64_t rest = product.m % tile_rows;
  const bool shares = product.m > tile_rows && (rest == 1 || rest == 2);
  int64_t row = product.m - rest - (shares ? tile_rows : 0);
  if (row > 0 && next != nullptr) {
    const int64_t step = ceil_div(panel_width() * int64_t{sizeof(float)}, row / tile_rows);
    multiply_rows<tile_rows, true>(product, a, b, 0, row,
                                   {reinterpret_cast<uintptr_t>(next), step});
  } else if (row > 0) {
    multiply_rows<tile_rows>(product, a, b, 0, row, {});
  }
  if (shares) {
    multiply_rows<4>(product, a, b, row, row + 4, {});
    row += 4;
  }
  constexpr std::array last_tile = {multiply_rows<1>, multiply_rows<2>, multiply_rows<3>,
                                    multiply_rows<4>, multiply_rows<5>};
  if (row < product.m) {
    last_tile[product.m - row - 1](product, a, b, row, product.m, {});
  }
}

void multiply_block(const Product& p, Matrix a, Panels b, float* scratch) {
  if (a.row_stride != 1 || a.column_stride <= block_stride) {
    return multiply_small(p, a, b);
  }
  for (int64_t row = 0; row < p.m; row += block_rows) {
    const int64_t rows = std::min(block_rows, p.m - row);
    copy_block(a.from(row, 0).transposed(), p.k, rows, scratch, block_stride);
    multiply_small(part_of(p, row, rows, 0, p.n), {scratch, 1, block_stride}, b);
  }
}

int64_t terms_in_block(int64_t k, Matrix a) {
  return ceil_div(k, ceil_div(k, a.column_stride == 1 ? block_depth : transposed_depth));
}

// panels_at(k, column, block) gives the block of b that starts there.
template <class PanelsAt>
void multiply_blocks(const Product& p, Matrix a, float* scratch, PanelsAt panels_at) {
  const int64_t block_columns =
      block_floats / (a.column_stride == 1 ? block_depth : transposed_depth);
  const int64_t depth = terms_in_block(p.k, a);
  for (int64_t column = 0; column < p.n; column += block_columns) {
    Product block = part_of(p, 0, p.m, column, std::min(block_columns, p.n - column));
    for (int64_t k = 0; k < p.k; k += depth) {
      block.k = std::min(depth, p.k - k);
      multiply_block(block, a.from(0, k), panels_at(k, column, block), scratch);
      block.adds = true;
    }
  }
}

// Each strip of a packed b is prefetched while the one before it is multiplied.
void multiply_strips(const Product& p, Matrix a, Panels b) {
  const int64_t width = ceil_div(strip_floats, p.k * panel_width()) * panel_width();
  const int64_t depth = terms_in_block(p.k, a);
  for (int64_t column = 0; column < p.n; column += width) {
    const float* strip = b.data + column * p.k;
    Product block = part_of(p, 0, p.m, column, std::min(width, p.n - column));
    for (int64_t k = 0; k < p.k; k += depth) {
      block.k = std::min(depth, p.k - k);
      multiply_tiles(block, a.from(0, k), {strip + k * b.row_stride, b.row_stride, b.panel_stride},
                     column + width < p.n ? strip + width * (p.k + k) : nullptr);
      block.adds = true;
    }
  }
}

Panels from_column(Panels b, int64_t column) {
  return {b.data + column / panel_width() * b.panel_stride, b.row_stride, b.panel_stride};
}

Matrix from_column(Matrix b, int64_t column) {
  return b.from(0, column);
}

// Each part of c reads its own rows of a and columns of b, so square parts read the least.
template <class Right>
void multiply_in_parts(const Context& ctx, const Product& p, Matrix a, Right b) {
  const int64_t cost = product_cost(p.m * p.n * p.k);
  int64_t down = 1;
  int64_t across = 1;
  while (down * across < ctx.pieces_for(cost)) {
    (p.n / across >= std::max(p.m / down, 2 * widest_panel) ? across : down) *= 2;
  }
  const int64_t rows = round_up(ceil_div(p.m, down), tile_rows);
  const int64_t columns = round_up(ceil_div(p.n, across), widest_panel);
  down = ceil_div(p.m, rows);
  const int64_t parts = down * ceil_div(p.n, columns);
  ctx.share(parts, ceil_div(cost, parts), [&](Piece piece) {
    for (int64_t part = piece.first; part < piece.end; ++part) {
      const int64_t row = part % down * rows;
      const int64_t column = part / down * columns;
      multiply(part_of(p, row, std::min(rows, p.m - row), column, std::min(columns, p.n - column)),
               a.from(row, 0), from_column(b, column), reinterpret_cast<float*>(piece.scratch));
    }
  });
}

// Contiguous rows go a few at a time, so that both sides use whole cache lines.
void pack_whole_panels(Matrix b, int64_t k, int64_t n, float* to) {
  with_simd([=]<class V>() {
    constexpr int64_t width = tile_vectors<V> * lanes_of<V>;
    constexpr int64_t band = 8;
    for (int64_t first = 0; first < k; first += band) {
      const int64_t end = std::min(k, first + band);
      for (int64_t column = 0; column < n; column += width) {
        for (int64_t row = first; row < end; ++row) {
          const float* from = b.data + row * b.row_stride + column;
          for (int64_t j = 0; j < width; j += lanes_of<V>) {
            store(to + column * k + row * width + j, load<V>(from + j));
          }
        }
      }
    }
  });
}

}  // namespace

int64_t panel_width() {
  const int64_t lanes = simd_lanes();
  return lanes * (lanes == 16 ? tile_vectors<Floats16> : tile_vectors<Floats4>);
}

Panels panels_in_place(const float* b, int64_t row_stride) {
  return {b, row_stride, panel_width()};
}

int64_t packed_floats(int64_t k, int64_t n) {
  return k * round_up(n, panel_width());
}

Panels packed_panels(const float* packed, int64_t k) {
  return {packed, panel_width(), k * panel_width()};
}

Panels pack_panels(Matrix b, int64_t k, int64_t n, float* to) {
  const int64_t width = panel_width();
  const int64_t whole = b.column_stride == 1 ? n / width * width : 0;
  pack_whole_panels(b, k, whole, to);
  for (int64_t column = whole; column < n; column += width) {
    if (n - column < width) {
      std::fill_n(to + column * k, k * width, 0.0F);
    }
    copy_block(b.from(0, column), k, std::min(width, n - column), to + column * k, width);
  }
  return packed_panels(to, k);
}

Panels pack_panels(const Context& ctx, Matrix b, int64_t k, int64_t n, float* to) {
  const int64_t width = panel_width();
  ctx.share(ceil_div(n, width), k * width, [&](Piece piece) {
    const int64_t first = piece.first * width;
    pack_panels(b.from(0, first), k, std::min(n, piece.end * width) - first, to + first * k);
  });
  return packed_panels(to, k);
}

void multiply_small(const Product& product, Matrix a, Panels b) {
  multiply_tiles(product, a, b, nullptr);
}

void multiply(const Product& product, Matrix a, Panels b, float* scratch) {
  const bool is_packed =
      b.row_stride == panel_width() && b.panel_stride == product.k * b.row_stride;
  if (is_packed && a.column_stride == 1 && product.m * product.k <= max_resident_floats &&
      product.k <= 4 * block_depth) {
    return multiply_strips(product, a, b);
  }
  multiply_blocks(product, a, scratch, [&](int64_t k, int64_t column, const Product& /*block*/) {
    const int64_t offset = column / panel_width() * b.panel_stride + k * b.row_stride;
    return Panels{b.data + offset, b.row_stride, b.panel_stride};
  });
}

void multiply(const Product& product, Matrix a, Matrix b, float* scratch) {
  const bool is_narrow = b.column_stride == 1 && b.row_stride <= max_stride_in_place;
  if (is_narrow && product.n % simd_lanes() == 0) {
    return multiply(product, a, panels_in_place(b.data, b.row_stride), scratch);
  }
  float* packed = scratch + block_depth * block_stride;
  multiply_blocks(product, a, scratch, [&](int64_t k, int64_t column, const Product& block) {
    return pack_panels(b.from(k, column), block.k, block.n, packed);
  });
}

void multiply(const Context& ctx, const Product& product, Matrix a, Panels b) {
  multiply_in_parts(ctx, product, a, b);
}

void multiply(const Context& ctx, const Product& product, Matrix a, Matrix b) {
  multiply_in_parts(ctx, product, a, b);
}

}  // namespace lockstep::cpu
