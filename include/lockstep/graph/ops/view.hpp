#pragma once

#include "lockstep/graph/op_facts.hpp"

namespace lockstep {

// (x) -> the same elements in row-major order. It has no kernel: the result shares x's memory.
struct Reshape {
  static constexpr const char* name = "reshape";
  Shape shape;
  bool stops_gradient = false;
  OpFacts facts(Inputs& in) const;
  ValueId vjp(BackwardBuilder& b, int i) const;
};

// (x) -> y[i, j, ...] = x[offset + i * strides[0] + j * strides[1] + ...], with x's elements
// numbered in row-major order: a transposition, a slice or a flip. No element appears twice. It has
// no kernel either; assign_strides adds a Copy for a reader that needs the result dense.
struct View {
  static constexpr const char* name = "view";
  Shape shape;
  Strides strides;
  int64_t offset = 0;

  OpFacts facts(Inputs& in) const;
  ValueId vjp(BackwardBuilder& b, int i) const;
};

// (dy) -> dx, with zeros outside the view. In a forward pass it pads.
struct ViewGrad {
  static constexpr const char* name = "view_grad";
  View view;
  Shape input;
  OpFacts facts(Inputs& in) const;
  ValueId vjp(BackwardBuilder& b, int i) const;
};

// (one or more inputs that differ only along `axis`) -> all of them, in order.
struct Concat {
  static constexpr const char* name = "concat";
  int axis = 0;
  OpFacts facts(Inputs& in) const;
  ValueId vjp(BackwardBuilder& b, int i) const;
};

using ViewOps = std::variant<Reshape, View, ViewGrad, Concat>;

}  // namespace lockstep
