// The post-norm encoder-decoder, with fairseq's initialisation and position embeddings. Its layers
// have the names and shapes of PyTorch's TransformerEncoder and TransformerDecoder. The source,
// target and output embeddings are tied.

#include <algorithm>
#include <cmath>

#include "lockstep/core/elementary.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/models/decoding.hpp"
#include "lockstep/nn/text_layers.hpp"
#include "models/architectures.hpp"

namespace lockstep {
namespace {

// What the decoder's cross-attention reads.
struct EncodedSource {
  ValueId mask = no_value;               // {sentences, 1, 1, S}
  std::vector<ValueId> keys_and_values;  // two for each layer, {sentences, S, width}
};

WeightInit glorot_uniform(int64_t inputs, int64_t outputs) {
  return uniform_init(static_cast<float>(std::sqrt(6 / static_cast<double>(inputs + outputs))));
}

class TranslatorBuilder {
 public:
  explicit TranslatorBuilder(Net& net) : net_(net) {}

  // {length, width}: the sines of each position's angles, and then their cosines.
  ValueId sinusoids(int64_t length) {
    const int64_t half = width_ / 2;
    const auto last = static_cast<double>(std::max<int64_t>(half - 1, 1));
    std::vector<float> table(length * width_);
    for (int64_t i = 0; i < half; ++i) {
      const double frequency = elementary::pow(10000.0, -static_cast<double>(i) / last);
      for (int64_t position = 0; position < length; ++position) {
        const double angle = static_cast<double>(position) * frequency;
        table[position * width_ + i] = static_cast<float>(elementary::sin(angle));
        table[position * width_ + half + i] = static_cast<float>(elementary::cos(angle));
      }
    }
    return net_.literal({length, width_}, table);
  }

  // Adds the padding as the graph's next input.
  ValueId source_mask(int64_t sentences, int64_t length) {
    const ValueId padding = net_.graph.add_input({sentences, length}, DType::i32);
    const ValueId flags = net_.apply(Elementwise{Cast{DType::f32}}, {padding});
    return net_.reshape(net_.scale(flags, masked_score), {sentences, 1, 1, length});
  }

  // Adds the tokens and their padding as the graph's next inputs.
  EncodedSource encode(int64_t sentences, int64_t length) {
    const ValueId tokens = net_.graph.add_input({sentences, length}, DType::i32);
    EncodedSource source = {source_mask(sentences, length)};
    Attention attention = attention_of(text_);
    attention.packed = true;
    ValueId x = embed("encoder", tokens, sinusoids(length));
    for (int64_t i = 0; i < text_.layers; ++i) {
      const std::string name = fmt::format("encoder.layers.{}.", i);
      const ValueId packed = project(name + "self_attn", x, 0, 3);
      const ValueId attended = net_.apply(attention, {packed, source.mask});
      x = add_and_norm(name + "norm1", x, project_out(name + "self_attn", attended));
      x = add_and_norm(name + "norm2", x, feed_forward(name, x));
    }
    for (int64_t i = 0; i < text_.layers; ++i) {
      for (const int64_t part : {1, 2}) {
        const std::string name = fmt::format("decoder.layers.{}.multihead_attn", i);
        source.keys_and_values.push_back(project(name, x, part, 1));
      }
    }
    return source;
  }

  // tokens {rows, T} to logits {rows, T, vocabulary}. Consecutive rows may share a sentence.
  ValueId decode(ValueId tokens, ValueId positions, CausalAttention& self_attention,
                 const EncodedSource& source) {
    const Shape by_sentence = {net_.shape(source.mask)[0], -1, width_};
    ValueId x = embed("decoder", tokens, positions);
    for (int64_t i = 0; i < text_.layers; ++i) {
      const std::string name = fmt::format("decoder.layers.{}.", i);
      ValueId attended = self_attention(project(name + "self_attn", x, 0, 3), i);
      x = add_and_norm(name + "norm1", x, project_out(name + "self_attn", attended));

      const ValueId queries = net_.reshape(project(name + "multihead_attn", x, 0, 1), by_sentence);
      attended = net_.apply(attention_of(text_), {queries, source.keys_and_values[2 * i],
                                                  source.keys_and_values[2 * i + 1], source.mask});
      attended = net_.reshape(attended, net_.shape(x));
      x = add_and_norm(name + "norm2", x, project_out(name + "multihead_attn", attended));
      x = add_and_norm(name + "norm3", x, feed_forward(name, x));
    }
    net_.layer = "output";
    return net_.times_matrix(x, embedding_, true);
  }

 private:
  ValueId embed(const std::string& side, ValueId tokens, ValueId positions) {
    net_.layer = "embedding";
    const ValueId x = net_.scale(net_.apply(Gather{}, {embedding_, tokens}), sqrt_width_);
    return net_.dropout(side + ".dropout", net_.add(x, positions), net_.recipe.dropout);
  }

