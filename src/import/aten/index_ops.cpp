// Gathering and scattering.

#include <algorithm>

#include "import/aten/lines.hpp"
#include "import/aten/picks.hpp"
#include "import/aten/sampling_ops.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::aten {
namespace {

using namespace importing;

// Narrower rows are widened by transposing the axes before the indexed ones into them.
constexpr int64_t min_indexed_row = 8;

// A tensor, the places that an op names in it, and the order of the axes that the op reads or
// writes: permuted by `order`, they have picks.picked_shape().
struct Indexed {
  Proxy x;
  Picks picks;
  Axes order;
};

// NumPy's rule: the indices' axes replace the indexed ones if those are adjacent, and else lead.
Indexed indexed_by_list(Call& c, const Proxy& x, std::vector<Proxy> indices) {
  if (std::ssize(indices) > x.rank() || std::ranges::none_of(indices, &Proxy::defined)) {
    refuse("its indices do not fit a value of shape {}", shape_text(x.shape));
  }
  indices.resize(x.rank());
  Axes axes = axes_from(0, x.rank());
  std::erase_if(axes, [&](int axis) { return !indices[axis].defined(); });
  const bool are_adjacent = axes.back() - axes.front() + 1 == std::ssize(axes);
  int before = are_adjacent ? axes.front() : 0;
  const int index_rank = std::ranges::max(indices, {}, &Proxy::rank).rank();
  const bool may_be_slice = std::ssize(axes) == 1 && indices[axes[0]].size() == 1;
  if (!may_be_slice && lines_shape(x.shape, 0, axes.back() + 1)[2] >= min_indexed_row) {
    for (int axis = 0; axis < before; ++axis) {
      indices[axis] = counting_index(c, x.shape[axis], before - 1 - axis + index_rank);
    }
    before = 0;
  }
  const Picks picks = checked_picks(c, x.shape, indices);
  Axes order = axes_from(0, static_cast<int>(picks.picked_shape().size()));
  std::rotate(order.begin(), order.begin() + before, order.begin() + before + picks.rows.rank());
  return {x, picks, order};
}

// (self, indices). A negative index counts from the end.
Indexed advanced_indexing(Call& c) {
  const Proxy x = c.tensor(0);
  std::vector<Proxy> indices = c.tensors(1);
  for (int axis = 0; axis < std::ssize(indices); ++axis) {
    if (indices[axis].defined()) {
      const Proxy index = narrow_index(c, indices[axis]);
      const Proxy extent = scalar(static_cast<double>(x.extent(axis)), DType::i32);
      indices[axis] = c.add(index, c.keep_where(extent, c.is_negative(index)));
    }
  }
  return indexed_by_list(c, x, std::move(indices));
}

// (self, dim, index), as index_select has them.
Indexed axis_indexing(Call& c) {
  const Proxy x = scalar_as_vector(c, c.tensor(0));
  std::vector<Proxy> indices(x.axis(c.integer(1)) + 1);
  indices.back() = c.reshape(narrow_index(c, c.tensor(2)), {c.tensor(2).size()});
  return indexed_by_list(c, x, std::move(indices));
}

// (self, dim, index), as gather has them. Axes along which the index is broadcast move whole.
Indexed element_indexing(Call& c) {
  const Proxy x = scalar_as_vector(c, c.tensor(0));
  const int dim = x.axis(c.integer(1));
  Proxy index = narrow_index(c, scalar_as_vector(c, c.tensor(2)));
  if (index.rank() != x.rank()) {
    refuse("its index {} does not fit {}", shape_text(index.shape), shape_text(x.shape));
  }
  Axes axes;
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const bool repeats = index.strides[axis] == 0 || index.shape[axis] == 1;
    if (axis != dim && repeats && index.shape[axis] == x.shape[axis]) {
      index = sliced(index, axis, 0, 1);
    } else {
      axes.push_back(axis);
      shape.push_back(index.shape[axis]);
    }
  }
  std::vector<Proxy> indices(x.rank());
  for (size_t i = 0; i < axes.size(); ++i) {
    indices[axes[i]] = axes[i] == dim
                           ? c.reshape(index, shape)
                           : counting_index(c, shape[i], static_cast<int>(axes.size() - 1 - i));
  }
  const Picks picks = checked_picks(c, x.shape, indices);
  return {x, picks, picks.order};
}

Proxy read_indexed(Call& c, const Indexed& at) {
  if (!is_float(at.x.dtype)) {
    assert_in_range(c, at.picks);
  }
  return unpermute(read_picks(c, at.x, at.picks), at.order);
}

// The values to write, broadcast and permuted to picks.picked_shape().
Proxy updates_for(Call& c, const Indexed& at, Proxy values) {
  const Shape shape = unpermute(broadcast(scalar(0), at.picks.picked_shape()), at.order).shape;
  while (values.shape.size() > shape.size()) {
    values = c.reshape(values, {values.shape.begin() + 1, values.shape.end()});
  }
  return permute(broadcast(c.cast(values, at.x.dtype), shape), at.order);
}

