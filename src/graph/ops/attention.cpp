#include "lockstep/graph/ops/attention.hpp"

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

OpFacts Attention::facts(Inputs& in) const {
  in.require(group > 0 && heads % group == 0, "heads that form whole groups");
  in.require(dropout >= 0 && dropout < 1, "a dropout probability in [0, 1)");
  in.require(in[0].size() == 3 && heads > 0 && in[0][2] % first_input_heads() == 0,
             "sequences whose width its heads divide");
  const Shape queries = {in[0][0], in[0][1], heads * depth(in[0])};
  const Shape keys = packed ? Shape{queries[0], queries[1], queries[2] / group} : in[1];
  in.require(keys.size() == 3 && keys[0] == queries[0] && keys[2] == queries[2] / group &&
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
