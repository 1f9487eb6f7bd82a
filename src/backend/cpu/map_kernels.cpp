// Ops that pass over their elements once: maps, sums and dropout masks.

#include <algorithm>
#include <numeric>

#include "backend/cpu/blocks.hpp"
#include "backend/cpu/kernel.hpp"
#include "backend/cpu/lanes.hpp"
#include "backend/cpu/map_functions.hpp"
#include "lockstep/backend/op_math.hpp"

namespace lockstep::cpu {
namespace {

// A Elementwise that broadcasts goes in pieces of at most this size, which stay in the first-level
// cache.
constexpr int64_t piece_floats = 1024;

// Gives the pieces of one input as contiguous arrays. A bias or a scalar is expanded only once.
class Expander {
 public:
  const float* expand(Matrix piece, int64_t rows, int64_t columns) {
    const bool is_contiguous =
        piece.column_stride == 1 && (rows == 1 || piece.row_stride == columns);
    if (is_contiguous || piece.data == nullptr) {
      return piece.data;
    }
    if (piece.data != source_ || rows * columns > count_) {
      copy_block(piece, rows, columns, expanded_, columns);
      source_ = piece.data;
      count_ = rows * columns;
    }
    return expanded_;
  }

 private:
  const float* source_ = nullptr;
  int64_t count_ = 0;
  alignas(Floats16) float expanded_[piece_floats];
};

void map_elements(const MapLoop& loop, const float* a, const float* b, float* y, int64_t count) {
  if (count >= map_group) {
    loop(a, b, y, count / map_group);
    if (const int64_t last = count - map_group; count % map_group != 0) {
      loop(a == nullptr ? a : a + last, b == nullptr ? b : b + last, y + last, 1);
    }
    return;
  }
  float group[3][map_group] = {};
  std::copy_n(a, a == nullptr ? 0 : count, group[0]);
  std::copy_n(b, b == nullptr ? 0 : count, group[1]);
  loop(group[0], group[1], group[2], 1);
  std::copy_n(group[2], count, y);
}

// An absent input is null.
void map_blocks(const MapLoop& loop, const BlockLoops& loops, const float* a, const float* b,
                float* y) {
  const int64_t width = loops.columns();
  const int64_t piece_rows = std::max<int64_t>(1, piece_floats / width);
  Expander expanders[2];
  for (int64_t block = 0; block < loops.blocks(); ++block) {
    const Matrix inputs[] = {loops.block(0, a, block), loops.block(1, b, block)};
    for (int64_t row = 0; row < loops.rows(); row += piece_rows) {
      const int64_t rows = std::min(piece_rows, loops.rows() - row);
      for (int64_t column = 0; column < width; column += piece_floats) {
        const int64_t columns = std::min(piece_floats, width - column);
        map_elements(loop, expanders[0].expand(inputs[0].from(row, column), rows, columns),
                     expanders[1].expand(inputs[1].from(row, column), rows, columns), y,
                     rows * columns);
        y += rows * columns;
      }
    }
  }
}

// Runs of rows are added first to last, and the runs' sums first to last in double.
template <class V>
LOCKSTEP_INLINE void sum_columns(const float* x, int64_t rows, int64_t width, double* totals,
                                 float* y) {
  constexpr int64_t run = 16;
  std::fill_n(totals, width, 0.0);
  for (int64_t first = 0; first < rows; first += run) {
    const int64_t end = std::min(rows, first + run);
    for_columns<V>(0, width, [&](auto columns) {
      V sums = {};
      for (int64_t row = first; row < end; ++row) {
        sums += columns.of(x + row * width);
      }
      columns.set(y, sums);
    });
    for (int64_t column = 0; column < width; ++column) {
      totals[column] += y[column];
    }
  }
  std::copy_n(totals, width, y);
}

constexpr int64_t philox_blocks = 64;

// random_words() for many blocks, round by round, which is the form that the compiler vectorises.
LOCKSTEP_INLINE void draw_blocks(uint64_t key, uint64_t step, uint32_t position,
                                 uint32_t first_block, uint32_t (&words)[4][philox_blocks]) {
  std::iota(words[0], words[0] + philox_blocks, first_block);
  std::fill_n(words[1], philox_blocks, position);
  std::fill_n(words[2], philox_blocks, static_cast<uint32_t>(step));
  std::fill_n(words[3], philox_blocks, static_cast<uint32_t>(step >> 32));
  auto low_key = static_cast<uint32_t>(key);
  auto high_key = static_cast<uint32_t>(key >> 32);
#pragma GCC unroll 1
  for (int round = 0; round < 10; ++round) {
#pragma GCC unroll 1
    for (int64_t i = 0; i < philox_blocks; ++i) {
      const uint32_t a = words[0][i];
      const uint32_t b = words[2][i];
      words[0][i] =
          static_cast<uint32_t>(uint64_t{b} * PHILOX_M4x32_1 >> 32) ^ words[1][i] ^ low_key;
      words[2][i] =
          static_cast<uint32_t>(uint64_t{a} * PHILOX_M4x32_0 >> 32) ^ words[3][i] ^ high_key;
      words[1][i] = b * PHILOX_M4x32_1;
      words[3][i] = a * PHILOX_M4x32_0;
    }
    low_key += PHILOX_W32_0;
    high_key += PHILOX_W32_1;
  }
}

void draw_dropout(const DropoutMask& op, uint64_t step, uint32_t position, int64_t count,
                  float* factors) {
  constexpr int64_t run = 4 * philox_blocks;
  vectorised([=, key = op.key, probability = op.probability] {
    for (int64_t first = 0; first < count; first += run) {
      uint32_t words[4][philox_blocks];
      draw_blocks(key, step, position, static_cast<uint32_t>(first / 4), words);
      float drawn[run];
      for (int64_t block = 0; block < philox_blocks; ++block) {
        for (int64_t i = 0; i < 4; ++i) {
          drawn[4 * block + i] = dropout_factor(words[i][block], probability);
        }
      }
      std::copy_n(drawn, std::min(run, count - first), factors + first);
    }
  });
}

}  // namespace

Kernel make_kernel(const Elementwise& op, const Instruction& instruction) {
  const BlockLoops loops(map_loops(instruction));
  return {[&instruction, loops, loop = map_loop(op)](const Frame& frame) {
    const std::vector<Operand>& in = instruction.inputs;
    map_blocks(loop, loops, in.empty() ? nullptr : frame.at(in[0]),
               in.size() < 2 ? nullptr : frame.at(in[1]), frame.at(instruction.outputs[0]));
  }};
}

Kernel make_kernel(const Sum& op, const Instruction& instruction) {
  const std::array<int64_t, 3> extents = sum_extents(op, instruction.inputs[0].shape);
  const auto run = [&instruction, extents](const Frame& frame) {
    const float* x = frame.at(instruction.inputs[0]);
    float* y = frame.at(instruction.outputs[0]);
    auto* totals = reinterpret_cast<double*>(frame.scratch);
    with_simd([=]<class V>() {
      const auto [outer, summed, inner] = extents;
      for (int64_t o = 0; o < outer; ++o) {
        const float* terms = x + o * summed * inner;
        if (inner == 1) {
          y[o] = row_sum<V>(summed, [&](auto columns) { return columns.of(terms); });
        } else {
          sum_columns<V>(terms, summed, inner, totals, y + o * inner);
        }
      }
    });
  };
  return {run, extents[2] * byte_size(DType::f64)};
}

Kernel make_kernel(const DropoutMask& op, const Instruction& instruction) {
  return {[&op, &mask = instruction.outputs[0]](const Frame& frame) {
    const int64_t elements = mask.size() / mask.shape[0];
    for (int64_t sample = 0; sample < mask.shape[0]; ++sample) {
      draw_dropout(op, frame.constants->step, frame.span.position + sample, elements,
                   frame.at(mask) + sample * elements);
    }
  }};
}

}  // namespace lockstep::cpu
