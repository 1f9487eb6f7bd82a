// Slices, splits, padding, gathers and scatters.

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

#include "import/onnx/node_context.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::importing {
namespace {

constexpr int64_t max_parts = 1 << 16;

// The axes in this input, in its order; or else the first `count`.
Axes listed_axes(NodeContext& ctx, size_t i, size_t count) {
  const Proxy& x = ctx.input(0);
  Ints named(count);
  std::iota(named.begin(), named.end(), 0);
  named = ctx.has(i) ? ctx.ints(ctx.input(i)) : named;
  if (axes_of(x, named).size() != count) {
    refuse("its lists differ in length");
  }
  return x.axes(named);
}

Proxy slice(NodeContext& ctx) {
  Proxy x = ctx.input(0);
  const Ints starts = ctx.ints(ctx.input(1));
  const Ints ends = ctx.ints(ctx.input(2));
  const Axes axes = listed_axes(ctx, 3, starts.size());
  const Ints steps = ctx.has(4) ? ctx.ints(ctx.input(4)) : Ints(starts.size(), 1);
  if (ends.size() != starts.size() || steps.size() != starts.size() ||
      std::ranges::count(steps, 0) > 0) {
    refuse("it needs a start, an end and a step other than 0 for each axis");
  }
  const Shape in_file = ctx.shape_in_file(x);
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t extent = in_file[axes[i]];
    const int64_t step = steps[i];
    const int64_t back = step < 0 ? 1 : 0;
    const auto position = [&](int64_t named, int64_t lowest) {
      return std::min(std::max(named < 0 ? named + extent : named, lowest), extent - back);
    };
    const int64_t first = position(starts[i], 0);
    const int64_t reach = (position(ends[i], -back) - first) * (step < 0 ? -1 : 1);
    const int64_t count = ceil_div(std::max<int64_t>(reach, 0), std::abs(step));
    x = count == extent && step == 1 ? x : sliced(x, axes[i], first, count, step);
  }
  return x;
}

// The last may be shorter.
Ints even_parts(int64_t extent, int64_t size) {
  if (size < 1 || extent / size > max_parts) {
    refuse("it cannot cut an axis of {} into parts of {}", extent, size);
  }
  Ints sizes;
  for (int64_t left = extent; left > 0; left -= size) {
    sizes.push_back(std::min(size, left));
  }
  return sizes;
}

std::vector<Proxy> parts_of(const Proxy& x, int axis, const Ints& sizes) {
  if (sizes.empty() || std::ssize(sizes) > max_parts ||
      std::reduce(sizes.begin(), sizes.end()) != x.shape[axis]) {
    refuse("its parts do not add up to an axis of {}", x.shape[axis]);
  }
  std::vector<Proxy> parts;
  int64_t first = 0;
  for (const int64_t size : sizes) {
    parts.push_back(sliced(x, axis, first, size));
    first += size;
  }
  return parts;
}

Proxy split_to_outputs(NodeContext& ctx) {
  const Proxy& x = ctx.input(0);
  const int axis = x.axis(ctx.get_int("axis", 0));
  const int64_t count = std::ssize(ctx.node->outputs);
  Ints sizes = ctx.has(1) ? ctx.ints(ctx.input(1))
                          : even_parts(x.shape[axis], ceil_div(x.shape[axis], count));
  sizes.resize(count);
  const std::vector<Proxy> parts = parts_of(x, axis, sizes);
  ctx.more_outputs.assign(parts.begin() + 1, parts.end());
  return parts[0];
}

Proxy split_to_sequence(NodeContext& ctx) {
  const Proxy& x = ctx.input(0);
  const int axis = x.axis(ctx.get_int("axis", 0));
  const Proxy given = ctx.input_or(1, 1);
  const Ints sizes = ctx.ints(given);
  std::vector<Proxy> parts =
      parts_of(x, axis, given.rank() == 0 ? even_parts(x.shape[axis], sizes[0]) : sizes);
  if (!ctx.has(1) && ctx.get_int("keepdims", 1) == 0) {
    for (Proxy& part : parts) {
      part = ctx.take(part, axis, scalar(0));
    }
  }
  return {{}, nullptr, no_value, std::make_shared<const std::vector<Proxy>>(std::move(parts))};
}

