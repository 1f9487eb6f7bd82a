#pragma once

// An attention's arrays, copied to the scratch so that each head's part is a dense matrix.

#include <vector>

#include "backend/cuda/copies.hpp"
#include "backend/cuda/products.hpp"

namespace lockstep::cuda {

// The heads that are worked on together.
struct Round {
  int64_t first;
  int64_t count;
};

// An operand {N, length, parts * heads * depth} as {parts, N * heads, length, depth}.
class Heads {
 public:
  Heads(const Operand& original, int64_t parts, int64_t heads, DType dtype, Setup& setup)
      : original_(original),
        split_(setup.scratch(
            {parts, original.shape[0], heads, original.shape[1], original.shape[2] / parts / heads},
            dtype)),
        copy_({split_.shape,
               {heads * depth(), original.shape[1] * original.shape[2], depth(), original.shape[2],
                1}},
              setup.instruction.layer) {}

  int64_t depth() const { return split_.shape[4]; }

  void split(const Context& ctx) const {
    copy_.enqueue(ctx.stream, ctx.array(original_), ctx.array(split_));
  }

  void merge(const Context& ctx) const {
    copy_.reversed().enqueue(ctx.stream, ctx.array(split_), ctx.array(original_));
  }

  Matrices of(const Context& ctx, const Round& round, int64_t part = 0) const {
    const int64_t matrix = split_.shape[3] * depth();
    const int64_t first = part * split_.shape[1] * split_.shape[2] + round.first;
    return {ctx.array(split_).part(first * matrix, round.count * matrix), depth(), matrix};
  }

 private:
  Operand original_;
  Operand split_;
  StridedCopy copy_;
};

enum Part { query_part, key_part, value_part };

// Queries, keys and values, or their gradients: one packed operand or three.
class Triple {
 public:
  Triple(const Attention& op, const Operand* operands, DType dtype, Setup& setup) {
    for (int i = 0; i < op.sources(); ++i) {
      arrays_.emplace_back(operands[i], op.packed ? 3 : 1, op.heads, dtype, setup);
    }
  }

  const std::vector<Heads>& arrays() const { return arrays_; }

  Matrices of(const Context& ctx, const Round& round, Part part) const {
    return arrays_.size() == 1 ? arrays_[0].of(ctx, round, part) : arrays_[part].of(ctx, round);
  }

 private:
  std::vector<Heads> arrays_;
};

}  // namespace lockstep::cuda
