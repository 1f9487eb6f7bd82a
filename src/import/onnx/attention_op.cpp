// The Attention op, and the fused kernel, which fusion_patterns.cpp uses too.

#include <algorithm>
#include <cmath>

#include "import/onnx/node_context.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::importing {
namespace {

enum class Mask { leaves_no_key, causal, other };

Mask classify_mask(NodeContext& ctx, const Proxy& bias, int64_t queries, int64_t keys) {
  const Proxy distinct = unbroadcast(bias);
  const Proxy shown = ctx.less(scalar(masked_score), distinct);
  if (std::ranges::count(ctx.values(ctx.sum(shown, {3})), 0.0) > 0) {
    return Mask::leaves_no_key;
  }
  if (distinct.shape != Shape{1, 1, queries, keys} || keys < queries) {
    return Mask::other;
  }
  const std::vector<double> values = ctx.values(distinct);
  for (int64_t at = 0; at < queries * keys; ++at) {
    const bool is_seen = at % keys <= at / keys + keys - queries;
    if (is_seen ? values[at] != 0 : values[at] > masked_score) {
      return Mask::other;
    }
  }
  return Mask::causal;
}

// As one {N, T, 3, heads, D}, if they are evenly spaced parts of one value.
std::optional<Proxy> packed_qkv(const Proxy& q, const Proxy& k, const Proxy& v) {
  const int64_t gap = k.first - q.first;
  const auto follows = [&](const Proxy& x, const Proxy& next) {
    return is_same(view(x, x.shape, x.strides, x.first + gap), next);
  };
  if (q.constant || gap != q.shape[1] * q.shape[3] || !follows(q, k) || !follows(k, v)) {
    return std::nullopt;
  }
  const Proxy rows = movedim(q, 1, 2);
  const Proxy packed =
      view(rows, {rows.shape[0], rows.shape[1], 3, rows.shape[2], rows.shape[3]},
           {rows.strides[0], rows.strides[1], gap, rows.strides[2], rows.strides[3]}, rows.first);
  // No element may be read twice.
  return is_row_major(packed) || is_row_major(movedim(packed, 0, 1)) ? std::optional(packed)
                                                                     : std::nullopt;
}

// Each key and value head serves several query heads in a row.
Proxy repeat_kv_heads(NodeContext& ctx, const Proxy& x, int64_t heads) {
  const int64_t copies = heads / std::max<int64_t>(x.shape[1], 1);
  return ctx.reshape(ctx.unsqueeze(x, 2, copies), with_extent(x.shape, 1, heads));
}

Proxy attention_bias(NodeContext& ctx, int64_t queries, int64_t keys) {
  Proxy bias = ctx.input_or(3, 0);
  if (bias.dtype == DType::boolean) {
    bias = ctx.keep_where(scalar(-INFINITY), ctx.is_zero(bias));
  }
  if (bias.rank() > 0 && bias.extent(-1) < keys) {
    bias = ctx.pad(bias, bias.rank() - 1, 0, keys - bias.extent(-1), scalar(-INFINITY));
  }
  if (ctx.get_int("is_causal", 0) == 0) {
    return bias;
  }
  const Proxy is_later = ctx.less(ctx.unsqueeze(ctx.arange(queries), 1), ctx.arange(keys));
  return ctx.add(bias, ctx.keep_where(scalar(-INFINITY), is_later));
}

}  // namespace

