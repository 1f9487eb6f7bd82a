// Every kind of tokenizer, from a --tokenizer file or from a checkpoint's assets, and its round
// trip.

#include <algorithm>
#include <iterator>

#include "data/tokenizers/tokenizers.hpp"
#include "fuzz/fuzz.hpp"
#include "lockstep/formats/encoding.hpp"

void lockstep::test::fuzz_tokenizer(std::string_view input) {
  constexpr std::string_view divider = "|TEXT|";
  constexpr const char* stored_kinds[] = {"characters", "bytes", "ids", "gpt2", "sentencepiece"};
  const size_t choice = take_choice(input) % (std::size(stored_kinds) + 1);
  const std::string content(input.substr(0, input.find(divider)));
  const std::string text =
      valid_utf8(input.substr(std::min(content.size() + divider.size(), input.size())));

  const Assets assets = choice < std::size(stored_kinds)
                            ? data::tokenizer_assets(stored_kinds[choice], content)
                            : read_tokenizer(MemoryFile(content).path());
  const std::unique_ptr<Tokenizer> tokenizer = open_tokenizer(assets);
  require(tokenizer->end_token() < tokenizer->size(), "the end token is in the vocabulary");
  // A model may generate any token.
  for (int32_t token = 0; token < std::min<int64_t>(tokenizer->size(), 512); ++token) {
    tokenizer->decode({&token, 1});
  }

  const Tokens tokens = tokenizer->encode(text);
  for (const int32_t token : tokens) {
    require(token >= 0 && token < tokenizer->size(), "every token is in the vocabulary");
  }
  const std::string decoded = tokenizer->decode(tokens);
  const std::string& kind = assets.at(tokenizer_kind_asset);
  if (kind == "ids") {
    require(tokenizer->encode(decoded) == tokens, "printed ids read back as themselves");
  } else if (kind != "sentencepiece") {  // which normalises the text
    require(decoded == text, "decoding gives the text back");
  }
}