Proxy sequence_at(NodeContext& ctx) {
  const auto parts = ctx.has(0) ? ctx.tensors.at(ctx.node->inputs[0]).sequence : nullptr;
  const int64_t position = ctx.int_item(1);
  if (parts == nullptr || position < -std::ssize(*parts) || position >= std::ssize(*parts)) {
    refuse("its sequence has no part {}", position);
  }
  return (*parts)[position < 0 ? position + std::ssize(*parts) : position];
}

// The source index of each of `count` padded positions, from `first` on.
Proxy border_sources(NodeContext& ctx, const std::string& mode, int64_t first, int64_t count,
                     int64_t extent) {
  const int64_t period = mode == "wrap" ? extent : std::max<int64_t>(2 * extent - 2, 1);
  const auto source = [&](int64_t i) {
    const int64_t position = first + i;
    const int64_t wrapped = (position % period + period) % period;
    return mode == "edge" ? std::clamp<int64_t>(position, 0, extent - 1)
                          : (wrapped < extent ? wrapped : period - wrapped);
  };
  return ctx.tabulate(DType::i64, count, source);
}

Proxy pad(NodeContext& ctx) {
  Proxy x = ctx.input(0);
  const std::string mode = ctx.get_choice("mode", {"constant", "reflect", "edge", "wrap"});
  const Ints pads = ctx.ints(ctx.input(1));
  const Axes axes = listed_axes(ctx, 3, ctx.has(3) ? pads.size() / 2 : x.rank());
  if (pads.size() != 2 * axes.size()) {
    refuse("it needs two counts for each axis");
  }
  const Proxy fill = ctx.reshape(ctx.input_or(2, 0), {});
  for (size_t i = 0; i < axes.size(); ++i) {
    const int axis = axes[i];
    const int64_t before = pads[i];
    const int64_t after = pads[i + axes.size()];
    if (mode == "constant") {
      x = ctx.pad(x, axis, before, after, fill);
      continue;
    }
    x = ctx.pad(x, axis, std::min<int64_t>(before, 0), std::min<int64_t>(after, 0), fill);
    const int64_t extent = x.shape[axis];
    if (extent == 0) {
      refuse("it has nothing to take its padding from");
    }
    const auto border = [&](int64_t first, int64_t count) {
      return ctx.take(x, axis,
                      border_sources(ctx, mode, first, std::max<int64_t>(count, 0), extent));
    };
    x = ctx.concat({border(-before, before), x, border(extent, after)}, axis);
  }
  return x;
}

// A negative index counts from the end.
Proxy wrap_negative(NodeContext& ctx, const Proxy& indices, int64_t extent) {
  const Proxy wide = ctx.cast(indices, DType::i64);
  const Proxy is_negative = ctx.cast(ctx.is_negative(wide), DType::i64);
  return ctx.add(wide, ctx.scale(is_negative, static_cast<double>(extent)));
}

// The offsets in the flattened x of indices along one axis. An invalid index lands outside x.
Proxy flat_offsets(NodeContext& ctx, const Proxy& x, int axis, const Proxy& named) {
  const Proxy position = wrap_negative(ctx, named, x.shape[axis]);
  const Proxy too_low = ctx.is_negative(position);
  const Proxy outside = ctx.add(too_low, ctx.less(scalar(x.shape[axis] - 1, DType::i64), position));
  return ctx.where(outside, scalar(0x1p31, DType::i64),
                   ctx.scale(position, static_cast<double>(dense_strides(x.shape)[axis])));
}

// 0, 1, ... along one axis of a value of this rank.
Proxy arange_along(NodeContext& ctx, int64_t count, int axis, int rank) {
  return ctx.reshape(ctx.arange(count), with_extent(Shape(rank, 1), axis, count));
}

// In a file with a fixed batch, such indices were made for that batch, and would pick the wrong
// samples from a grain of another size.
void refuse_fixed_samples(const NodeContext& ctx, const Proxy& x, int axis) {
  if (ctx.fixed_rows > 0 && x.depends_on.samples && axis == 0) {
    refuse("it picks samples by their number in the batch");
  }
}

Proxy gather(NodeContext& ctx) {
  const Proxy& x = ctx.input(0);
  const int axis = x.axis(ctx.get_int("axis", 0));
  refuse_fixed_samples(ctx, x, axis);
  return ctx.take(x, axis, wrap_negative(ctx, ctx.input(1), x.shape[axis]));
}

