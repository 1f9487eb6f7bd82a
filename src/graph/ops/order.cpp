#include "lockstep/graph/ops/order.hpp"

namespace lockstep {
namespace {

// Comparisons keep their input's precision, while sums and products are fp32.
Autocast precision_of(Combine how) {
  const bool only_picks = how == Combine::maximum || how == Combine::minimum;
  return only_picks ? Autocast{Autocast::follow, {0}} : Autocast{Autocast::fp32};
}

DType result_dtype_of(Inputs& in) {
  const DType dtype = in.any_dtype(0);
  return is_float(dtype) ? DType::f32 : dtype;
}

}  // namespace

OpFacts Reduce::facts(Inputs& in) const {
  in.require(in[0].size() == 3, "three axes");
  in.require(how != Combine::add && how != Combine::replace, "a product, a maximum or a minimum");
  const Shape y = {in[0][0], in[0][2]};
  const DType dtype = result_dtype_of(in);
  return {{{y, dtype}, {y, DType::i32}}, precision_of(how), Needs::row_major, Samples::mixed, 0};
}

OpFacts Scan::facts(Inputs& in) const {
  in.require(in[0].size() == 3, "three axes");
  const DType dtype = result_dtype_of(in);
  return {{{in[0], dtype}}, precision_of(how), Needs::row_major, Samples::mixed, 0};
}

OpFacts Sort::facts(Inputs& in) const {
  in.require(in[0].size() == 2, "a matrix");
  const DType dtype = result_dtype_of(in);
  const Autocast like_x = {Autocast::follow, {0}};
  return {{{in[0], dtype}, {in[0], DType::i32}}, like_x, Needs::row_major, Samples::mixed, 0};
}

OpFacts Scatter::facts(Inputs& in) const {
  in.require(in[0].size() == 2 && in[1].size() == 1 && in[2] == Shape{in[1][0], in[0][1]},
             "a matrix, and one row of updates for each index");
  in.require_indices(1);
  const DType dtype = result_dtype_of(in);
  in.require(same_kind(dtype, in.any_dtype(2)), "updates of the table's type");
  return {{{in[0], dtype}}, {Autocast::fp32}, Needs::row_major, Samples::mixed, 0};
}

}  // namespace lockstep
