#include "lockstep/graph/ops/index.hpp"

#include "lockstep/graph/builder.hpp"

namespace lockstep {

OpFacts Gather::facts(Inputs& in) const {
  in.require(!in[0].empty(), "a table with at least one axis");
  in.require_indices(1);
  Shape y = in[1];
  y.insert(y.end(), in[0].begin() + 1, in[0].end());
  return {{{y, in.any_dtype(0)}}, {Autocast::fp32}, Needs::row_major, Samples::separate, 0};
}

ValueId Gather::vjp(BackwardBuilder& b, int /*i*/) const {
  return b.apply(GatherGrad{b.shape(b.in(0))}, {b.dy, b.in(1)});
}

OpFacts GatherGrad::facts(Inputs& in) const {
  in.require_indices(1);
  return {{{table}}, {Autocast::fp32}, Needs::row_major, Samples::mixed, 0};
}

OpFacts ScatterAdd::facts(Inputs& in) const {
  in.require(!in[0].empty(), "a table with at least one axis");
  in.require_indices(1);
  Shape updates = in[1];
  updates.insert(updates.end(), in[0].begin() + 1, in[0].end());
  in.require(in[2] == updates, "one row of updates for each index");
  return {{{in[0]}}, {Autocast::fp32}, Needs::row_major, Samples::mixed, 0};
}

ValueId ScatterAdd::vjp(BackwardBuilder& b, int i) const {
  return i == 0 ? b.dy : b.apply(Gather{}, {b.dy, b.in(1)});
}

OpFacts Lookup::facts(Inputs& in) const {
  in.require(in.any_dtype(0) == DType::u8 && in[0].size() >= 2, "samples of bytes");
  const bool fits = in[1] == Shape{1, entries} || in[1] == Shape{in[0][1], entries};
  in.require(fits && in.types[1].dtype == DType::f32,
             "256 fp32 values for all channels or for each");
  return {{{in[0]}}, {Autocast::fp32_before_product}, Needs::row_major, Samples::separate, 0};
}

OpFacts NearestCode::facts(Inputs& in) const {
  in.require(in[0].size() == 2 && in[1].size() == 2 && in[0][1] == in[1][1],
             "rows as long as its codes");
  in.require(!skips_own || in[1][0] > 1, "at least two codes");
  const std::vector<TensorType> outputs = {{{in[0][0], 2}}, {{in[0][0]}, DType::i32}, {{in[1][0]}}};
  return {outputs, {Autocast::fp32}, Needs::row_major, Samples::separate, 0};
}

ValueId NearestCode::vjp(BackwardBuilder& b, int i) const {
  return b.jointly(NearestCodeGrad{norm}, {b.dy, b.in(0), b.in(1), b.out(1)}, i);
}

OpFacts NearestCodeGrad::facts(Inputs& in) const {
  in.require_indices(3);
  return {{{in[1]}, {in[2]}}, {Autocast::fp32}, Needs::row_major, Samples::separate, 0};
}

}  // namespace lockstep