Proxy attention(NodeContext& ctx) {
  if (ctx.has(4) || ctx.has(5) || ctx.has(6) || ctx.get_int("left_window_size", -1) >= 0 ||
      ctx.get_int("right_window_size", -1) >= 0) {
    refuse("a cache of keys, and windows, are not supported");
  }
  const auto by_head = [&](size_t i, const std::string& count) {
    const Proxy& x = ctx.input(i);
    return x.rank() != 3
               ? permute(x, {0, 1, 2, 3})
               : movedim(ctx.reshape(x, {x.shape[0], x.shape[1], ctx.get_int(count, 0), -1}), 2, 1);
  };
  const Proxy q = by_head(0, "q_num_heads");
  const Proxy k = by_head(1, "kv_num_heads");
  const Proxy v = by_head(2, "kv_num_heads");
  const double scale = ctx.get_float("scale", 1 / std::sqrt(q.shape[3]));
  const double cap = ctx.get_float("softcap", 0);
  const Proxy bias = attention_bias(ctx, q.shape[2], k.shape[2]);
  std::optional<Proxy> y;
  if (cap == 0 && !ctx.input_or(3, 0).depends_on.weights) {
    y = fused_attention(ctx, q, k, v, scale, bias);
  }
  // A query that the mask leaves no key gives zeros.
  const Proxy sees =
      ctx.less(scalar(-INFINITY), ctx.reshape(bias, bias.rank() == 0 ? Shape{1} : bias.shape));
  const Proxy has_key = ctx.cast(ctx.sum(sees, {sees.rank() - 1}), DType::boolean);
  if (!y || uniform(has_key) != 1.0) {
    const Proxy keys = repeat_kv_heads(ctx, k, q.shape[1]);
    const Proxy values = repeat_kv_heads(ctx, v, q.shape[1]);
    Proxy scores = ctx.scale(ctx.matmul(q, movedim(keys, 2, 3)), scale);
    scores = cap == 0 ? scores : ctx.scale(ctx.map(Tanh{}, ctx.scale(scores, 1 / cap)), cap);
    scores = ctx.add(scores, ctx.keep_where(bias, has_key));
    y = ctx.keep_where(ctx.matmul(softmax(ctx, scores, 3, false), values), has_key);
  }
  return ctx.input(0).rank() == 3 ? ctx.reshape(movedim(*y, 1, 2), {q.shape[0], q.shape[2], -1})
                                  : *y;
}

std::optional<Proxy> fused_attention(NodeContext& ctx, const Proxy& q, const Proxy& k,
                                     const Proxy& v, double scale, const Proxy& bias,
                                     const DropoutMask& dropout) {
  if (q.rank() != 4 || k.shape != v.shape || k.rank() != 4 ||
      with_ones_at(q.shape, {1, 2}) != with_ones_at(k.shape, {1, 2}) || k.shape[1] == 0 ||
      q.shape[1] % k.shape[1] != 0) {
    return std::nullopt;
  }
  // The kernel draws a row of the mask for each of its samples.
  if (dropout.probability > 0 &&
      dropout.shape != Shape{q.shape[0], q.shape[1] * q.shape[2] * k.shape[2]}) {
    return std::nullopt;
  }
  const Shape scores = {q.shape[0], q.shape[1], q.shape[2], k.shape[2]};
  if (broadcast_shape(bias.shape, scores) != scores) {
    return std::nullopt;
  }
  const Proxy full_bias = broadcast(bias, scores);
  const Mask mask =
      bias.constant ? classify_mask(ctx, full_bias, scores[2], scores[3]) : Mask::other;
  if (mask == Mask::leaves_no_key) {
    return std::nullopt;
  }
  // PyTorch transposes the keys by way of a reshape that copies them.
  const Proxy keys = ctx.before_copy(k);
  const std::optional<Proxy> packed = packed_qkv(q, keys, v);
  std::vector<Proxy> operands = {movedim(q, 1, 2), movedim(keys, 1, 2), movedim(v, 1, 2)};
  operands = packed ? std::vector{*packed} : operands;
  for (Proxy& x : operands) {
    x = ctx.reshape(x, {x.shape[0], x.shape[1], -1});
  }
  if (mask != Mask::causal && uniform(bias) != 0.0) {
    operands.push_back(ctx.detach(unbroadcast(full_bias)));
  }
  const Attention op = {.heads = q.shape[1],
                        .scale = static_cast<float>(scale),
                        .causal = mask == Mask::causal,
                        .packed = packed.has_value(),
                        .group = q.shape[1] / k.shape[1],
                        .dropout = dropout.probability,
                        .dropout_key = dropout.key};
  return movedim(ctx.reshape(ctx.apply(op, operands), movedim(q, 1, 2).shape), 2, 1);
}

}  // namespace lockstep::importing
