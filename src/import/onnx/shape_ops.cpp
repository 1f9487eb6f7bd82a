// Ops that make constants, read shapes, or give a tensor another shape.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "import/onnx/node_context.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::importing {
namespace {

Proxy attribute_constant(const OnnxAttribute& attribute) {
  const OnnxArray& array = attribute.array;
  if (std::ssize(array.values) != element_count(array.shape)) {
    refuse("its value has an unsupported type; export the model in float32");
  }
  return make_constant(array.dtype, array.shape, array.values);
}

Proxy constant_op(NodeContext& ctx) {
  if (ctx.node->attributes.size() != 1) {
    refuse("it should have exactly one value");
  }
  return attribute_constant(ctx.node->attributes.begin()->second);
}

Proxy constant_of_shape(NodeContext& ctx) {
  const Proxy fill = ctx.has_attribute("value")
                         ? ctx.reshape(attribute_constant(ctx.node->attributes.at("value")), {})
                         : scalar(0);
  return broadcast(fill, ctx.ints(ctx.input(0)));
}

Proxy range(NodeContext& ctx) {
  const double first = ctx.item(ctx.input(0));
  const double step = ctx.item(ctx.input(2));
  const double count = std::ceil((ctx.item(ctx.input(1)) - first) / step);
  if (!std::isfinite(count)) {
    refuse("its range has no end");
  }
  return ctx.tabulate(ctx.input(0).dtype, static_cast<int64_t>(std::clamp(count, 0.0, 0x1p31)),
                      [&](int64_t i) { return first + static_cast<double>(i) * step; });
}

Proxy shape_of(NodeContext& ctx) {
  const Shape shape = ctx.shape_in_file(ctx.input(0));
  const int64_t rank = std::ssize(shape);
  const auto position = [&](int64_t named) {
    return shape.begin() + std::clamp<int64_t>(named < 0 ? named + rank : named, 0, rank);
  };
  const auto first = position(ctx.get_int("start", 0));
  const auto end = std::max(first, position(ctx.get_int("end", rank)));
  return make_constant(DType::i64, {end - first}, {first, end});
}

Proxy size_of(NodeContext& ctx) {
  return scalar(static_cast<double>(element_count(ctx.shape_in_file(ctx.input(0)))), DType::i64);
}

Proxy reshape_to(NodeContext& ctx) {
  const Proxy& x = ctx.input(0);
  const Shape old = ctx.shape_in_file(x);
  Shape shape = ctx.ints(ctx.input(1));
  for (size_t axis = 0; axis < std::min(shape.size(), old.size()); ++axis) {
    shape[axis] = shape[axis] == 0 && ctx.get_int("allowzero", 0) == 0 ? old[axis] : shape[axis];
  }
  // A stand-in of the file's shape settles a -1.
  shape = ctx.reshape(broadcast(scalar(0), old), shape).shape;
  return ctx.reshape(x, ctx.shape_in_grain(shape, x));
}

Proxy flatten(NodeContext& ctx) {
  const Proxy& x = ctx.input(0);
  const int64_t named = ctx.get_int("axis", 1);
  const auto split = x.shape.begin() + (named == x.rank() ? x.rank() : x.axis(named));
  return ctx.reshape(
      x, {element_count({x.shape.begin(), split}), element_count({split, x.shape.end()})});
}

Proxy squeeze(NodeContext& ctx) {
  const Proxy& x = ctx.input(0);
  const Axes axes = axes_of(x, ctx.named_axes(1));
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    // A last grain of one sample must keep the axis that every other grain has.
    const bool is_batch = axis == 0 && x.depends_on.samples && ctx.rows == 1 && ctx.fixed_rows != 1;
    const bool goes =
        ctx.has(1) ? std::ranges::count(axes, axis) > 0 : x.shape[axis] == 1 && !is_batch;
    if (!goes) {
      shape.push_back(x.shape[axis]);
    }
  }
  return ctx.reshape(x, shape);
}

