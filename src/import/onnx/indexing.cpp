// Ops that cut, join, pad and pick.

#include <algorithm>
#include <numeric>

#include "import/onnx/call.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::importing {
namespace {

constexpr int64_t exact_in_float = int64_t{1} << 24;
constexpr int64_t max_parts = 1 << 16;

// The axes in this input, in its order; or else the first `count`.
Axes listed_axes(Call& call, size_t i, size_t count) {
  const Term& x = call.input(0);
  Numbers named(count);
  std::iota(named.begin(), named.end(), 0);
  named = call.has(i) ? call.numbers(call.input(i)) : named;
  if (axes_of(x, named).size() != count) {
    refuse("its lists differ in length");
  }
  Axes axes(count);
  std::ranges::transform(named, axes.begin(), [&](int64_t axis) { return x.axis(axis); });
  return axes;
}

Term slice(Call& call) {
  Term x = call.input(0);
  const Numbers starts = call.numbers(call.input(1));
  const Numbers ends = call.numbers(call.input(2));
  const Axes axes = listed_axes(call, 3, starts.size());
  const Numbers steps = call.has(4) ? call.numbers(call.input(4)) : Numbers(starts.size(), 1);
  if (ends.size() != starts.size() || steps.size() != starts.size() ||
      std::ranges::count(steps, 0) > 0) {
    refuse("it needs a start, an end and a step other than 0 for each axis");
  }
  const Shape in_file = call.shape_in_file(x);
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t extent = in_file[axes[i]];
    const int64_t step = steps[i];
    const int64_t back = step < 0 ? 1 : 0;
    const auto place = [&](int64_t named, int64_t lowest) {
      return std::min(std::max(named < 0 ? named + extent : named, lowest), extent - back);
    };
    const int64_t first = place(starts[i], 0);
    const int64_t reach = (place(ends[i], -back) - first) * (step < 0 ? -1 : 1);
    const int64_t count = ceil_div(std::max<int64_t>(reach, 0), std::abs(step));
    x = count == extent && step == 1 ? x : sliced(x, axes[i], first, count, step);
  }
  return x;
}

// The last may be shorter.
Numbers even_parts(int64_t extent, int64_t size) {
  if (size < 1 || extent / size > max_parts) {
    refuse("it cannot cut an axis of {} into parts of {}", extent, size);
  }
  Numbers sizes;
  for (int64_t left = extent; left > 0; left -= size) {
    sizes.push_back(std::min(size, left));
  }
  return sizes;
}

std::vector<Term> parts_of(const Term& x, int axis, const Numbers& sizes) {
  if (sizes.empty() || std::ssize(sizes) > max_parts ||
      std::reduce(sizes.begin(), sizes.end()) != x.shape[axis]) {
    refuse("its parts do not add up to an axis of {}", x.shape[axis]);
  }
  std::vector<Term> parts;
  int64_t first = 0;
  for (const int64_t size : sizes) {
    parts.push_back(sliced(x, axis, first, size));
    first += size;
  }
  return parts;
}

Term split_to_outputs(Call& call) {
  const Term& x = call.input(0);
  const int axis = x.axis(call.whole("axis", 0));
  const int64_t count = std::ssize(call.node->outputs);
  Numbers sizes = call.has(1) ? call.numbers(call.input(1))
                              : even_parts(x.shape[axis], ceil_div(x.shape[axis], count));
  sizes.resize(count);
  const std::vector<Term> parts = parts_of(x, axis, sizes);
  call.more_outputs.assign(parts.begin() + 1, parts.end());
  return parts[0];
}

Term split_to_sequence(Call& call) {
  const Term& x = call.input(0);
  const int axis = x.axis(call.whole("axis", 0));
  const Term given = call.input_or(1, 1);
  const Numbers sizes = call.numbers(given);
  std::vector<Term> parts =
      parts_of(x, axis, given.rank() == 0 ? even_parts(x.shape[axis], sizes[0]) : sizes);
  if (!call.has(1) && call.whole("keepdims", 1) == 0) {
    for (Term& part : parts) {
      part = call.take(part, axis, number(0));
    }
  }
  return {.sequence = std::make_shared<const std::vector<Term>>(std::move(parts))};
}

Term sequence_at(Call& call) {
  const auto parts = call.has(0) ? call.terms.at(call.node->inputs[0]).sequence : nullptr;
  const int64_t place = call.numbers(call.reshape(call.input(1), {1}))[0];
  if (parts == nullptr || place < -std::ssize(*parts) || place >= std::ssize(*parts)) {
    refuse("its sequence has no part {}", place);
  }
  return (*parts)[place < 0 ? place + std::ssize(*parts) : place];
}

