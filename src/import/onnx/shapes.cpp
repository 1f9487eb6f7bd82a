// Ops that make constants, read shapes, or give a tensor another shape.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "import/onnx/call.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::importing {
namespace {

Term attribute_constant(const OnnxAttribute& attribute) {
  const OnnxArray& array = attribute.array;
  if (array.kind == Kind::other) {
    refuse("its value has an unsupported type; export the model in float32");
  }
  return known(array.kind, array.shape, array.values);
}

Term constant(Call& call) {
  if (call.node->attributes.size() != 1) {
    refuse("it should have exactly one value");
  }
  return attribute_constant(call.node->attributes.begin()->second);
}

Term constant_of_shape(Call& call) {
  const Term fill = call.has_attribute("value")
                        ? call.reshape(attribute_constant(call.node->attributes.at("value")), {})
                        : number(0);
  return broadcast(fill, call.numbers(call.input(0)));
}

Term range(Call& call) {
  const double first = call.scalar(call.input(0));
  const double step = call.scalar(call.input(2));
  const double count = std::ceil((call.scalar(call.input(1)) - first) / step);
  if (!std::isfinite(count)) {
    refuse("its range has no end");
  }
  const Term places = counting(call, static_cast<int64_t>(std::clamp(count, 0.0, 0x1p31)));
  return call.fold([&](double place, double) { return first + place * step; }, places, number(0),
                   call.input(0).kind);
}

Term shape_of(Call& call) {
  const Shape shape = call.shape_in_file(call.input(0));
  const int64_t rank = std::ssize(shape);
  const auto place = [&](int64_t named) {
    return shape.begin() + std::clamp<int64_t>(named < 0 ? named + rank : named, 0, rank);
  };
  const auto first = place(call.whole("start", 0));
  return wholes({first, std::max(first, place(call.whole("end", rank)))});
}

Term reshape_to(Call& call) {
  const Term& x = call.input(0);
  const Shape old = call.shape_in_file(x);
  Shape shape = call.numbers(call.input(1));
  for (size_t axis = 0; axis < std::min(shape.size(), old.size()); ++axis) {
    shape[axis] = shape[axis] == 0 && call.whole("allowzero", 0) == 0 ? old[axis] : shape[axis];
  }
  // A stand-in of the file's shape settles a -1.
  shape = call.reshape(broadcast(number(0), old), shape).shape;
  return call.reshape(x, call.shape_in_grain(shape, x));
}

Term flatten(Call& call) {
  const Term& x = call.input(0);
  const int64_t named = call.whole("axis", 1);
  const auto split = x.shape.begin() + (named == x.rank() ? x.rank() : x.axis(named));
  return call.reshape(
      x, {element_count({x.shape.begin(), split}), element_count({split, x.shape.end()})});
}

Term squeeze(Call& call) {
  const Term& x = call.input(0);
  const Axes axes = axes_of(x, call.named_axes(1));
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    // A last grain of one sample must keep the axis that every other grain has.
    const bool is_batch = axis == 0 && x.lineage.samples && call.rows == 1 && call.fixed_rows != 1;
    const bool goes =
        call.has(1) ? std::ranges::count(axes, axis) > 0 : x.shape[axis] == 1 && !is_batch;
    if (!goes) {
      shape.push_back(x.shape[axis]);
    }
  }
  return call.reshape(x, shape);
}

Term unsqueeze(Call& call) {
  Term x = call.input(0);
  const Numbers named = call.numbers(call.input(1));
  const Term of_final_rank = broadcast(number(0), Shape(x.shape.size() + named.size(), 1));
  for (const int axis : axes_of(of_final_rank, named)) {
    x = call.unsqueeze(x, axis);
  }
  return x;
}

Term transpose(Call& call) {
  const Term& x = call.input(0);
  Numbers reversed(x.rank());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  Axes axes;
  for (const int64_t named : call.list("perm", reversed)) {
    axes.push_back(x.axis(named));
  }
  return transposed(x, axes);
}

Term expand(Call& call) {
  const Term& x = call.input(0);
  Shape shape = call.numbers(call.input(1));
  shape = std::ssize(shape) == x.rank() ? call.shape_in_grain(shape, x) : shape;
  return broadcast(x, broadcast_shape(x.shape, shape));
}

Term tile(Call& call) {
  Term x = call.input(0);
  const Numbers repeats = call.numbers(call.input(1));
  if (std::ssize(repeats) != x.rank()) {
    refuse("it needs one count for each axis of {}", shape_text(x.shape));
  }
  for (int axis = 0; axis < x.rank(); ++axis) {
    Shape shape = x.shape;
    Shape copies = x.shape;
    shape[axis] *= repeats[axis];
    copies.insert(copies.begin() + axis, repeats[axis]);
    x = call.reshape(broadcast(call.unsqueeze(x, axis), copies), shape);
  }
  return x;
}

struct Blocks {
  int64_t side;
  bool channel_first;  // the order of pixel_shuffle
};

Blocks blocks_of(const Call& call) {
  const int64_t side = call.whole("blocksize", 0);
  if (call.input(0).rank() != 4 || side < 1 || side > 1 << 15) {
    refuse("it needs feature maps, and a block size from 1 to 32,768");
  }
  return {side, call.choice("mode", {"DCR", "CRD"}) == "CRD"};
}

Term depth_to_space(Call& call) {
  const auto [side, channel_first] = blocks_of(call);
  const Shape& old = call.input(0).shape;
  const int64_t channels = old[1] / side / side;
  const Term cut = call.reshape(
      call.input(0), channel_first ? Shape{old[0], channels, side, side, old[2], old[3]}
                                   : Shape{old[0], side, side, channels, old[2], old[3]});
  const Axes order = channel_first ? Axes{0, 1, 4, 2, 5, 3} : Axes{0, 3, 4, 1, 5, 2};
  return call.reshape(transposed(cut, order), {old[0], channels, old[2] * side, old[3] * side});
}

Term space_to_depth(Call& call) {
  const auto [side, channel_first] = blocks_of(call);
  const Shape& old = call.input(0).shape;
  const Term cut =
      call.reshape(call.input(0), {old[0], old[1], old[2] / side, side, old[3] / side, side});
  const Axes order = channel_first ? Axes{0, 1, 3, 5, 2, 4} : Axes{0, 3, 5, 1, 2, 4};
  return call.reshape(transposed(cut, order), {old[0], -1, old[2] / side, old[3] / side});
}

}  // namespace

Term counting(Call& call, int64_t count) {
  call.spend(count);
  std::vector<double> places(count);
  std::iota(places.begin(), places.end(), 0.0);
  return known(Kind::whole, {count}, std::move(places));
}

void add_shape_rules(Rules& rules) {
  rules.add("Constant", 0, constant);
  rules.add("ConstantOfShape", 0, constant_of_shape);
  rules.add("Range", 0, range);
  rules.add("Shape", 0, shape_of);
  rules.add("Size", 0, [](Call& call) {
    const Term in_file = broadcast(number(0), call.shape_in_file(call.input(0)));
    return number(static_cast<double>(in_file.size()), Kind::whole);
  });
  rules.add("Reshape", 1, reshape_to);
  rules.add("Flatten", 1, flatten);
  rules.add("Squeeze", 1, squeeze);
  rules.add("Unsqueeze", 1, unsqueeze);
  rules.add("Transpose", 1, transpose);
  rules.add("Expand", 1, expand);
  rules.add("Tile", 1, tile);
  rules.add("DepthToSpace", 1, depth_to_space);
  rules.add("SpaceToDepth", 1, space_to_depth);
}

}  // namespace lockstep::importing