Proxy write_indexed(Call& c, Combine how, const Indexed& at, const Proxy& values) {
  assert_in_range(c, at.picks);
  return write_picks(c, how, at.x, at.picks, updates_for(c, at, values));
}

// Divides each row of `sums` by the number of its terms. Integers are rounded down.
Proxy mean_of_scattered(Call& c, const Indexed& at, const Proxy& sums, bool includes_self) {
  Picks picks = at.picks;
  const Axes whole(picks.order.end() - std::ssize(picks.row_shape), picks.order.end());
  std::ranges::fill(picks.row_shape, 1);
  const Proxy one = scalar(1, DType::i32);
  const Proxy start =
      broadcast(includes_self ? one : scalar(0, DType::i32), with_ones_at(sums.shape, whole));
  const Proxy counts = c.maximum(write_picks(c, Combine::add, start, picks, one), one);
  const Proxy mean = c.divide(sums, counts);
  return is_float(mean.dtype) ? mean : c.subtract(mean, c.less(sums, c.multiply(mean, counts)));
}

Proxy reduce_indexed(Call& c, Indexed at, const Proxy& values, const std::string& reduction,
                     bool includes_self) {
  static const std::map<std::string, Combine> combines = {
      {"sum", Combine::add},        {"add", Combine::add},           {"mean", Combine::add},
      {"prod", Combine::multiply},  {"multiply", Combine::multiply}, {"amax", Combine::maximum},
      {"amin", Combine::minimum},   {"max", Combine::maximum},       {"min", Combine::minimum},
      {"replace", Combine::replace}};
  if (!combines.contains(reduction)) {
    refuse("it names an unknown reduction");
  }
  const Combine how = combines.at(reduction);
  if (!includes_self) {
    // A row that gets updates starts from a value that changes nothing.
    const bool picks_one = how == Combine::maximum || how == Combine::minimum;
    const Proxy neutral = picks_one ? values : scalar(how == Combine::multiply ? 1 : 0);
    at.x = write_picks(c, Combine::replace, at.x, at.picks, updates_for(c, at, neutral));
  }
  const Proxy y = write_indexed(c, how, at, values);
  return reduction == "mean" ? mean_of_scattered(c, at, y, includes_self) : y;
}

// (self, dim, index, src). Only the part of src that the index covers is read.
Proxy scatter_elements(Call& c, const std::string& reduction, bool includes_self = true) {
  const Proxy index = c.tensor(2);
  if (index.size() == 0) {
    return c.tensor(0);
  }
  Proxy values = c.tensor(3);
  for (int axis = 0; axis < values.rank(); ++axis) {
    values = sliced(values, axis, 0, scalar_as_vector(c, index).extent(axis));
  }
  return reduce_indexed(c, element_indexing(c), values, reduction, includes_self);
}

// (self, dim, index, source, alpha)
Results add_along_axis(Call& c) {
  const Proxy source = c.operand(3);
  return write_indexed(c, Combine::add, axis_indexing(c), c.multiply(source, c.operand(4)));
}

// (weight, indices)
Results embedding_rows(Call& c) {
  const Proxy table = c.tensor(0);
  const Proxy index = narrow_index(c, c.tensor(1));
  return read_indexed(c, indexed_by_list(c, table, {index}));
}

// (dy, indices, num_weights, padding_idx, scale_grad_by_freq). The compiler fuses the GatherGrad
// into the parameter's AddGradient.
Results embedding_gradient(Call& c) {
  const Shape table = c.shape();
  if (table.size() != 2 || element_count(table) == 0 || c.tensor(1).size() == 0) {
    return broadcast(scalar(0), table);
  }
  Proxy rows = c.proxy(c.index_value(narrow_index(c, c.tensor(1)), table[0]));
  Proxy dy = c.reshape(c.operand(0), {rows.size(), table[1]});
  if (c.flag(4)) {
    const Proxy ones = broadcast(scalar(1), {rows.size(), 1});
    dy = c.divide(dy, c.take(c.apply(GatherGrad{{table[0], 1}}, {ones, rows}), 0, rows));
  }
  if (c.integer(3) >= 0) {
    const Proxy padding = scalar(c.number(3), DType::i32);
    rows = c.where(c.equal(rows, padding), scalar(-1, DType::i32), rows);
  }
  return c.apply(GatherGrad{table}, {dy, rows});
}

// For each true element of a vector the number of true ones before it, and -1 for a false one.
Proxy ranks_of_true(Call& c, const Proxy& mask) {
  const Proxy counts = scan_along(c, Combine::add, c.cast(mask, DType::i32), 0);
  return c.shift(c.keep_where(counts, mask), -1);
}