// Where each of `count` places from `first` on takes its value from.
Term border_sources(Call& call, const std::string& mode, int64_t first, int64_t count,
                    int64_t extent) {
  const int64_t period = mode == "wrap" ? extent : std::max<int64_t>(2 * extent - 2, 1);
  const auto source = [&](double index, double) {
    const int64_t place = first + static_cast<int64_t>(index);
    const int64_t wrapped = (place % period + period) % period;
    return mode == "edge" ? std::clamp<int64_t>(place, 0, extent - 1)
                          : (wrapped < extent ? wrapped : period - wrapped);
  };
  return call.fold(source, counting(call, count), number(0), Kind::whole);
}

Term pad(Call& call) {
  Term x = call.input(0);
  const std::string mode = call.choice("mode", {"constant", "reflect", "edge", "wrap"});
  const Numbers pads = call.numbers(call.input(1));
  const Axes axes = listed_axes(call, 3, call.has(3) ? pads.size() / 2 : x.rank());
  if (pads.size() != 2 * axes.size()) {
    refuse("it needs two counts for each axis");
  }
  const Term fill = call.reshape(call.input_or(2, 0), {});
  for (size_t i = 0; i < axes.size(); ++i) {
    const int axis = axes[i];
    const int64_t before = pads[i];
    const int64_t after = pads[i + axes.size()];
    if (mode == "constant") {
      x = call.pad(x, axis, before, after, fill);
      continue;
    }
    x = call.pad(x, axis, std::min<int64_t>(before, 0), std::min<int64_t>(after, 0), fill);
    const int64_t extent = x.shape[axis];
    if (extent == 0) {
      refuse("it has nothing to take its padding from");
    }
    const auto border = [&](int64_t first, int64_t count) {
      return call.take(x, axis,
                       border_sources(call, mode, first, std::max<int64_t>(count, 0), extent));
    };
    x = call.concat({border(-before, before), x, border(extent, after)}, axis);
  }
  return x;
}

// A negative place counts from the end.
Term from_start(Call& call, const Term& places, int64_t extent) {
  const Term is_negative = with_kind(call.less(places, number(0)), Kind::whole);
  return call.add(with_kind(places, Kind::whole),
                  call.scale(is_negative, static_cast<double>(extent)));
}

// Of a place along one axis, in the flattened tensor. One outside the axis lands outside all.
Term flat_distance(Call& call, const Term& x, int axis, const Term& named) {
  if (x.size() > exact_in_float && !named.known) {
    refuse("it picks from more than {} elements", count_text(exact_in_float));
  }
  const Term place = from_start(call, named, x.shape[axis]);
  const Term too_low = call.less(place, number(0));
  const Term outside = call.add(too_low, call.less(number(x.shape[axis] - 1, Kind::whole), place));
  return call.where(outside, number(0x1p31, Kind::whole),
                    call.scale(place, static_cast<double>(dense_strides(x.shape)[axis])));
}

// 0, 1, ... along one axis of a value of this rank.
Term counting_along(Call& call, int64_t count, int axis, int rank) {
  Shape shape(rank, 1);
  shape[axis] = count;
  return call.reshape(counting(call, count), shape);
}

// In a file with a fixed batch, such indices were made for that batch, and would pick the wrong
// samples from a grain of another size.
void refuse_fixed_samples(const Call& call, const Term& x, int axis) {
  if (call.fixed_rows > 0 && x.lineage.samples && axis == 0) {
    refuse("it picks samples by their number in the batch");
  }
}

Term gather(Call& call) {
  const Term& x = call.input(0);
  const int axis = x.axis(call.whole("axis", 0));
  refuse_fixed_samples(call, x, axis);
  if (x.shape[axis] > exact_in_float) {
    refuse("it picks from more than {} rows", count_text(exact_in_float));
  }
  return call.take(x, axis, from_start(call, call.input(1), x.shape[axis]));
}

// The place of each tuple of indices among the first axes of x, flattened. The first `shared` axes
// are those of the indices too.
Term flat_places(Call& call, const Term& x, const Term& places, int64_t shared) {
  const int64_t depth = shared + places.extent(-1);
  if (shared < 0 || shared >= places.rank() || depth > x.rank()) {
    refuse("its indices {} do not fit {}", shape_text(places.shape), shape_text(x.shape));
  }
  const Term front = broadcast(number(0), {x.shape.begin(), x.shape.begin() + depth});
  const int last = places.rank() - 1;
  Term flat = broadcast(number(0, Kind::whole), {places.shape.begin(), places.shape.end() - 1});
  for (int axis = 0; axis < depth; ++axis) {
    const Term along = axis < shared ? counting_along(call, places.shape[axis], axis, last)
                                     : call.take(places, last, number(axis - shared));
    flat = call.add(flat, flat_distance(call, front, axis, along));
  }
  return flat;
}

