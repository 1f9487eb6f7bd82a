#include "lockstep/graph/ops/matmul.hpp"

#include <algorithm>

#include "lockstep/core/error.hpp"
#include "lockstep/graph/builder.hpp"

namespace lockstep {
namespace {

// Of one of attention's matrix products, without the scores that a causal mask hides.
double attention_product_flops(const Attention& op, const Shape& y, const Shape& keys) {
  const int64_t hidden = op.causal ? y[1] - 1 : 0;
  return static_cast<double>(element_count(y)) * static_cast<double>(2 * keys[1] - hidden);
}

}  // namespace

OpFacts MatMul::facts(Inputs& in) const {
  const Shape& a = in[0];
  const Shape& b = in[1];
  in.require(a.size() >= 2 && a.size() == b.size() && std::equal(a.begin(), a.end() - 2, b.begin()),
             "two matrices, or equal stacks of them");
  const size_t rows = a.size() - 2;
  const size_t columns = a.size() - 1;
  in.require(a[transpose_a ? rows : columns] == b[transpose_b ? columns : rows],
             "equal inner sizes");
  Shape y = a;
  y[rows] = a[transpose_a ? columns : rows];
  y[columns] = b[transpose_b ? rows : columns];
  const Samples samples = transpose_a && a.size() == 2 ? Samples::mixed : Samples::separate;
  return {{{y}}, {Autocast::half, {0, 1}}, Needs::row_major, samples, 2 * in.size(0) * y[columns]};
}

ValueId MatMul::vjp(BackwardBuilder& b, int i) const {
  if (i == 0) {
    return transpose_a ? b.apply(MatMul{transpose_b, true}, {b.in(1), b.dy})
                       : b.apply(MatMul{false, !transpose_b}, {b.dy, b.in(1)});
  }
  return transpose_b ? b.apply(MatMul{true, transpose_a}, {b.dy, b.in(0)})
                     : b.apply(MatMul{!transpose_a, false}, {b.in(0), b.dy});
}

OpFacts Attention::facts(Inputs& in) const {
  const int64_t parts = packed ? 3 : 1;
  in.require(in[0].size() == 3 && heads > 0 && in[0][2] % (parts * heads) == 0,
             "sequences whose width its heads divide");
  const Shape queries = {in[0][0], in[0][1], in[0][2] / parts};
  const Shape& keys = packed ? queries : in[1];
  in.require(keys.size() == 3 && keys[0] == queries[0] && keys[2] == queries[2] &&
                 (packed || in[2] == keys) && (!causal || keys[1] >= queries[1]),
             "keys and values that fit its queries");
  const Shape scores = {queries[0], heads, queries[1], keys[1]};
  const auto broadcasts = [](int64_t own, int64_t full) { return own == 1 || own == full; };
  in.require(in.count() == sources() || std::ranges::equal(in[sources()], scores, broadcasts),
             "a bias that broadcasts to its scores");
  const Autocast autocast = {Autocast::half, packed ? std::vector{0} : std::vector{0, 1, 2}};
  const Shape normaliser = {queries[0], heads, queries[1], 2};
  const double flops = 2 * attention_product_flops(*this, queries, keys);
  return {{{queries}, {normaliser}}, autocast, Needs::row_major, Samples::separate, flops};
}

ValueId Attention::vjp(BackwardBuilder& b, int i) const {
  if (i >= sources()) {
    fail("the bias of the attention in layer {} cannot be trained", b.layer);
  }
  std::vector<ValueId> operands = {b.dy, b.out(0), b.out(1)};
  operands.insert(operands.end(), b.node.inputs.begin(), b.node.inputs.end());
  return b.jointly(AttentionGrad{*this}, operands, i);
}

OpFacts AttentionGrad::facts(Inputs& in) const {
  const double flops = 4 * attention_product_flops(attention, in[0], in[attention.packed ? 3 : 4]);
  if (attention.packed) {
    return {{{in[3]}}, {Autocast::half, {0, 1, 3}}, Needs::row_major, Samples::separate, flops};
  }
  const Autocast autocast = {Autocast::half, {0, 1, 3, 4, 5}, {0, 1, 2}};
  return {{{in[3]}, {in[4]}, {in[5]}}, autocast, Needs::row_major, Samples::separate, flops};
}

}  // namespace lockstep
