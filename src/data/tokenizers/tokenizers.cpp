#include "data/tokenizers/tokenizers.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <utility>

#include "data/text/text_file.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"
#include "lockstep/formats/input_file.hpp"

namespace lockstep {
namespace data {
namespace {

class CharacterTokenizer final : public Tokenizer {
 public:
  explicit CharacterTokenizer(std::string_view known) {
    while (!known.empty()) {
      characters_ += take_character(known);
    }
  }

  int64_t size() const override { return std::ssize(characters_); }

  Tokens encode(std::string_view text) const override {
    Tokens tokens;
    while (!text.empty()) {
      const std::string_view rest = text;
      const char32_t character = take_character(text);
      const auto found = std::ranges::lower_bound(characters_, character);
      if (found == characters_.end() || *found != character) {
        refuse(
            "the training text lacks U+{:04X}, the first character of {}; take it out, or train "
            "with --tokens bytes",
            static_cast<uint32_t>(character), excerpt(rest.substr(0, rest.find('\n', 1))));
      }
      tokens.push_back(static_cast<int32_t>(found - characters_.begin()));
    }
    return tokens;
  }

  std::string decode(std::span<const int32_t> tokens) const override {
    std::string text;
    for (const int32_t token : tokens) {
      append_character(text, characters_.at(token));
    }
    return text;
  }

 private:
  std::u32string characters_;
};

class ByteTokenizer final : public Tokenizer {
 public:
  int64_t size() const override { return 256; }

  Tokens encode(std::string_view text) const override {
    Tokens tokens(text.size());
    std::ranges::transform(text, tokens.begin(), [](unsigned char byte) { return byte; });
    return tokens;
  }

  std::string decode(std::span<const int32_t> tokens) const override {
    return {tokens.begin(), tokens.end()};
  }
};

// The text is the token ids themselves, separated by whitespace or commas.
class IdTokenizer final : public Tokenizer {
 public:
  explicit IdTokenizer(int64_t count) : count_(count) {}

  int64_t size() const override { return count_; }

  Tokens encode(std::string_view text) const override {
    constexpr std::string_view separators = " \t\r\n,[]";
    Tokens tokens;
    for (size_t at = text.find_first_not_of(separators); at != std::string_view::npos;) {
      const std::string_view word = text.substr(at, text.find_first_of(separators, at) - at);
      int32_t token = -1;
      const char* end = std::from_chars(word.data(), word.data() + word.size(), token).ptr;
      if (end != word.data() + word.size() || token < 0 || token >= count_) {
        refuse("{} is no token number below {}; text needs a --tokenizer", excerpt(word), count_);
      }
      tokens.push_back(token);
      at = text.find_first_not_of(separators, at + word.size());
    }
    return tokens;
  }

  std::string decode(std::span<const int32_t> tokens) const override {
    return fmt::format("{}", fmt::join(tokens, " "));
  }

 private:
  int64_t count_;
};

}  // namespace

Assets tokenizer_assets(std::string kind, std::string content) {
  return {{tokenizer_kind_asset, std::move(kind)}, {tokenizer_asset, std::move(content)}};
}

int64_t embedding_rows(const TextRecipe& text, const Tokenizer& tokenizer) {
  if (text.vocabulary > 0 && text.vocabulary < tokenizer.size()) {
    refuse("--vocabulary is {}, but there are {} tokens; raise it or leave it out", text.vocabulary,
           tokenizer.size());
  }
  return std::max(text.vocabulary, tokenizer.size());
}

Assets given_tokenizer(const DataRequest& request) {
  const std::string& path = request.text.tokenizer;
  if (!request.assets.contains(tokenizer_kind_asset)) {
    return path.empty() ? Assets() : read_tokenizer(path);
  }
  Assets stored =
      tokenizer_assets(request.assets.at(tokenizer_kind_asset), request.assets.at(tokenizer_asset));
  if (request.use != DataUse::training) {
    return stored;
  }
  const std::string& kind = stored.at(tokenizer_kind_asset);
  const bool reads_text = !request.recipe.is_synthetic();
  if (reads_text && !request.text.tokens.empty() && request.text.tokens != kind) {
    refuse("--tokens is {}, but the weights were trained on {}; leave it out", request.text.tokens,
           kind);
  }
  std::error_code unreadable;
  if (std::filesystem::exists(path, unreadable) && read_tokenizer(path) != stored) {
    refuse("--tokenizer {} is not the one that the weights were trained with; name that one", path);
  }
  return stored;
}

}  // namespace data

std::unique_ptr<Tokenizer> open_tokenizer(const Assets& assets) {
  if (!assets.contains(tokenizer_kind_asset) || !assets.contains(tokenizer_asset)) {
    refuse("the checkpoint holds no tokenizer");
  }
  const std::string& kind = assets.at(tokenizer_kind_asset);
  const std::string& content = assets.at(tokenizer_asset);
  if (kind == "characters") {
    return std::make_unique<data::CharacterTokenizer>(content);
  }
  if (kind == "bytes") {
    return std::make_unique<data::ByteTokenizer>();
  }
  if (kind == "ids") {
    return std::make_unique<data::IdTokenizer>(parse_integer("vocabulary", content, positive));
  }
  return kind == "gpt2" ? data::gpt2_tokenizer(content) : data::sentencepiece_tokenizer(content);
}

Assets read_tokenizer(const std::string& path) {
  constexpr int64_t max_bytes = 64 << 20;
  std::error_code unreadable;
  const std::string name =
      std::filesystem::is_directory(path, unreadable) ? path + "/merges.txt" : path;
  const InputFile file(name);
  if (file.size() > max_bytes) {
    refuse("--tokenizer {} is larger than {}, so it is no tokenizer", name, bytes_text(max_bytes));
  }
  const std::string bytes = file.text(0, max_bytes);
  if (data::is_sentencepiece_model(bytes)) {
    return data::tokenizer_assets("sentencepiece", bytes);
  }
  if (is_git_lfs_pointer(bytes)) {
    refuse("--tokenizer {} is only a Git LFS pointer; fetch it with git lfs pull", name);
  }
  std::string merges;
  try {
    data::read_each_line(name, "", [&](std::string_view line) { merges.append(line) += '\n'; });
    data::gpt2_tokenizer(merges);
  } catch (const Error& error) {
    refuse("--tokenizer {} is neither a SentencePiece model nor GPT-2's merges.txt: {}", name,
           error.what());
  }
  const std::filesystem::path merges_path = name;
  const std::filesystem::path vocabulary = merges_path.parent_path() / "vocab.json";
  if (merges_path.filename() == "merges.txt" && std::filesystem::exists(vocabulary, unreadable)) {
    data::check_gpt2_vocabulary(merges, vocabulary);
  }
  return data::tokenizer_assets("gpt2", merges);
}

}  // namespace lockstep
