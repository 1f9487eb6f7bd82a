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

// Where some heads lie in an operand {N, length, width}.
struct HeadColumns {
  int64_t first;  // in heads
  int64_t heads;
  int64_t group;  // query heads for each of these
  int64_t depth;
};

// Those heads as {N * heads * group, length, depth}: one matrix for each query head.
class Heads {
 public:
  Heads(const Operand& original, const HeadColumns& columns, DType dtype, Setup& setup);

  // Repeats each head for its group.
  void split(const Context& ctx) const;
  // Sums each group's matrices, in order.
  void merge(const Context& ctx) const;

  Matrices of(const Round& round) const {
    const int64_t matrix = original_.shape[1] * columns_.depth;
    return {split_, columns_.depth, matrix, round.first * matrix};
  }

 private:
  Operand original_;
  HeadColumns columns_;
  Operand split_;
  StridedCopy copy_;
};

enum Part { query_part, key_part, value_part };

// Queries, keys and values, or their gradients: one packed operand or three.
class Triple {
 public:
  // k and v are held in `key_dtype`.
  Triple(const Attention& op, const Operand* operands, DType query_dtype, DType key_dtype,
         Setup& setup);

  const std::vector<Heads>& arrays() const { return arrays_; }

  Matrices of(const Round& round, Part part) const { return arrays_[part].of(round); }

 private:
  std::vector<Heads> arrays_;
};

}  // namespace lockstep::cuda
