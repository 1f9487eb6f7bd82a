#include "lockstep/config/model_recipe.hpp"

#include "lockstep/core/text.hpp"

namespace lockstep {
namespace {

Setting bias_setting(std::string& field) {
  Setting setting =
      text_setting("bias", "", field, "gpt: biases in linear layers and norms (default: true)");
  setting.parse = [&field](const std::string& text) {
    bool value = false;
    const Setting flag = flag_setting("bias", value, "");
    flag.parse(text);
    field = flag.print();
  };
  return setting;
}

std::vector<Setting> text_settings(TextRecipe& recipe) {
  return {
      integer_setting("layers", recipe.layers, {1, 1024},
                      "blocks (gpt: 12; transformer: 6 in the encoder and 6 in the decoder)"),
      integer_setting("heads", recipe.heads, {1, 1024}, "attention heads (default: width / 64)"),
      integer_setting("width", recipe.width, {1, 1 << 16},
                      "of a token's vector (gpt: 768; transformer: 512)"),
      integer_setting("feed-forward", recipe.feed_forward, {1, 1 << 18},
                      "width of a block's hidden layer (default: 4 x width)"),
      integer_setting(
          "context", recipe.context, {1, 1 << 20},
          "gpt: tokens in a window (default: 1024); transformer: leaves longer pairs out"),
      bias_setting(recipe.bias),
      word_setting("tokens", recipe.tokens, {"characters", "bytes", "ids"},
                   "gpt: how text is cut (default: characters; ids for .bin files)"),
      text_setting("tokenizer", "FILE", recipe.tokenizer,
                   "a SentencePiece model, or for gpt also GPT-2's merges.txt"),
      integer_setting("vocabulary", recipe.vocabulary, {2, 1 << 24},
                      "rows of the token table (gpt: from the data; transformer: at most 8000)"),
      number_setting("held-out", recipe.held_out, below_one,
                     "gpt: the share at the end of --data that only validation sees"),
  };
}

std::vector<Setting> flow_settings(FlowRecipe& recipe) {
  return {
      integer_setting("sequence-length", recipe.sequence_length, {1, 1024},
                      "bruno: images of one class in a sample (default: 20)"),
      integer_setting("dense-couplings", recipe.dense_couplings, {0, 256},
                      "bruno: dense coupling layers (default: 6)"),
      integer_setting(
          "conv-filters", recipe.conv_filters, {0, 4096},
          "bruno: above 0, ten convolutional couplings of this width come first (published: 64)"),
      integer_setting("conv-blocks", recipe.conv_blocks, {0, 256},
                      "bruno: residual blocks in each of those (default: 8)"),
  };
}

}  // namespace

std::vector<Setting> vision_settings(VisionRecipe& recipe) {
  constexpr double max_codes = 1 << 16;
  constexpr Bounds code_loss_weight = {0, 1e9};
  return {
      number_setting("width-multiplier", recipe.width_multiplier, {0, 16, true},
                     "mobilenet_v1, ResNets: scales every layer's channels, to at least 8 "
                     "(default: 1)"),
      number_setting("bn-decay", recipe.norm_decay, below_one,
                     "mobilenet_v1, ResNets: the share of batch norm's running statistics that a "
                     "step keeps (default: 0.9)"),
      number_setting("bn-epsilon", recipe.norm_epsilon, {1e-30, 1},
                     "mobilenet_v1, ResNets: added to batch norm's variance (default: 1e-5)"),
      integer_setting("vq-codes", recipe.codes, {2, max_codes},
                      "ResNets: adds vector quantisation (VQ) with so many codes after the stem"),
      integer_setting("vq-splits", recipe.splits, {1, 1024},
                      "VQ: pieces into which a position's channels are cut (default: 1)"),
      word_setting("vq-norm", recipe.distance, {"1", "2", "inf"},
                   "VQ: of all distances, which are not squared (default: 2)"),
      number_setting("vq-alpha", recipe.alpha, code_loss_weight,
                     "VQ: weight of the mean distance to the nearest code (default: 0.1)"),
      number_setting("vq-beta", recipe.beta, code_loss_weight,
                     "VQ: weight of the mean summed distance to all codes (default: 1e-4)"),
      number_setting("vq-gamma", recipe.gamma, code_loss_weight,
                     "VQ: weight of the Coulomb loss, which parts the codes (default: 1e-6)"),
      integer_setting("vq-replace", recipe.replaced_codes, {0, max_codes},
                      "VQ: least-used codes that move to the farthest inputs (default: 0)"),
      integer_setting("vq-replace-every", recipe.replace_every, {1, 1e12},
                      "VQ: updates from one such replacement to the next (default: 1)"),
  };
}

std::vector<Setting> architecture_settings(ModelRecipe& recipe) {
  std::vector<Setting> all = {
      integer_list_setting("hidden", recipe.hidden, {0, 1 << 24},
                           "widths of the hidden linear layers, or 0 for none (mlp: 512,256; cnn: "
                           "128; bruno: 512,512)"),
      integer_setting("class-axis", recipe.class_axis, {1, 7},
                      "ONNX: the axis of the classes in scores for each position; the batch is 0")};
  for (const std::vector<Setting>& family :
       {vision_settings(recipe.vision), text_settings(recipe.text), flow_settings(recipe.flow)}) {
    all.insert(all.end(), family.begin(), family.end());
  }
  return all;
}

bool ModelRecipe::is_captured() const {
  return lower_case(name).ends_with(".lockstep");
}

bool ModelRecipe::is_onnx() const {
  return lower_case(name).ends_with(".onnx");
}

}  // namespace lockstep