Proxy unsqueeze(NodeContext& ctx) {
  Proxy x = ctx.input(0);
  const Ints named = ctx.ints(ctx.input(1));
  const Proxy of_final_rank = broadcast(scalar(0), Shape(x.shape.size() + named.size(), 1));
  for (const int axis : axes_of(of_final_rank, named)) {
    x = ctx.unsqueeze(x, axis);
  }
  return x;
}

Proxy transpose(NodeContext& ctx) {
  const Proxy& x = ctx.input(0);
  Ints reversed(x.rank());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  return permute(x, x.axes(ctx.get_ints("perm", reversed)));
}

Proxy expand(NodeContext& ctx) {
  const Proxy& x = ctx.input(0);
  Shape shape = ctx.ints(ctx.input(1));
  shape = std::ssize(shape) == x.rank() ? ctx.shape_in_grain(shape, x) : shape;
  return broadcast(x, broadcast_shape(x.shape, shape));
}

Proxy tile(NodeContext& ctx) {
  Proxy x = ctx.input(0);
  const Ints repeats = ctx.ints(ctx.input(1));
  if (std::ssize(repeats) != x.rank()) {
    refuse("it needs one count for each axis of {}", shape_text(x.shape));
  }
  for (int axis = 0; axis < x.rank(); ++axis) {
    x = ctx.reshape(ctx.unsqueeze(x, axis, repeats[axis]),
                    with_extent(x.shape, axis, x.shape[axis] * repeats[axis]));
  }
  return x;
}

struct Blocks {
  int64_t side;
  bool channel_first;  // the order of pixel_shuffle
};

Blocks blocks_of(const NodeContext& ctx) {
  const int64_t side = ctx.get_int("blocksize", 0);
  if (ctx.input(0).rank() != 4 || side < 1 || side > 1 << 15) {
    refuse("it needs feature maps, and a block size from 1 to 32,768");
  }
  return {side, ctx.get_choice("mode", {"DCR", "CRD"}) == "CRD"};
}

Proxy depth_to_space(NodeContext& ctx) {
  const auto [side, channel_first] = blocks_of(ctx);
  const Shape& old = ctx.input(0).shape;
  const int64_t channels = old[1] / side / side;
  const Proxy cut = ctx.reshape(
      ctx.input(0), channel_first ? Shape{old[0], channels, side, side, old[2], old[3]}
                                  : Shape{old[0], side, side, channels, old[2], old[3]});
  const Axes order = channel_first ? Axes{0, 1, 4, 2, 5, 3} : Axes{0, 3, 4, 1, 5, 2};
  return ctx.reshape(permute(cut, order), {old[0], channels, old[2] * side, old[3] * side});
}

Proxy space_to_depth(NodeContext& ctx) {
  const auto [side, channel_first] = blocks_of(ctx);
  const Shape& old = ctx.input(0).shape;
  const Proxy cut =
      ctx.reshape(ctx.input(0), {old[0], old[1], old[2] / side, side, old[3] / side, side});
  const Axes order = channel_first ? Axes{0, 1, 3, 5, 2, 4} : Axes{0, 3, 5, 1, 2, 4};
  return ctx.reshape(permute(cut, order), {old[0], -1, old[2] / side, old[3] / side});
}

}  // namespace

Converters shape_converters() {
  return {
      {"Constant", {0, constant_op}},
      {"ConstantOfShape", {0, constant_of_shape}},
      {"Range", {0, range}},
      {"Shape", {0, shape_of}},
      {"Size", {0, size_of}},
      {"Reshape", {1, reshape_to}},
      {"Flatten", {1, flatten}},
      {"Squeeze", {1, squeeze}},
      {"Unsqueeze", {1, unsqueeze}},
      {"Transpose", {1, transpose}},
      {"Expand", {1, expand}},
      {"Tile", {1, tile}},
      {"DepthToSpace", {1, depth_to_space}},
      {"SpaceToDepth", {1, space_to_depth}},
  };
}

}  // namespace lockstep::importing
