#pragma once

#include "import/aten/call.hpp"

// Reading and writing a tensor at indices. The indexed axes are flattened into the rows of a table,
// and the other axes form its columns, so that the kernels move whole rows.

namespace lockstep::aten {

// The assertion that fails when an index is out of range and no NaN would show it.
inline constexpr const char* index_claim = "every index of a gather or a scatter is in range";

struct Picks {
  Axes order;             // the indexed axes, and then the others
  int64_t row_count = 1;  // the product of the indexed axes
  Shape row_shape;        // the other axes
  Proxy rows;             // i32, in the shape that the indices broadcast to

  Shape picked_shape() const;  // {rows.shape..., row_shape...}
};

// As i32. An i64 that does not fit stays out of range.
Proxy narrow_index(Call& c, const Proxy& index);

// 0 to count - 1, as i32 of shape {count, 1, ..., 1}.
Proxy counting_index(Call& c, int64_t count, int trailing_ones = 0);

// `indices` has an i32 index for each axis of `shape`, or an undefined one for an axis that is
// taken whole. The caller knows that all are in range.
Picks trusted_picks(Call& c, const Shape& shape, const std::vector<Proxy>& indices);

// The same for the model's own indices. If one is out of range, so is its row.
Picks checked_picks(Call& c, const Shape& shape, const std::vector<Proxy>& indices);

void assert_in_range(Call& c, const Picks& picks);

// The result has picked_shape(). A row that is out of range gives NaN in floats.
Proxy read_picks(Call& c, const Proxy& x, const Picks& picks);

// `updates` broadcasts to picked_shape(), and is combined into x in row-major order. A row that is
// out of range is skipped.
Proxy write_picks(Call& c, Combine how, const Proxy& x, const Picks& picks, const Proxy& updates);

// Undoes permute(x, order).
Proxy unpermute(const Proxy& x, const Axes& order);

// ATen indexes and reduces a scalar as if it had one axis.
Proxy scalar_as_vector(Call& c, const Proxy& x);

}  // namespace lockstep::aten
