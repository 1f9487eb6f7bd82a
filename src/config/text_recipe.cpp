#include "lockstep/config/text_recipe.hpp"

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

}  // namespace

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
          "tokens in a window (gpt: 1024) or in the longest sentence (transformer: 256)"),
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

}  // namespace lockstep
