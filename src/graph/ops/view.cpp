#include "lockstep/graph/ops/view.hpp"

#include "lockstep/graph/builder.hpp"

namespace lockstep {
namespace {

void require_inside(const Inputs& in, const View& view, const Shape& source) {
  int64_t lowest = view.offset;
  int64_t highest = view.offset;
  for (size_t axis = 0; axis < view.shape.size(); ++axis) {
    const int64_t reach = (view.shape[axis] - 1) * view.strides.at(axis);
    (reach < 0 ? lowest : highest) += reach;
  }
  in.require(lowest >= 0 && highest < element_count(source), "elements that its input has");
}

}  // namespace

OpFacts Reshape::facts(Inputs& in) const {
  in.require(element_count(shape) == element_count(in[0]), "as many elements as its new shape");
  return {{{shape, in.any_dtype(0)}}, {Autocast::alias}, Needs::row_major, Samples::separate, 0};
}

ValueId Reshape::vjp(BackwardBuilder& b, int /*i*/) const {
  return b.reshape(b.dy, b.shape(b.in(0)));
}

OpFacts View::facts(Inputs& in) const {
  require_inside(in, *this, in[0]);
  const bool keeps_first_axis = !shape.empty() && strides[0] * shape[0] == element_count(in[0]);
  const Samples samples = keeps_first_axis ? Samples::separate : Samples::mixed;
  return {{{shape, in.any_dtype(0)}}, {Autocast::follow, {0}}, Needs::any_strides, samples, 0};
}

ValueId View::vjp(BackwardBuilder& b, int /*i*/) const {
  return b.apply(ViewGrad{*this, b.shape(b.in(0))}, {b.dy});
}

OpFacts ViewGrad::facts(Inputs& in) const {
  in.require(in[0] == view.shape, "the shape of its view");
  require_inside(in, view, input);
  return {{{input}}, {Autocast::follow, {0}}, Needs::row_major, Samples::separate, 0};
}

ValueId ViewGrad::vjp(BackwardBuilder& b, int /*i*/) const {
  return b.apply(view, {b.dy});
}

OpFacts Concat::facts(Inputs& in) const {
  in.require(0 <= axis && axis < std::ssize(in[0]), "an axis that its inputs have");
  Shape y = in[0];
  y[axis] = 0;
  for (int i = 0; i < in.count(); ++i) {
    in.require(in[i].size() == y.size() && same_kind(in.any_dtype(i), in.any_dtype(0)),
               "inputs of one rank and type");
    Shape like_first = in[i];
    like_first[axis] = in[0][axis];
    in.require(like_first == in[0], "inputs that differ along one axis only");
    y[axis] += in[i][axis];
  }
  const Samples samples = axis == 0 ? Samples::mixed : Samples::separate;
  return {{{y, in.any_dtype(0)}}, {Autocast::widest}, Needs::row_major, samples, 0};
}

ValueId Concat::vjp(BackwardBuilder& b, int i) const {
  int64_t first = 0;
  for (int before = 0; before < i; ++before) {
    first += b.shape(b.in(before))[axis];
  }
  return b.slice(b.dy, axis, first, b.shape(b.in(i))[axis]);
}

}  // namespace lockstep
