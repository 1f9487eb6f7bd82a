// Ops that make a tensor from numbers. Their results are constants, which later ops fold.

#include <algorithm>

#include "import/aten/term.hpp"

namespace lockstep::aten::pointwise {
namespace {

using namespace importing;

Lowering filled_with(size_t i) {
  return [=](Call& c) { return broadcast(operand(c, i), c.shape()); };
}

// Memory that PyTorch leaves undefined holds zeros, so that no result depends on earlier steps.
Results all_zeros(Call& c) {
  return broadcast(scalar(0, c.dtype()), c.shape());
}

// (start, end, step)
Results range_of(Call& c) {
  const int64_t count = element_count(c.shape());
  if (is_float(c.dtype())) {
    const double start = c.number(0);
    const double step = c.number(2);
    return c.tabulate(DType::f32, count,
                      [&](int64_t i) { return start + step * static_cast<double>(i); });
  }
  const Term offsets = Term(c, c.arange(count)) * argument(c, 2).to(DType::i64);
  return offsets + argument(c, 0).to(DType::i64);
}

// (row, col, offset) -> {2, count}: the rows, and then the columns.
Proxy triangle_indices(Call& c, bool is_upper) {
  const int64_t columns = c.integer(1);
  const int64_t offset = c.integer(2);
  const int64_t count = element_count(c.shape()) / 2;
  c.count_folded(2 * count);
  std::vector<double> indices(2 * count);
  int64_t row = is_upper ? 0 : std::max<int64_t>(-offset, 0);
  const auto first_column = [&] { return is_upper ? std::max<int64_t>(row + offset, 0) : 0; };
  int64_t column = first_column();
  for (int64_t i = 0; i < count; ++i) {
    indices[i] = static_cast<double>(row);
    indices[count + i] = static_cast<double>(column);
    if (++column >= (is_upper ? columns : std::min(columns, row + offset + 1))) {
      ++row;
      column = first_column();
    }
  }
  return make_constant(DType::i64, {2, count}, std::move(indices));
}

}  // namespace

Lowerings creation_lowerings() {
  return {
      {"scalar_tensor", filled_with(0)},
      {"full", filled_with(1)},
      {"full_like", filled_with(1)},
      {"copy", filled_with(1)},
      {"empty", all_zeros},
      {"empty_strided", all_zeros},
      {"empty_permuted", all_zeros},
      {"new_empty_strided", all_zeros},
      {"arange.start_step", range_of},
      {"triu_indices", [](Call& c) { return triangle_indices(c, true); }},
      {"tril_indices", [](Call& c) { return triangle_indices(c, false); }},
  };
}

}  // namespace lockstep::aten::pointwise
