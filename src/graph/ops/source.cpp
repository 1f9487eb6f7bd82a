#include "lockstep/graph/ops/source.hpp"

namespace lockstep {

OpFacts Literal::facts(Inputs& /*in*/) const {
  return {{{tensor->shape, tensor->dtype}}, {Autocast::fp32}, Needs::row_major, Samples::mixed, 0};
}

OpFacts DropoutMask::facts(Inputs& /*in*/) const {
  return {{{shape}}, {Autocast::mask}, Needs::row_major, Samples::separate, 0};
}

OpFacts Uniform::facts(Inputs& in) const {
  in.require(!per_sample || !shape.empty(), "an axis for the samples");
  const Samples first_axis = per_sample ? Samples::separate : Samples::mixed;
  return {{{shape}}, {Autocast::fp32}, Needs::row_major, first_axis, 0};
}

OpFacts BatchValue::facts(Inputs& in) const {
  in.require(index >= 0 && index < count, "an index from 0 to 16");
  return {{TensorType{}}, {Autocast::fp32}, Needs::row_major, Samples::mixed, 0};
}

OpFacts LossSeed::facts(Inputs& /*in*/) const {
  return {{{shape}}, {Autocast::fp32}, Needs::row_major, Samples::separate, 0};
}

OpFacts Scheduled::facts(Inputs& /*in*/) const {
  return {{TensorType{}}, {Autocast::fp32}, Needs::row_major, Samples::mixed, 0};
}

}  // namespace lockstep