// The row of as_table() that each tuple of indices names. `shared` is ONNX's batch_dims.
Proxy flat_rows(NodeContext& ctx, const Proxy& x, const Proxy& indices, int64_t shared) {
  const int64_t depth = shared + indices.extent(-1);
  if (shared < 0 || shared >= indices.rank() || depth > x.rank()) {
    refuse("its indices {} do not fit {}", shape_text(indices.shape), shape_text(x.shape));
  }
  const Proxy front = broadcast(scalar(0), {x.shape.begin(), x.shape.begin() + depth});
  const int last = indices.rank() - 1;
  Proxy flat = broadcast(scalar(0, DType::i64), {indices.shape.begin(), indices.shape.end() - 1});
  for (int axis = 0; axis < depth; ++axis) {
    const Proxy along = axis < shared ? arange_along(ctx, indices.shape[axis], axis, last)
                                      : ctx.take(indices, last, scalar(axis - shared));
    flat = ctx.add(flat, flat_offsets(ctx, front, axis, along));
  }
  return flat;
}

Proxy flat_elements(NodeContext& ctx, const Proxy& x, int axis, const Proxy& indices) {
  if (indices.rank() != x.rank()) {
    refuse("its indices {} do not fit {}", shape_text(indices.shape), shape_text(x.shape));
  }
  Proxy flat = flat_offsets(ctx, x, axis, indices);
  for (int other = 0; other < x.rank(); ++other) {
    if (other != axis) {
      const Proxy along = arange_along(ctx, indices.shape[other], other, x.rank());
      flat = ctx.add(flat, flat_offsets(ctx, x, other, along));
    }
  }
  return flat;
}

Proxy as_table(NodeContext& ctx, const Proxy& x, int64_t depth) {
  const auto row = x.shape.begin() + depth;
  return ctx.reshape(x, batched(element_count({x.shape.begin(), row}), {row, x.shape.end()}));
}

Proxy gather_nd(NodeContext& ctx) {
  const int64_t shared = ctx.get_int("batch_dims", 0);
  refuse_fixed_samples(ctx, ctx.input(0), static_cast<int>(shared));
  const Proxy flat = flat_rows(ctx, ctx.input(0), ctx.input(1), shared);
  return ctx.take(as_table(ctx, ctx.input(0), shared + ctx.input(1).extent(-1)), 0, flat);
}

Proxy add_rows(NodeContext& ctx, const Proxy& table, ValueId places, const Proxy& updates) {
  const ValueId start = ctx.value(ctx.cast(table, DType::f32));
  const ValueId added = ctx.value(ctx.cast(updates, DType::f32));
  return ctx.cast(ctx.proxy(ctx.builder.apply(ScatterAdd{}, {start, places, added})), table.dtype);
}

// The kernel adds floats. So the updates go through it digit by digit, in a base so small that no
// sum of digits passes 2^24.
Proxy add_integer_rows(NodeContext& ctx, const Proxy& table, ValueId places, const Proxy& updates) {
  const int bits = 24 - static_cast<int>(std::bit_width(static_cast<uint64_t>(updates.shape[0])));
  if (bits < 1) {
    refuse("it adds 2^23 integers or more; a smaller --grain may help");
  }
  const bool kept_fp32 = std::exchange(ctx.builder.graph.keeps_fp32, true);
  const Proxy base = scalar(std::ldexp(1, bits), DType::i64);
  const Proxy zeros = broadcast(scalar(0, DType::i64), table.shape);
  std::vector<Proxy> sums;
  Proxy rest = ctx.cast(updates, DType::i64);
  for (int done = 0; done < 8 * byte_size(table.dtype); done += bits) {
    const Proxy higher = ctx.divide(rest, base);
    sums.push_back(add_rows(ctx, zeros, places, ctx.subtract(rest, ctx.multiply(higher, base))));
    rest = higher;
  }
  ctx.builder.graph.keeps_fp32 = kept_fp32;
  Proxy total = zeros;
  for (auto digit = sums.rbegin(); digit != sums.rend(); ++digit) {
    total = ctx.add(ctx.multiply(total, base), *digit);
  }
  return ctx.add(table, ctx.cast(total, table.dtype));
}

