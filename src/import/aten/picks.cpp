#include "import/aten/picks.hpp"

#include <algorithm>

#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::aten {
namespace {

using namespace importing;

// A larger sum of constant indices is computed in each step, and not stored in the graph.
constexpr int64_t max_folded_index = 1 << 16;

// The GPU links GatherGrad's equal indices in quadratic time, while Scatter sorts them.
constexpr int64_t max_linked_indices = 1 << 13;

Proxy is_index_below(Call& c, const Proxy& index, int64_t end) {
  const Proxy is_below = c.less(index, scalar(static_cast<double>(end), DType::i32));
  return c.keep_where(is_below, c.less(scalar(-1, DType::i32), index));
}

}  // namespace

Shape Picks::picked_shape() const {
  Shape shape = rows.shape;
  shape.insert(shape.end(), row_shape.begin(), row_shape.end());
  return shape;
}

Proxy narrow_index(Call& c, const Proxy& index) {
  if (index.dtype != DType::i32 && index.dtype != DType::i64) {
    refuse("its indices are {}, and not int32 or int64", dtype_name(index.dtype));
  }
  return c.cast(index.dtype == DType::i64 ? c.map(Clip{-0x1p30F, 0x1p30F}, index) : index,
                DType::i32);
}

Proxy counting_index(Call& c, int64_t count, int trailing_ones) {
  return c.reshape(c.tabulate(DType::i32, count, std::identity()),
                   with_extent(Shape(trailing_ones + 1, 1), 0, count));
}

Picks trusted_picks(Call& c, const Shape& shape, const std::vector<Proxy>& indices) {
  Picks picks;
  picks.order = axes_from(0, static_cast<int>(shape.size()));
  std::stable_partition(picks.order.begin(), picks.order.end(),
                        [&](int axis) { return indices[axis].defined(); });
  Proxy folded = scalar(0, DType::i32);
  Proxy computed = folded;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (!indices[axis].defined()) {
      picks.row_shape.insert(picks.row_shape.begin(), shape[axis]);
      continue;
    }
    const Proxy term = c.scale(indices[axis], static_cast<double>(picks.row_count));
    const Proxy distinct = unbroadcast(term);
    const int64_t sums = element_count(broadcast_shape(unbroadcast(folded).shape, distinct.shape));
    if (term.constant && sums <= std::max(max_folded_index, distinct.size())) {
      folded = c.add(folded, term);
    } else {
      computed = c.add(computed, broadcast(c.proxy(c.value(distinct)), term.shape));
    }
    picks.row_count *= shape[axis];
  }
  picks.rows = c.add(computed, folded);
  return picks;
}

Picks checked_picks(Call& c, const Shape& shape, const std::vector<Proxy>& indices) {
  Picks picks = trusted_picks(c, shape, indices);
  const bool is_flattened = picks.row_shape.size() + 1 < shape.size();
  Proxy is_inside = scalar(1, DType::boolean);
  for (size_t axis = 0; axis < shape.size() && picks.rows.size() > 0; ++axis) {
    if (indices[axis].constant) {
      for (const double index : c.values(unbroadcast(indices[axis]))) {
        if (index < 0 || index >= static_cast<double>(shape[axis])) {
          refuse("it has the index {} on axis {} of {}", index, axis, shape_text(shape));
        }
      }
    } else if (indices[axis].defined() && is_flattened) {
      is_inside = c.keep_where(is_index_below(c, indices[axis], shape[axis]), is_inside);
    }
  }
  if (!is_inside.constant) {
    picks.rows = c.shift(c.keep_where(c.shift(picks.rows, 1), is_inside), -1);
  }
  return picks;
}

void assert_in_range(Call& c, const Picks& picks) {
  const auto total = c.totals.assertions.find(index_claim);
  if (!c.asserts || total == c.totals.assertions.end() || picks.rows.constant) {
    return;
  }
  const Proxy rows = c.reshape(unbroadcast(picks.rows), {-1});
  const Proxy fails = c.cast(c.is_zero(is_index_below(c, rows, picks.row_count)), DType::f32);
  c.builder.add_node(AddTotal{total->second}, {c.value(c.sum(fails, {0}))});
}

Proxy read_picks(Call& c, const Proxy& x, const Picks& picks) {
  const Proxy table = c.reshape(permute(x, picks.order), batched(picks.row_count, picks.row_shape));
  return c.take(table, 0, picks.rows);
}

Proxy write_picks(Call& c, Combine how, const Proxy& x, const Picks& picks, const Proxy& updates) {
  const Proxy terms = broadcast(c.cast(updates, x.dtype), picks.picked_shape());
  if (terms.size() == 0) {
    return x;
  }
  const Proxy ordered = permute(x, picks.order);
  const Shape table = {picks.row_count, element_count(picks.row_shape)};
  const Proxy rows = c.proxy(c.index_value(picks.rows, picks.row_count));
  const Proxy values = c.reshape(terms, {rows.size(), table[1]});
  const bool only_sums = how == Combine::add && is_float(x.dtype) && uniform(x) == 0.0;
  Proxy y;
  if (only_sums && rows.size() <= max_linked_indices) {
    y = c.apply(GatherGrad{table}, {values, rows});
  } else {
    const Proxy start = c.reshape(ordered, table);
    y = c.apply(Scatter{how}, {start, rows, values});
  }
  return unpermute(c.reshape(y, ordered.shape), picks.order);
}

Proxy unpermute(const Proxy& x, const Axes& order) {
  Axes inverse(order.size());
  for (int place = 0; place < std::ssize(order); ++place) {
    inverse[order[place]] = place;
  }
  return permute(x, inverse);
}

Proxy scalar_as_vector(Call& c, const Proxy& x) {
  return x.rank() == 0 ? c.reshape(x, {1}) : x;
}

}  // namespace lockstep::aten