  // Applies the projections [first, first + parts) of in_proj_weight, which holds q, k and v.
  ValueId project(const std::string& name, ValueId x, int64_t first, int64_t parts) {
    net_.layer = name;
    const ValueId weight = net_.parameter(name + ".in_proj_weight", {3 * width_, width_},
                                          glorot_uniform(width_, 3 * width_));
    const ValueId bias = net_.parameter(name + ".in_proj_bias", {3 * width_}, constant_init(0));
    const ValueId own_weight = net_.slice(weight, 0, first * width_, parts * width_);
    const ValueId own_bias = net_.slice(bias, 0, first * width_, parts * width_);
    const Shape shape = net_.shape(x);
    const ValueId y = net_.times_matrix(net_.reshape(x, {-1, width_}), own_weight, true);
    return net_.reshape(net_.add(y, own_bias), {shape[0], shape[1], -1});
  }

  ValueId project_out(const std::string& name, ValueId x) {
    return net_.linear(
        name + ".out_proj", x, width_,
        {.weight_init = glorot_uniform(width_, width_), .bias_init = constant_init(0)});
  }

  ValueId feed_forward(const std::string& prefix, ValueId x) {
    const ValueId hidden = net_.linear(prefix + "linear1", x, text_.feed_forward);
    return net_.linear(prefix + "linear2", net_.map(Relu{}, hidden), width_);
  }

  ValueId add_and_norm(const std::string& name, ValueId x, ValueId branch) {
    branch = net_.dropout(name + ".dropout", branch, net_.recipe.dropout);
    return net_.layer_norm(name, net_.add(x, branch));
  }

  Net& net_;
  const TextRecipe& text_ = net_.recipe.text;
  int64_t width_ = text_.width;
  double sqrt_width_ = std::sqrt(static_cast<double>(width_));
  ValueId embedding_ = net_.parameter("embedding.weight", {net_.shapes.output.at(0), width_},
                                      normal_init(1 / sqrt_width_));
};

ValueId build_transformer(Net& net) {
  const int64_t rows = net.grain.rows;
  // The source and target lengths. A build that only defines the spec has none.
  const std::vector<int64_t> lengths =
      net.grain.lengths.empty() ? std::vector<int64_t>{2, 2} : net.grain.lengths;
  TranslatorBuilder translator(net);
  const EncodedSource source = translator.encode(rows, lengths[0]);
  const ValueId previous = net.graph.add_input({rows, lengths[1]}, DType::i32);
  CausalAttention attention(net);
  const ValueId logits =
      translator.decode(previous, translator.sinusoids(lengths[1]), attention, source);
  if (net.mode == Mode::predict) {
    return logits;
  }
  const ValueId counted = add_token_loss(net, logits, /*reports_nll=*/true);
  const int64_t sentences_total = net.add_totals(net.slice(counted, 1, 0, 1));
  net.traits.reporters.emplace_back([sentences_total](std::span<const double> totals) {
    return std::vector<Metric>{{"wpb", {totals[targets_total]}},
                               {"bsz", {totals[sentences_total]}}};
  });
  return logits;
}

void resolve_transformer(ModelRecipe& recipe) {
  TextRecipe& text = recipe.text;
  text.layers = text.layers > 0 ? text.layers : 6;
  text.width = text.width > 0 ? text.width : 512;
  if (text.width % 2 != 0) {
    refuse("--width is {}, but positions need an even one", text.width);
  }
  resolve_text_model(recipe);
}

}  // namespace

Graph translation_encoding_graph(const Model& model, int64_t sentences, int64_t length) {
  Net net(model, {sentences}, Mode::predict);
  net.graph.outputs = TranslatorBuilder(net).encode(sentences, length).keys_and_values;
  return std::move(net.graph);
}

Graph translation_decoding_graph(const Model& model, const DecodingShape& shape, int64_t sentences,
                                 int64_t length) {
  const TextRecipe& text = model.recipe().model.text;
  Net net(model, {shape.rows}, Mode::predict);
  const ValueId tokens = net.graph.add_input({shape.rows, shape.tokens}, DType::i32);
  const ValueId position_ids = net.graph.add_input({shape.rows, shape.tokens}, DType::i32);
  CausalAttention attention(net, shape);
  TranslatorBuilder translator(net);
  EncodedSource source = {translator.source_mask(sentences, length)};
  for (int64_t i = 0; i < 2 * text.layers; ++i) {
    source.keys_and_values.push_back(
        net.graph.add_input({sentences, length, text.width}, DType::f32));
  }
  const ValueId positions =
      net.apply(Gather{}, {translator.sinusoids(shape.past + shape.tokens), position_ids});
  const ValueId logits = translator.decode(tokens, positions, attention, source);
  net.graph.keeps_fp32 = true;
  const ValueId scores = net.apply(Softmax{true}, {net.reshape(logits, {shape.rows, -1})});
  net.graph.outputs = attention.new_keys_and_values;
  net.graph.outputs.insert(net.graph.outputs.begin(), scores);
  return std::move(net.graph);
}

Architecture transformer_architecture() {
  return {
      .name = "transformer",
      .options = {"layers", "heads", "width", "feed-forward", "context", "tokenizer", "vocabulary"},
      .samples = SampleKind::parallel_text,
      .build = build_transformer,
      .resolve = resolve_transformer};
}

}  // namespace lockstep
