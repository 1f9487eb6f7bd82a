// The tokenizer in a Hugging Face folder: merges.txt, tokenizer.json or a SentencePiece model.

#include <algorithm>

#include "checkpoint/pretrained_files.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/data/tokenizer.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep {
namespace {

const std::string tokenize_elsewhere =
    "tokenise the text with Hugging Face, and give its numbers with --tokens ids";

void check_splitting(const nlohmann::json& tokenizer, const std::filesystem::path& path) {
  const auto require = [&](const nlohmann::json& object, const std::string& key,
                           const std::vector<nlohmann::json>& supported) {
    require_setting(object, key, supported, path, tokenize_elsewhere);
  };
  require(tokenizer, "normalizer", {nullptr});
  require(tokenizer.at("model"), "type", {"BPE"});
  require(tokenizer.at("model"), "ignore_merges", {false});
  const nlohmann::json& splitter = tokenizer.at("pre_tokenizer");
  require(splitter.is_null() ? nlohmann::json{{"type", nullptr}} : splitter, "type", {"ByteLevel"});
  require(splitter, "add_prefix_space", {false});
  require(splitter, "use_regex", {true});
}

// GPT-2 numbers the 256 bytes in the order of their spellings, then the result of each merge.
std::string merges_in(const nlohmann::json& tokenizer, const std::filesystem::path& path) {
  constexpr int64_t byte_tokens = 256;
  const nlohmann::json& numbers = tokenizer.at("model").at("vocab");
  const auto require_number = [&](const std::string& token, int64_t number) {
    if (numbers.value(token, int64_t{-1}) != number) {
      refuse("{} does not number {} as {}, which is GPT-2's rule; {}", path.string(),
             excerpt(token), number, tokenize_elsewhere);
    }
  };
  int64_t next = 0;
  for (auto entry = numbers.begin(); entry != numbers.end(); ++entry) {  // sorted by spelling
    if (entry.value() < byte_tokens) {
      require_number(entry.key(), next++);
    }
  }
  require_number("!", 0);
  next = byte_tokens;
  std::string merges;
  for (const nlohmann::json& merge : tokenizer.at("model").at("merges")) {
    const std::string line = merge.is_array() ? join(merge.get<std::vector<std::string>>(), " ")
                                              : merge.get<std::string>();
    std::string token = line;
    std::erase(token, ' ');
    require_number(token, next++);
    merges += line + '\n';
  }
  return merges;
}

Assets tokenizer_in(const std::filesystem::path& folder) {
  std::error_code unreadable;
  for (const char* name : {"spiece.model", "tokenizer.model"}) {
    if (std::filesystem::exists(folder / name, unreadable)) {
      return read_tokenizer(folder / name);
    }
  }
  const std::filesystem::path options = folder / "tokenizer_config.json";
  require_setting(read_json_object(options), "add_prefix_space", {false, nullptr}, options,
                  tokenize_elsewhere);
  const std::filesystem::path path = folder / "tokenizer.json";
  const nlohmann::json tokenizer = read_json_object(path);
  if (!tokenizer.empty()) {
    check_splitting(tokenizer, path);
  }
  if (std::filesystem::exists(folder / "merges.txt", unreadable)) {
    return read_tokenizer(folder / "merges.txt");
  }
  if (tokenizer.empty()) {
    return {};
  }
  // GCC 12 destroys a list's elements twice if a later one throws, as this call may.
  const std::string merges = merges_in(tokenizer, path);
  return {{tokenizer_kind_asset, "gpt2"}, {tokenizer_asset, merges}};
}

// A merges.txt may begin with a comment.
std::string without_version(const std::string& content) {
  return content.starts_with("#version") ? content.substr(content.find('\n') + 1) : content;
}

}  // namespace

Assets pretrained_tokenizer(const std::filesystem::path& folder, const TextRecipe& text) {
  Assets own = tokenizer_in(folder);
  if (own.empty() || text.tokenizer.empty()) {
    return own;
  }
  Assets named = read_tokenizer(text.tokenizer);
  if (without_version(named.at(tokenizer_asset)) != without_version(own.at(tokenizer_asset))) {
    refuse("--tokenizer {} is not the one that is saved beside the weights; leave it out",
           text.tokenizer);
  }
  return named;
}

}  // namespace lockstep
