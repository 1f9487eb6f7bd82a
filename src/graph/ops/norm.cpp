#include "lockstep/graph/ops/norm.hpp"

#include "lockstep/graph/builder.hpp"

namespace lockstep {

OpFacts BatchNorm::facts(Inputs& in) const {
  in.require(in[0].size() == 2 || in[0].size() == 4, "a matrix or feature maps");
  const Shape channels = {in[0][1]};
  in.require(in[1] == channels && in[2] == channels, "one weight and one bias for each channel");
  Autocast like_x = {Autocast::follow, {0}};
  if (saves_choice) {
    like_x.outputs.push_back(3);  // the x that won each window
  }
  return {{{in[0]}, {channels}, {channels}}, like_x, Needs::channels_last, Samples::separate, 0};
}

ValueId BatchNorm::vjp(BackwardBuilder& b, int i) const {
  return b.jointly(BatchNormGrad{*this}, {b.dy, b.in(0), b.in(1), b.in(2), b.out(1), b.out(2)}, i);
}

OpFacts BatchNormGrad::facts(Inputs& in) const {
  if (norm.saves_mask || norm.saves_choice) {
    in.require(in.any_dtype(norm.saves_mask ? 6 : 7) == DType::u8, "a mask or choices in bytes");
  }
  const Autocast like_x = {Autocast::follow, {1}, {0, 3}};  // 3 is a fused residual's gradient
  return {{{in[1]}, {in[2]}, {in[3]}}, like_x, Needs::channels_last, Samples::separate, 0};
}

OpFacts LayerNorm::facts(Inputs& in) const {
  in.require(!in[0].empty() && in[1] == Shape{in[0].back()} && in[2] == in[1],
             "one weight and one bias for each element of the last axis");
  const Shape rows = {element_count(in[0]) / in[0].back()};
  const Autocast autocast = {Autocast::fp32_before_product};
  return {{{in[0]}, {rows}, {rows}}, autocast, Needs::row_major, Samples::separate, 0};
}

ValueId LayerNorm::vjp(BackwardBuilder& b, int i) const {
  return b.jointly(LayerNormGrad{}, {b.dy, b.in(0), b.in(1), b.out(1), b.out(2)}, i);
}

OpFacts LayerNormGrad::facts(Inputs& in) const {
  const Autocast like_x = {Autocast::follow, {1}};
  return {{{in[1]}, {in[2]}, {in[2]}}, like_x, Needs::row_major, Samples::separate, 0};
}

}  // namespace lockstep