Term flat_elements(Call& call, const Term& x, int axis, const Term& places) {
  if (places.rank() != x.rank()) {
    refuse("its indices {} do not fit {}", shape_text(places.shape), shape_text(x.shape));
  }
  Term flat = flat_distance(call, x, axis, places);
  for (int other = 0; other < x.rank(); ++other) {
    if (other != axis) {
      const Term along = counting_along(call, places.shape[other], other, x.rank());
      flat = call.add(flat, flat_distance(call, x, other, along));
    }
  }
  return flat;
}

Term as_table(Call& call, const Term& x, int64_t depth) {
  const auto row = x.shape.begin() + depth;
  return call.reshape(x, batched(element_count({x.shape.begin(), row}), {row, x.shape.end()}));
}

Term gather_nd(Call& call) {
  const int64_t shared = call.whole("batch_dims", 0);
  refuse_fixed_samples(call, call.input(0), static_cast<int>(shared));
  const Term flat = flat_places(call, call.input(0), call.input(1), shared);
  return call.take(as_table(call, call.input(0), shared + call.input(1).extent(-1)), 0, flat);
}

// An assignment to part of a tensor: each row of the result is an old one or an update.
Term scattered(Call& call, const Term& flat, int64_t depth) {
  call.choice("reduction", {"none"});
  const Term table = as_table(call, call.input(0), depth);
  const Numbers places = call.numbers(flat);
  const int64_t rows = table.shape[0];
  std::vector<double> sources = call.values(counting(call, rows));
  call.spend(rows + flat.size());
  for (int64_t update = 0; update < flat.size(); ++update) {
    if (places[update] < 0 || places[update] >= rows) {
      refuse("it writes outside {}", shape_text(call.input(0).shape));
    }
    sources[places[update]] = static_cast<double>(rows + update);
  }
  Shape updates = table.shape;
  updates[0] = flat.size();
  const Term all = call.concat({table, call.reshape(call.input(2), updates)}, 0);
  return call.reshape(call.take(all, 0, known(Kind::whole, {rows}, sources)), call.input(0).shape);
}

Term triangle(Call& call) {
  const Term& x = call.input(0);
  const Term rows = call.unsqueeze(counting(call, x.extent(-2)), 1);
  const Term diagonal = call.shift(rows, call.scalar(call.input_or(1, 0)));
  const Term columns = counting(call, x.extent(-1));
  return call.keep(x, call.whole("upper", 1) != 0 ? call.less(call.shift(diagonal, -1), columns)
                                                  : call.less(columns, call.shift(diagonal, 1)));
}

Term one_hot(Call& call) {
  const int64_t depth = std::max<int64_t>(call.numbers(call.reshape(call.input(1), {1}))[0], 0);
  const Term places = from_start(call, call.map(Floor{}, call.input(0)), depth);
  const Term is_hot = call.equal(call.unsqueeze(places, places.rank()), counting(call, depth));
  const Term pair = call.reshape(call.input(2), {2});
  const Term y = call.where(is_hot, sliced(pair, 0, 1, 1), sliced(pair, 0, 0, 1));
  return moved(y, -1, y.axis(call.whole("axis", -1)));
}

}  // namespace

Term take_elements(Call& call, const Term& x, int axis, const Term& places) {
  refuse_fixed_samples(call, x, axis);
  const Term flat = flat_elements(call, x, axis, places);
  return call.take(call.reshape(x, {-1}), 0, flat);
}

void add_indexing_rules(Rules& rules) {
  rules.add("Slice", 1, slice);
  rules.add("Split", 1, split_to_outputs);
  rules.add("SplitToSequence", 1, split_to_sequence);
  rules.add("SequenceAt", 1, sequence_at);
  rules.add("Concat", all_inputs,
            [](Call& call) { return call.concat(call.inputs(), call.whole("axis", 0)); });
  rules.add("Pad", 1, pad);
  rules.add("Gather", 1, gather);
  rules.add("GatherND", 1, gather_nd);
  rules.add("GatherElements", 1, [](Call& call) {
    const Term& x = call.input(0);
    return take_elements(call, x, x.axis(call.whole("axis", 0)), call.input(1));
  });
  rules.add("ScatterND", 3, [](Call& call) {
    const Term flat = flat_places(call, call.input(0), call.input(1), 0);
    return scattered(call, flat, call.input(1).extent(-1));
  });
  rules.add("ScatterElements", 3, [](Call& call) {
    const Term& x = call.input(0);
    return scattered(call, flat_elements(call, x, x.axis(call.whole("axis", 0)), call.input(1)),
                     x.rank());
  });
  rules.add("Trilu", 1, triangle);
  rules.add("OneHot", 0, one_hot);
}

}  // namespace lockstep::importing
