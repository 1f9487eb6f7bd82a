#include "lockstep/nn/text_layers.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "lockstep/core/elementary.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep {

void resolve_text_model(ModelRecipe& recipe) {
  TextRecipe& text = recipe.text;
  text.heads = text.heads > 0 ? text.heads : std::max<int64_t>(text.width / 64, 1);
  text.feed_forward = text.feed_forward > 0 ? text.feed_forward : 4 * text.width;
  if (text.width % text.heads != 0) {
    refuse("--width {} is no multiple of --heads {}; change one of them", text.width, text.heads);
  }
  if (recipe.loss != Loss::cross_entropy) {
    refuse("{} is trained with cross-entropy; leave out --loss", recipe.name);
  }
  if (recipe.classes > 0) {
    refuse("{} has tokens, not classes; use --vocabulary in place of --classes", recipe.name);
  }
}

Attention attention_of(const TextRecipe& text) {
  const int64_t head_width = text.width / text.heads;
  return {text.heads, static_cast<float>(1 / std::sqrt(static_cast<double>(head_width)))};
}

CausalAttention::CausalAttention(Net& net, const DecodingShape& shape)
    : net_(net), mask_(net.graph.add_input({1, 1, 1, shape.past + shape.tokens}, DType::f32)) {
  const TextRecipe& text = net.recipe.text;
  for (int64_t i = 0; i < 2 * text.layers; ++i) {
    past_.push_back(net.graph.add_input({shape.rows, shape.past, text.width}, DType::f32));
  }
}

ValueId CausalAttention::operator()(ValueId packed, int64_t layer) {
  Attention attention = attention_of(net_.recipe.text);
  attention.causal = true;
  if (past_.empty()) {
    attention.packed = true;
    return net_.apply(attention, {packed});
  }
  const int64_t width = net_.recipe.text.width;
  std::vector<ValueId> operands = {net_.slice(packed, 2, 0, width)};
  for (const int64_t part : {0, 1}) {
    const ValueId new_part = net_.slice(packed, 2, (1 + part) * width, width);
    new_keys_and_values.push_back(new_part);
    operands.push_back(net_.concat({past_[2 * layer + part], new_part}, 1));
  }
  operands.push_back(mask_);
  return net_.apply(attention, operands);
}

ValueId add_token_loss(Net& net, ValueId logits, bool reports_nll) {
  const Shape shape = net.shape(logits);
  const Shape label_shape = {shape[0], shape[1]};
  const ValueId labels = net.reshape(net.graph.add_input(label_shape, DType::i32), {-1});
  const std::vector<ValueId> out =
      net.cross_entropy(net.reshape(logits, {-1, shape[2]}), labels, net.recipe.label_smoothing);
  const int64_t nll_total = net.add_totals(out[3]);
  net.traits.reporters.emplace_back([=](std::span<const double> totals) {
    const double targets =
        totals[not_finite_total] > 0 ? NAN : std::max(totals[targets_total], 1.0);
    const double nll = totals[nll_total] / targets;
    std::vector<Metric> metrics = {
        {"loss_bits", {totals[loss_total] / targets / std::numbers::ln2}}};
    if (reports_nll) {
      metrics.push_back({"nll_loss", {nll}});
      metrics.push_back({"nll_loss_bits", {nll / std::numbers::ln2}});
    }
    metrics.push_back({"ppl", {elementary::exp(nll)}});
    return metrics;
  });
  return net.reshape(out[2], label_shape);
}

}  // namespace lockstep