// A mask as a vector, with one element for each run of trailing axes that it is broadcast along.
Proxy mask_of_rows(Call& c, const Proxy& mask, const Shape& shape) {
  Proxy rows = broadcast(c.cast(mask, DType::boolean), shape);
  for (int axis = rows.rank() - 1; axis >= 0 && rows.strides[axis] == 0; --axis) {
    rows = sliced(rows, axis, 0, 1);
  }
  return c.reshape(rows, {-1});
}

// (self, mask, source)
Results scatter_where_true(Call& c) {
  const Proxy mask = mask_of_rows(c, c.tensor(1), c.shape());
  const Proxy x = c.reshape(broadcast(c.operand(0), c.shape()), {mask.size(), -1});
  const Proxy source = c.reshape(c.operand(2), {c.tensor(2).size()});
  const int64_t width = std::max<int64_t>(x.shape[1], 1);
  const int64_t rows = source.size() / width;
  // Row 0 serves the false elements, so that only a source that is too short is out of range.
  const Proxy table = c.reshape(c.pad(sliced(source, 0, 0, rows * width), 0, width, 0, scalar(0)),
                                {rows + 1, width});
  const Proxy places = c.shift(ranks_of_true(c, mask), 1);
  const Proxy taken = read_indexed(c, indexed_by_list(c, table, {places}));
  return c.where(c.unsqueeze(mask, 1), taken, x);
}

// (dy, mask, the source's sizes)
Results gradient_where_true(Call& c) {
  const Proxy dy = c.operand(0);
  const int64_t size = element_count(c.shape());
  if (dy.size() == 0) {
    return broadcast(scalar(0), {size});
  }
  const Proxy mask = mask_of_rows(c, c.tensor(1), dy.shape);
  const Proxy rows = c.reshape(dy, {mask.size(), -1});
  const Proxy zeros = broadcast(scalar(0), {ceil_div(size, rows.shape[1]), rows.shape[1]});
  const Picks picks = trusted_picks(c, zeros.shape, {ranks_of_true(c, mask), Proxy()});
  return sliced(c.reshape(write_picks(c, Combine::replace, zeros, picks, rows), {-1}), 0, 0, size);
}

// (self, size, fill_value) -> {size, rank}
Results nonzero_places(Call& c) {
  const Proxy x = c.tensor(0);
  const Proxy fill = c.operand(2);
  if (x.size() == 0 || x.rank() == 0) {
    return broadcast(fill, c.shape());
  }
  const Proxy mask = c.reshape(c.cast(x, DType::boolean), {-1});
  const Proxy none = broadcast(scalar(-1, DType::i32), {c.integer(1)});
  const Picks picks = trusted_picks(c, none.shape, {ranks_of_true(c, mask)});
  const Proxy flat =
      c.unsqueeze(write_picks(c, Combine::replace, none, picks, counting_index(c, x.size())), 1);
  const Strides strides = dense_strides(x.shape);
  const auto by_axis = [&](const Shape& numbers) {
    return make_constant(DType::i32, {x.rank()}, {numbers.begin(), numbers.end()});
  };
  const Proxy steps = c.divide(flat, by_axis(strides));
  const Proxy extents = by_axis(x.shape);
  const Proxy places = c.subtract(steps, c.multiply(c.divide(steps, extents), extents));
  return c.where(c.is_negative(flat), fill, places);
}

}  // namespace

Lowerings index_lowerings() {
  const auto scatter = [](Call& c) {
    return scatter_elements(c, c.has(4) ? c.text(4) : "replace");
  };
  Lowerings all = {
      {"index.Tensor", [](Call& c) { return read_indexed(c, advanced_indexing(c)); }},
      {"index_select", [](Call& c) { return read_indexed(c, axis_indexing(c)); }},
      {"gather", [](Call& c) { return read_indexed(c, element_indexing(c)); }},
      {"embedding", embedding_rows},
      {"embedding_dense_backward", embedding_gradient},
      {"index_put",
       [](Call& c) {
         const Combine how = c.flag(3) ? Combine::add : Combine::replace;
         return write_indexed(c, how, advanced_indexing(c), c.tensor(2));
       }},
      {"index_add", add_along_axis},
      {"index_copy",
       [](Call& c) { return write_indexed(c, Combine::replace, axis_indexing(c), c.tensor(3)); }},
      {"index_reduce",
       [](Call& c) {
         return reduce_indexed(c, axis_indexing(c), c.tensor(3), c.text(4), c.flag(5));
       }},
      {"scatter", scatter},
      {"scatter_add", [](Call& c) { return scatter_elements(c, "sum"); }},
      {"scatter_reduce", [](Call& c) { return scatter_elements(c, c.text(4), c.flag(5)); }},
      {"masked_scatter", scatter_where_true},
      {"masked_scatter_backward", gradient_where_true},
      {"nonzero_static", nonzero_places},
  };
  all.merge(sampling_lowerings());
  all.merge(grid_sampling_lowerings());
  return all;
}

}  // namespace lockstep::aten
