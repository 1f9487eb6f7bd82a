// Ops that convert, join or rearrange tensors.

#include <algorithm>

#include "import/aten/layer_ops.hpp"
#include "import/aten/term.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/half.hpp"

namespace lockstep::aten::pointwise {
namespace {

using namespace importing;

// The caller gives a result its declared shape and type.
Results same_elements(Call& c) {
  return c.tensor(0);
}

// Graphs hold half-precision values as fp32.
Proxy rounded_to_half(Call& c, const Proxy& x, DType half) {
  if (x.constant) {
    const auto round = [=](double a, double) { return rounded_to(half, static_cast<float>(a)); };
    return c.fold(round, x, scalar(0), DType::f32);
  }
  const Fp32Scope fp32(c);
  return c.proxy(c.builder.cast(c.builder.cast(c.value(x), half), DType::f32));
}

// Graphs hold narrow integers in a wider type. `lowest` is that of the narrow type.
Proxy wrapped_around(const Term& x, double lowest, double count) {
  return compute(BitwiseAnd{}, x - lowest, count - 1) + lowest;
}

// (self, dtype, ...)
Results converted(Call& c) {
  const Term x = operand(c, 0);
  const std::string type = c.has(1) ? c.text(1) : "";
  if (type == "float16" || type == "bfloat16") {
    return rounded_to_half(c, x.to(DType::f32), type == "float16" ? DType::f16 : DType::bf16);
  }
  if (type == "int8" || type == "int16") {
    return type == "int8" ? wrapped_around(x, -0x1p7, 0x1p8) : wrapped_around(x, -0x1p15, 0x1p16);
  }
  if (type == "uint16" || type == "uint32") {
    return wrapped_around(x, 0, type == "uint16" ? 0x1p16 : 0x1p32);
  }
  return x;
}

// The layers hold a sequence {N, C, L} as feature maps {N, C, 1, L}.
bool is_sequence_of_maps(const Call& c, const Proxy& x) {
  return x.rank() == 3 && order_in_base(c, x) && is_row_major(x) &&
         c.builder.shape(x.base) == Shape{x.shape[0], x.shape[1], 1, x.shape[2]};
}

// Parts that lie in memory alike are joined in that layout, so that the maps of 1-D and 3-D
// convolutions stay channels-last.
Proxy joined_as_stored(Call& c, std::vector<Proxy> parts, int axis) {
  if (std::ranges::all_of(parts, [&](const Proxy& x) { return is_sequence_of_maps(c, x); })) {
    std::ranges::transform(parts, parts.begin(), [&](const Proxy& x) { return c.proxy(x.base); });
    return c.concat(parts, axis == 2 ? 3 : axis);
  }
  const std::optional<Axes> order = order_in_base(c, parts[0]);
  const auto is_alike = [&](const Proxy& x) { return order_in_base(c, x) == order; };
  if (!order || !std::ranges::all_of(parts, is_alike)) {
    return c.concat(parts, axis);
  }
  Axes back(order->size());
  for (int i = 0; i < std::ssize(back); ++i) {
    back[(*order)[i]] = i;
  }
  std::ranges::transform(parts, parts.begin(), [&](const Proxy& x) { return permute(x, *order); });
  return permute(c.concat(parts, back[axis]), back);
}

// (tensors, dim)
Results concatenated(Call& c) {
  std::vector<Proxy> parts = c.tensors(0);
  if (parts.empty() || !std::ranges::all_of(parts, &Proxy::defined)) {
    refuse("it lacks a tensor to join");
  }
  for (Proxy& part : parts) {
    part = c.cast(part, c.dtype());
  }
  const int axis = Proxy{{c.shape()}}.axis(c.integer(1));
  if (!std::ranges::all_of(parts,
                           [&](const Proxy& x) { return x.size() == 0 || axis < x.rank(); })) {
    refuse("one of its tensors lacks axis {}", axis);
  }
  const std::optional<Proxy> whole = rejoined(parts, axis);
  return whole ? *whole : joined_as_stored(c, parts, axis);
}

// (self, split_sizes, dim)
Results split_parts(Call& c) {
  const Proxy x = c.tensor(0);
  const int axis = x.axis(c.integer(2));
  Results parts;
  int64_t first = 0;
  for (const int64_t count : c.ints(1)) {
    parts.push_back(sliced(x, axis, first, count));
    first += count;
  }
  return parts;
}

// (self, dims)
Results flipped(Call& c) {
  Proxy x = c.tensor(0);
  for (const int axis : x.rank() == 0 ? Axes() : x.axes(c.ints(1))) {
    x = sliced(x, axis, x.shape[axis] - 1, x.shape[axis], -1);
  }
  return x;
}

// (self, repeats)
Results repeated(Call& c) {
  const Ints repeats = c.ints(1);
  Proxy x = c.tensor(0);
  x = broadcast(x, broadcast_shape(x.shape, Shape(repeats.size(), 1)));
  for (int axis = 0; axis < std::ssize(repeats); ++axis) {
    if (repeats[axis] != 1) {
      const Shape shape = with_extent(x.shape, axis, x.shape[axis] * repeats[axis]);
      x = c.reshape(c.unsqueeze(x, axis, repeats[axis]), shape);
    }
  }
  return x;
}

// (self, dimension, size, step): windows, which may overlap, along a new last axis.
Results windows_of(Call& c) {
  const Proxy x = c.tensor(0).rank() == 0 ? c.reshape(c.tensor(0), {1}) : c.tensor(0);
  const int axis = x.axis(c.integer(1));
  const int64_t size = c.integer(2);
  const int64_t step = c.integer(3);
  if (size < 1 || size > x.shape[axis] || step < 1) {
    refuse("it takes windows of {}, {} apart, from an axis of {}", size, step, x.shape[axis]);
  }
  Proxy starts = sliced(x, axis, 0, (x.shape[axis] - size) / step + 1, step);
  starts.shape.push_back(size);
  starts.strides.push_back(x.strides[axis]);
  return view(x, starts.shape, starts.strides, starts.first);
}

// (self, diagonal). The mask depends on column - row alone, so it is a view of a single row.
Proxy triangle(Call& c, bool is_upper) {
  Term x = operand(c, 0);
  const int64_t rows = x.extent(-2);
  const int64_t columns = x.extent(-1);
  if (x.size() == 0) {
    return x;
  }
  const int64_t edge = c.integer(1) + rows - 1;
  Proxy kept = c.tabulate(DType::boolean, rows + columns - 1,
                          [&](int64_t i) { return is_upper ? i >= edge : i <= edge; });
  if (rows * columns > onnx_max_constant_elements) {
    kept = c.proxy(c.value(kept));
  }
  const int64_t step = kept.strides[0];
  return keep_where(x, Term(c, view(kept, {rows, columns}, {-step, step}, (rows - 1) * step)));
}

Lowerings rearranging_lowerings() {
  return {
      {"view.default", same_elements},
      {"squeeze", same_elements},
      {"unsqueeze", same_elements},
      {"alias", same_elements},
      {"clone", same_elements},
      {"lift_fresh_copy", same_elements},
      {"_to_copy", converted},
      {"expand", [](Call& c) { return broadcast(c.tensor(0), c.shape()); }},
      {"permute", [](Call& c) { return permute(c.tensor(0), c.tensor(0).axes(c.ints(1))); }},
      {"cat", concatenated},
      {"split_with_sizes", split_parts},
      {"flip", flipped},
      {"repeat", repeated},
      {"unfold", windows_of},
      {"triu", [](Call& c) { return triangle(c, true); }},
      {"tril", [](Call& c) { return triangle(c, false); }},
  };
}

}  // namespace
}  // namespace lockstep::aten::pointwise

namespace lockstep::aten {

Lowerings view_lowerings() {
  Lowerings all = pointwise::rearranging_lowerings();
  all.merge(pointwise::slice_lowerings());
  all.merge(pointwise::creation_lowerings());
  return all;
}

}  // namespace lockstep::aten
