#include "lockstep/graph/ops/reduce.hpp"

#include <algorithm>

#include "lockstep/graph/builder.hpp"

namespace lockstep {

std::array<int64_t, 3> Sum::extents(const Shape& x) const {
  const auto first = x.begin() + first_axis;
  const auto end = x.begin() + end_axis;
  return {element_count({x.begin(), first}), element_count({first, end}),
          element_count({end, x.end()})};
}

OpFacts Sum::facts(Inputs& in) const {
  in.require(0 <= first_axis && first_axis < end_axis && end_axis <= std::ssize(in[0]),
             "axes that its input has");
  const DType dtype = in.any_dtype(0);
  in.require(byte_size(dtype) > 1, "floats, int32 or int64");
  Shape y = in[0];
  std::fill(y.begin() + first_axis, y.begin() + end_axis, 1);
  const Samples samples = first_axis == 0 ? Samples::mixed : Samples::separate;
  return {
      {{y, is_float(dtype) ? DType::f32 : dtype}}, {Autocast::fp32}, Needs::row_major, samples, 0};
}

ValueId Sum::vjp(BackwardBuilder& b, int /*i*/) const {
  return b.broadcast(b.dy, b.shape(b.in(0)));
}

OpFacts ActivationStats::facts(Inputs& /*in*/) const {
  return {{{Shape{4}}}, {Autocast::observe}, Needs::dense, Samples::mixed, 0};
}

OpFacts AddGradient::facts(Inputs& in) const {
  for (int i = 1; rows > 0 && i < in.count(); i += 2) {
    in.require_indices(i);
  }
  return {{}, {Autocast::fp32}, Needs::row_major, Samples::mixed, 0};
}

OpFacts AddTotal::facts(Inputs& /*in*/) const {
  return {{}, {Autocast::fp32}, Needs::row_major, Samples::mixed, 0};
}

OpFacts AddMoments::facts(Inputs& /*in*/) const {
  return {{}, {Autocast::fp32}, Needs::row_major, Samples::mixed, 0};
}

}  // namespace lockstep
