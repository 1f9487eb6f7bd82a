// The Attention op, and the way to the fused kernel, which onnx_patterns.cpp takes too.

#include <algorithm>
#include <cmath>

#include "import/onnx/call.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::importing {
namespace {

enum class Mask { leaves_no_key, causal, other };

Mask kind_of_mask(Call& call, const Term& bias, int64_t queries, int64_t keys) {
  const Term distinct = compact(bias);
  const Term shown = call.less(number(hidden_score), distinct);
  if (std::ranges::count(call.values(call.sum(shown, {3})), 0.0) > 0) {
    return Mask::leaves_no_key;
  }
  if (distinct.shape != Shape{1, 1, queries, keys} || keys < queries) {
    return Mask::other;
  }
  const std::vector<double> values = call.values(distinct);
  for (int64_t at = 0; at < queries * keys; ++at) {
    const bool is_seen = at % keys <= at / keys + keys - queries;
    if (is_seen ? values[at] != 0 : values[at] > hidden_score) {
      return Mask::other;
    }
  }
  return Mask::causal;
}

// As one {N, T, 3, heads, D}, if they are evenly spaced parts of one value.
std::optional<Term> side_by_side(const Term& q, const Term& k, const Term& v) {
  const int64_t gap = k.offset - q.offset;
  const auto follows = [&](const Term& x, const Term& next) {
    return is_same(view(x, x.shape, x.strides, x.offset + gap), next);
  };
  if (q.known || gap != q.shape[1] * q.shape[3] || !follows(q, k) || !follows(k, v)) {
    return std::nullopt;
  }
  const Term rows = moved(q, 1, 2);
  const Term packed =
      view(rows, {rows.shape[0], rows.shape[1], 3, rows.shape[2], rows.shape[3]},
           {rows.strides[0], rows.strides[1], gap, rows.strides[2], rows.strides[3]}, rows.offset);
  // No element may be read twice.
  return is_row_major(packed) || is_row_major(moved(packed, 0, 1)) ? std::optional(packed)
                                                                   : std::nullopt;
}

// Each key and value head serves several query heads in a row.
Term with_heads(Call& call, const Term& x, int64_t heads) {
  const Shape copies = {x.shape[0], x.shape[1], heads / std::max<int64_t>(x.shape[1], 1),
                        x.shape[2], x.shape[3]};
  return call.reshape(broadcast(call.unsqueeze(x, 2), copies),
                      {x.shape[0], heads, x.shape[2], x.shape[3]});
}

Term attention_bias(Call& call, int64_t queries, int64_t keys) {
  Term bias = call.input_or(3, 0);
  if (bias.kind == Kind::truth) {
    bias = call.keep(number(-INFINITY), call.is_zero(bias));
  }
  if (bias.rank() > 0 && bias.extent(-1) < keys) {
    bias = call.pad(bias, bias.rank() - 1, 0, keys - bias.extent(-1), number(-INFINITY));
  }
  if (call.whole("is_causal", 0) == 0) {
    return bias;
  }
  const Term is_later = call.less(call.unsqueeze(counting(call, queries), 1), counting(call, keys));
  return call.add(bias, call.keep(number(-INFINITY), is_later));
}

Term attention(Call& call) {
  if (call.has(4) || call.has(5) || call.has(6) || call.whole("left_window_size", -1) >= 0 ||
      call.whole("right_window_size", -1) >= 0) {
    refuse("a cache of keys, and windows, are not supported");
  }
  const auto by_head = [&](size_t i, const std::string& count) {
    const Term& x = call.input(i);
    return x.rank() != 3
               ? transposed(x, {0, 1, 2, 3})
               : moved(call.reshape(x, {x.shape[0], x.shape[1], call.whole(count, 0), -1}), 2, 1);
  };
  const Term q = by_head(0, "q_num_heads");
  const Term k = with_heads(call, by_head(1, "kv_num_heads"), q.shape[1]);
  const Term v = with_heads(call, by_head(2, "kv_num_heads"), q.shape[1]);
  const double scale = call.real("scale", 1 / std::sqrt(q.shape[3]));
  const double cap = call.real("softcap", 0);
  const Term bias = attention_bias(call, q.shape[2], k.shape[2]);
  std::optional<Term> y;
  if (cap == 0 && !call.input_or(3, 0).lineage.weights) {
    y = fused_attention(call, q, k, v, scale, bias);
  }
  // A query that the mask leaves no key gives zeros.
  const Term sees =
      call.less(number(-INFINITY), call.reshape(bias, bias.rank() == 0 ? Shape{1} : bias.shape));
  const Term has_key = call.less(number(0), call.sum(sees, {sees.rank() - 1}));
  if (!y || uniform(has_key) != 1.0) {
    Term scores = call.scale(call.product(q, moved(k, 2, 3)), scale);
    scores = cap == 0 ? scores : call.scale(call.map(Tanh{}, call.scale(scores, 1 / cap)), cap);
    scores = call.add(scores, call.keep(bias, has_key));
    y = call.keep(call.product(softmax(call, scores, 3, false), v), has_key);
  }
  return call.input(0).rank() == 3 ? call.reshape(moved(*y, 1, 2), {q.shape[0], q.shape[2], -1})
                                   : *y;
}

}  // namespace

std::optional<Term> fused_attention(Call& call, const Term& q, const Term& k, const Term& v,
                                    double scale, const Term& bias) {
  if (q.rank() != 4 || k.shape != v.shape || k.rank() != 4 ||
      with_ones_at(q.shape, {2}) != with_ones_at(k.shape, {2})) {
    return std::nullopt;
  }
  const Shape scores = {q.shape[0], q.shape[1], q.shape[2], k.shape[2]};
  if (broadcast_shape(bias.shape, scores) != scores) {
    return std::nullopt;
  }
  const Term full_bias = broadcast(bias, scores);
  const Mask mask = bias.known ? kind_of_mask(call, full_bias, scores[2], scores[3]) : Mask::other;
  if (mask == Mask::leaves_no_key) {
    return std::nullopt;
  }
  // PyTorch transposes the keys by way of a reshape that copies them.
  const Term keys = call.before_copy(k);
  const std::optional<Term> packed = side_by_side(q, keys, v);
  std::vector<Term> operands = {moved(q, 1, 2), moved(keys, 1, 2), moved(v, 1, 2)};
  operands = packed ? std::vector{*packed} : operands;
  for (Term& x : operands) {
    x = call.reshape(x, {x.shape[0], x.shape[1], -1});
  }
  if (mask != Mask::causal && uniform(bias) != 0.0) {
    operands.push_back(call.detach(compact(full_bias)));
  }
  const Attention op = {q.shape[1], static_cast<float>(scale), mask == Mask::causal,
                        packed.has_value()};
  return moved(call.reshape(call.apply(op, operands), moved(q, 1, 2).shape), 2, 1);
}

void add_attention_rules(Rules& rules) {
  rules.add("Attention", 4, attention);
}

}  // namespace lockstep::importing
