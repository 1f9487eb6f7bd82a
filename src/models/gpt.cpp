// GPT-2, with the names and shapes of Hugging Face's GPT2Model.

#include <algorithm>
#include <cmath>

#include "lockstep/core/error.hpp"
#include "lockstep/models/decoding.hpp"
#include "lockstep/nn/text_layers.hpp"
#include "models/architectures.hpp"

namespace lockstep {
namespace {

constexpr double gpt_stddev = 0.02;

class GptBuilder {
 public:
  explicit GptBuilder(Net& net) : net_(net) {}

  // From tokens {rows, T} and position embeddings to the last block's output {rows, T, width}.
  ValueId blocks(ValueId tokens, ValueId positions, CausalAttention& attention) {
    net_.layer = "wte";
    ValueId x = net_.add(net_.apply(Gather{}, {wte_, tokens}), positions);
    x = net_.dropout("drop", x, net_.recipe.dropout);
    for (int64_t i = 0; i < text_.layers; ++i) {
      const std::string name = fmt::format("h.{}.", i);
      ValueId y = net_.layer_norm(name + "ln_1", x, has_bias_);
      y = conv1d(name + "attn.c_attn", y, 3 * text_.width, gpt_stddev);
      net_.layer = name + "attn";
      x = add_branch(name + "attn.c_proj", x, attention(y, i));

      y = net_.layer_norm(name + "ln_2", x, has_bias_);
      y = conv1d(name + "mlp.c_fc", y, text_.feed_forward, gpt_stddev);
      x = add_branch(name + "mlp.c_proj", x, net_.map(TanhGelu{}, y));
    }
    return x;
  }

  ValueId logits(ValueId x) {
    x = net_.layer_norm("ln_f", x, has_bias_);
    net_.layer = "lm_head";
    return net_.times_matrix(x, wte_, true);
  }

  ValueId wpe() const { return wpe_; }

 private:
  // Hugging Face's Conv1D: a linear layer whose weight is {inputs, outputs}.
  ValueId conv1d(const std::string& name, ValueId x, int64_t outputs, double stddev) {
    return net_.linear(name, x, outputs,
                       {.bias = has_bias_,
                        .transposed = true,
                        .weight_init = normal_init(stddev),
                        .bias_init = constant_init(0)});
  }

  // Residual branches are initialised smaller in a deeper model, so that their sum keeps its scale.
  ValueId add_branch(const std::string& name, ValueId x, ValueId y) {
    y = conv1d(name, y, text_.width, gpt_stddev / std::sqrt(2 * static_cast<double>(text_.layers)));
    return net_.add(x, net_.dropout(name + ".dropout", y, net_.recipe.dropout));
  }

  Net& net_;
  const TextRecipe& text_ = net_.recipe.text;
  bool has_bias_ = text_.bias == "true";
  ValueId wte_ = net_.parameter("wte.weight", {net_.shapes.output.at(0), text_.width},
                                normal_init(gpt_stddev));
  ValueId wpe_ =
      net_.parameter("wpe.weight", {text_.context, text_.width}, normal_init(gpt_stddev));
};

ValueId build_gpt(Net& net) {
  const ValueId tokens = net.graph.add_input({net.grain.rows, net.recipe.text.context}, DType::i32);
  GptBuilder gpt(net);
  CausalAttention attention(net);
  const ValueId logits = gpt.logits(gpt.blocks(tokens, gpt.wpe(), attention));
  if (net.mode != Mode::predict) {
    add_token_loss(net, logits, net.recipe.label_smoothing > 0);
  }
  return logits;
}

void resolve_gpt(ModelRecipe& recipe) {
  TextRecipe& text = recipe.text;
  text.layers = text.layers > 0 ? text.layers : 12;
  text.width = text.width > 0 ? text.width : 768;
  text.context = text.context > 0 ? text.context : 1024;
  text.bias = text.bias.empty() ? "true" : text.bias;
  if (!text.tokens.empty() && !text.tokenizer.empty()) {
    refuse("--tokens and --tokenizer both say how text is cut; keep one");
  }
  resolve_text_model(recipe);
}

// Files may have the prefix of GPT2LMHeadModel, its copy of the token table, the causal masks, and
// more positions than the model.
void adapt_gpt_weights(const Model& model, std::vector<NamedTensor>& tensors) {
  constexpr std::string_view prefix = "transformer.";
  const int64_t context = model.recipe().model.text.context;
  for (auto& [name, tensor] : tensors) {
    name.erase(0, name.starts_with(prefix) ? prefix.size() : 0);
    if (name == "wpe.weight" && tensor.shape.size() == 2 && tensor.shape[0] > context) {
      tensor.bytes.resize(tensor.bytes.size() / tensor.shape[0] * context);
      tensor.shape[0] = context;
    }
  }
  std::erase_if(tensors, [](const NamedTensor& named) {
    return named.name.ends_with(".attn.bias") || named.name.ends_with(".attn.masked_bias");
  });
  const auto table = std::ranges::find(tensors, "wte.weight", &NamedTensor::name);
  const auto head = std::ranges::find(tensors, "lm_head.weight", &NamedTensor::name);
  if (head != tensors.end() && table == tensors.end()) {
    head->name = "wte.weight";
  } else if (head != tensors.end() && head->tensor.bytes == table->tensor.bytes) {
    tensors.erase(head);
  }
}

}  // namespace

Graph gpt_decoding_graph(const Model& model, const DecodingShape& shape) {
  Net net(model, {shape.rows}, Mode::predict);
  const ValueId tokens = net.graph.add_input({shape.rows, shape.tokens}, DType::i32);
  const ValueId positions = net.graph.add_input({shape.rows, shape.tokens}, DType::i32);
  CausalAttention attention(net, shape);
  GptBuilder gpt(net);
  const ValueId x = gpt.blocks(tokens, net.apply(Gather{}, {gpt.wpe(), positions}), attention);
  const ValueId logits = gpt.logits(net.slice(x, 1, shape.tokens - 1, 1));
  net.graph.outputs = attention.new_keys_and_values;
  net.graph.outputs.insert(net.graph.outputs.begin(), net.reshape(logits, {shape.rows, -1}));
  return std::move(net.graph);
}

Architecture gpt_architecture() {
  return {.name = "gpt",
          .options = {"layers", "heads", "width", "feed-forward", "context", "bias", "tokens",
                      "tokenizer", "vocabulary", "held-out"},
          .samples = SampleKind::text,
          .build = build_gpt,
          .resolve = resolve_gpt,
          .adapt_weights = adapt_gpt_weights};
}

}  // namespace lockstep
