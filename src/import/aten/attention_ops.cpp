// lockstep.attention and its backward op; src/python/lockstep/attention.py defines them. Their
// tensors are {N, heads, T, D}, while the kernel's are {N, T, heads * D}.

#include <algorithm>
#include <array>
#include <cmath>

#include "import/aten/layer_ops.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep::aten {
namespace {

using namespace importing;

Proxy heads_merged(Call& c, const Proxy& x) {
  return c.reshape(movedim(x, 1, 2), {x.shape[0], x.shape[2], -1});
}

Proxy heads_split(Call& c, const Proxy& x, int64_t heads) {
  return movedim(c.reshape(x, {x.shape[0], x.shape[1], heads, -1}), 2, 1);
}

// The heads of q (source 0), k (1) or v (2), from a packed input or its gradient.
Proxy packed_part(Call& c, const Attention& op, const Proxy& packed, int source) {
  return sliced(heads_split(c, packed, op.first_input_heads()), 1, op.first_head(source),
                source == 0 ? op.heads : op.key_heads());
}

bool views_same_elements(const Proxy& a, const Proxy& b) {
  bool same = a.base == b.base && a.first == b.first && a.shape == b.shape;
  for (int axis = 0; same && axis < a.rank(); ++axis) {
    same = a.shape[axis] == 1 || a.strides[axis] == b.strides[axis];
  }
  return same;
}

// The projection that q, k and v are cut from, if they lie side by side and fill it.
std::optional<Proxy> common_projection(Call& c, Attention op, const std::array<Proxy, 3>& qkv) {
  op.packed = true;
  const Proxy& q = qkv[0];
  const Shape shape = {q.shape[0], q.shape[2], op.first_input_heads() * q.shape[3]};
  if (q.base == no_value || c.proxy(q.base).size() != q.size() + 2 * qkv[1].size() ||
      qkv[1].shape[2] != q.shape[2]) {
    return std::nullopt;
  }
  const Proxy packed = c.reshape(c.proxy(q.base), shape);
  for (int source = 0; source < 3; ++source) {
    if (!views_same_elements(qkv[source], packed_part(c, op, packed, source))) {
      return std::nullopt;
    }
  }
  return packed;
}

// Whether a bias only hides each query's later keys, which the kernel can skip.
bool is_causal_bias(Call& c, const Proxy& bias, int64_t length) {
  if (!bias.constant || bias.shape != Shape{1, 1, length, length}) {
    return false;
  }
  const std::vector<double> values = c.values(bias);
  for (int64_t at = 0; at < length * length; ++at) {
    if (values[at] != (at % length <= at / length ? 0 : -INFINITY)) {
      return false;
    }
  }
  return true;
}

// The arguments from `first` on are q, k, v, bias, causal, scale, dropout_p and stream.
Node add_attention(Call& c, size_t first) {
  std::array<Proxy, 3> qkv;
  for (size_t source = 0; source < 3; ++source) {
    qkv[source] = c.tensor(first + source);
  }
  const Shape& q = qkv[0].shape;
  const Shape& k = qkv[1].shape;
  if (q.size() != 4 || k.size() != 4 || k != qkv[2].shape || qkv[0].size() * qkv[1].size() == 0 ||
      q[1] % k[1] != 0 || with_ones_at(q, {1, 2}) != with_ones_at(k, {1, 2})) {
    refuse("keys of {} do not fit queries of {}", shape_text(k), shape_text(q));
  }
  Attention op = {.heads = q[1],
                  .scale = static_cast<float>(c.number(first + 5)),
                  .causal = c.flag(first + 4),
                  .group = q[1] / k[1],
                  .dropout = static_cast<float>(c.number(first + 6)),
                  .dropout_key = c.random_key(first + 7)};
  if (op.dropout > 0 && q[0] != c.rows) {
    refuse("it has dropout, but its first axis is not the grain's");
  }
  std::vector<Proxy> operands;
  if (const std::optional<Proxy> packed = common_projection(c, op, qkv)) {
    op.packed = true;
    operands.push_back(*packed);
  } else {
    for (const Proxy& source : qkv) {
      operands.push_back(heads_merged(c, source));
    }
  }
  const Proxy bias = c.has(first + 3) ? unbroadcast(c.tensor(first + 3)) : scalar(0);
  if (q[2] == k[2] && is_causal_bias(c, bias, q[2])) {
    op.causal = true;
  } else if (uniform(bias) != 0.0) {
    operands.push_back(bias);
  }
  c.apply(op, operands);
  return c.builder.graph.nodes.back();
}

Results attend(Call& c) {
  const Node node = add_attention(c, 0);
  return heads_split(c, c.proxy(node.outputs[0]), std::get<Attention>(node.op).heads);
}

// (dy, y, and the forward op's arguments) -> dq, dk, dv
Results attend_backward(Call& c) {
  const std::optional<Node> found = produced_by<Attention>(c, c.tensor(1));
  const Node forward = found ? *found : add_attention(c, 2);
  const auto& op = std::get<Attention>(forward.op);
  const Shape y = heads_split(c, c.proxy(forward.outputs[0]), op.heads).shape;
  std::vector<ValueId> operands = {c.value(heads_merged(c, c.reshape(c.tensor(0), y))),
                                   forward.outputs[0], forward.outputs[1]};
  operands.insert(operands.end(), forward.inputs.begin(), forward.inputs.end());
  const std::vector<ValueId> out = c.builder.add_node(AttentionGrad{op}, operands);
  Results gradients;
  for (int source = 0; source < 3; ++source) {
    const int64_t heads = source == 0 ? op.heads : op.key_heads();
    gradients.push_back(op.packed ? packed_part(c, op, c.proxy(out[0]), source)
                                  : heads_split(c, c.proxy(out[source]), heads));
  }
  return gradients;
}

}  // namespace

std::optional<Proxy> rejoined(const std::vector<Proxy>& parts, int axis) {
  const auto is_constant = [](const Proxy& part) { return part.base == no_value; };
  if (parts.size() < 2 || std::ranges::any_of(parts, is_constant)) {
    return std::nullopt;
  }
  const Proxy& x = parts[0];
  const int64_t step = x.shape[axis] > 1 ? x.strides[axis] : parts[1].first - x.first;
  const Strides strides = with_extent(x.strides, axis, step);
  int64_t count = 0;
  for (const Proxy& part : parts) {
    const Shape shape = with_extent(x.shape, axis, part.extent(axis));
    if (!views_same_elements(part, view(x, shape, strides, x.first + count * step))) {
      return std::nullopt;
    }
    count += shape[axis];
  }
  return view(x, with_extent(x.shape, axis, count), strides, x.first);
}

Lowerings attention_lowerings() {
  return {{"lockstep.attention", attend}, {"lockstep.attention_backward", attend_backward}};
}

}  // namespace lockstep::aten