// `flat` names rows of as_table(). They are indexed along `axis` of the first input.
Proxy scattered(NodeContext& ctx, const Proxy& flat, int64_t depth, int axis) {
  const Proxy& x = ctx.input(0);
  const bool adds = ctx.get_choice("reduction", {"none", "add"}) == "add";
  const Proxy table = as_table(ctx, x, depth);
  const Proxy updates = ctx.reshape(ctx.input(2), with_extent(table.shape, 0, flat.size()));
  const Ints indices = adds && !flat.constant ? Ints() : ctx.ints(flat);
  const int64_t rows = table.shape[0];
  if (std::ranges::any_of(indices, [&](int64_t row) { return row < 0 || row >= rows; })) {
    refuse("it writes outside {}", shape_text(x.shape));
  }
  if (adds && updates.size() > 0) {
    refuse_fixed_samples(ctx, x, axis);
    const ValueId places = ctx.index_value(flat, rows);
    return ctx.reshape(is_integer(x.dtype) ? add_integer_rows(ctx, table, places, updates)
                                           : add_rows(ctx, table, places, updates),
                       x.shape);
  }
  // An assignment gathers each row of the result from the old rows or the updates.
  std::vector<double> sources = ctx.values(ctx.arange(rows));
  for (int64_t update = 0; update < std::ssize(indices); ++update) {
    sources[indices[update]] = static_cast<double>(rows + update);
  }
  const Proxy all = ctx.concat({table, updates}, 0);
  return ctx.reshape(ctx.take(all, 0, make_constant(DType::i64, {rows}, sources)), x.shape);
}

Proxy scatter_nd(NodeContext& ctx) {
  const Proxy flat = flat_rows(ctx, ctx.input(0), ctx.input(1), 0);
  return scattered(ctx, flat, ctx.input(1).extent(-1), 0);
}

Proxy scatter_elements(NodeContext& ctx) {
  const Proxy& x = ctx.input(0);
  const int axis = x.axis(ctx.get_int("axis", 0));
  return scattered(ctx, flat_elements(ctx, x, axis, ctx.input(1)), x.rank(), axis);
}

Proxy gather_elements(NodeContext& ctx) {
  const Proxy& x = ctx.input(0);
  return take_elements(ctx, x, x.axis(ctx.get_int("axis", 0)), ctx.input(1));
}

Proxy triangle(NodeContext& ctx) {
  const Proxy& x = ctx.input(0);
  const Proxy rows = ctx.unsqueeze(ctx.arange(x.extent(-2)), 1);
  const Proxy diagonal = ctx.shift(rows, ctx.item(ctx.input_or(1, 0)));
  const Proxy columns = ctx.arange(x.extent(-1));
  return ctx.keep_where(x, ctx.get_int("upper", 1) != 0
                               ? ctx.less(ctx.shift(diagonal, -1), columns)
                               : ctx.less(columns, ctx.shift(diagonal, 1)));
}

Proxy one_hot(NodeContext& ctx) {
  const int64_t depth = std::max<int64_t>(ctx.int_item(1), 0);
  const Proxy indices = wrap_negative(ctx, ctx.input(0), depth);
  const Proxy is_hot = ctx.equal(ctx.unsqueeze(indices, indices.rank()), ctx.arange(depth));
  const Proxy pair = ctx.reshape(ctx.input(2), {2});
  const Proxy y = ctx.where(is_hot, sliced(pair, 0, 1, 1), sliced(pair, 0, 0, 1));
  return movedim(y, -1, y.axis(ctx.get_int("axis", -1)));
}

}  // namespace

Proxy take_elements(NodeContext& ctx, const Proxy& x, int axis, const Proxy& indices) {
  refuse_fixed_samples(ctx, x, axis);
  const Proxy flat = flat_elements(ctx, x, axis, indices);
  return ctx.take(ctx.reshape(x, {-1}), 0, flat);
}

Converters indexing_converters() {
  return {
      {"Slice", {1, slice}},
      {"Split", {1, split_to_outputs}},
      {"SplitToSequence", {1, split_to_sequence}},
      {"SequenceAt", {1, sequence_at}},
      {"Concat",
       {all_inputs,
        [](NodeContext& ctx) { return ctx.concat(ctx.inputs(), ctx.get_int("axis", 0)); }}},
      {"Pad", {1, pad}},
      {"Gather", {1, gather}},
      {"GatherND", {1, gather_nd}},
      {"GatherElements", {1, gather_elements}},
      {"ScatterND", {3, scatter_nd}},
      {"ScatterElements", {3, scatter_elements}},
      {"Trilu", {1, triangle}},
      {"OneHot", {0, one_hot}},
  };
}

}  // namespace lockstep::importing
