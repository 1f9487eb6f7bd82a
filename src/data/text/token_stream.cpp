#include "data/text/token_stream.hpp"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <utility>

#include "data/readers/readers.hpp"
#include "data/spooled_file.hpp"
#include "data/text/text_file.hpp"
#include "data/tokenizers/tokenizers.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/data/once.hpp"
#include "lockstep/formats/decode.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

constexpr int64_t scanned_run = 1 << 18;
constexpr int64_t max_scanned_runs = TokenStream::max_scanned_tokens / scanned_run;

// Learnable tokens without a file: pairs whose second follows from its random first.
class SyntheticTokens final : public Storage {
 public:
  SyntheticTokens(int64_t count, int64_t vocabulary, uint64_t key)
      : count_(count), vocabulary_(vocabulary), key_(key) {}

  int64_t size() const override { return count_ * 4; }

  void read(int64_t offset, std::span<std::byte> out) const override {
    for (int64_t at = 0; at < std::ssize(out); at += 4) {
      const int64_t place = (offset + at) / 4;
      const int64_t first = RandomSequence(key_, place / 2).below(vocabulary_);
      const auto token = static_cast<int32_t>((first + place % 2) % vocabulary_);
      std::memcpy(&out[at], &token, sizeof token);
    }
  }

 private:
  int64_t count_;
  int64_t vocabulary_;
  uint64_t key_;
};

// Just long enough for --synthetic-samples windows.
TokenFile synthetic_token_file(const DataRequest& request, int64_t vocabulary) {
  const int64_t context = request.text.context;
  const int64_t spare = request.shuffles() ? context : 1;
  if (request.recipe.synthetic_samples > max_samples) {
    refuse("--synthetic-samples is above 2^40, the most that a set may have");
  }
  const uint64_t key = random_key(request.seed, "synthetic." + synthetic_split(request));
  const int64_t count = request.recipe.synthetic_samples * context + spare;
  return {"synthetic", std::make_shared<SyntheticTokens>(count, vocabulary, key), DType::u32, 0,
          count};
}

// SentencePiece's usual normalisation turns a line break into a space.
bool loses_line_breaks(const std::string& kind, const Tokenizer& tokenizer) {
  return kind == "sentencepiece" &&
         tokenizer.decode(tokenizer.encode("a\nb")).find('\n') == std::string::npos;
}

DType narrowest_dtype(const Tokenizer& tokenizer) {
  if (tokenizer.size() <= 1 << 8) {
    return DType::u8;
  }
  return tokenizer.size() <= 1 << 16 ? DType::u16 : DType::u32;
}

// Appends the tokens of a text file to `out`. `by_line` replaces each line break with the end
// token.
void tokenize_file(const std::string& path, const std::string& encoding, const Tokenizer& tokenizer,
                   bool by_line, SpooledFile& out) {
  if (by_line && tokenizer.end_token() < 0) {
    refuse(
        "the tokenizer has neither a line break nor an end token (</s>), so the lines of {} would "
        "run together; name a --tokenizer that has one",
        path);
  }
  const int64_t token_bytes = byte_size(narrowest_dtype(tokenizer));
  // Returns the end of `text` that is left for the next chunk.
  const auto append = [&](std::string_view text, bool is_whole) {
    Tokens tokens;
    try {
      tokens = is_whole ? tokenizer.encode(text) : tokenizer.encode_prefix(text);
    } catch (const Error& error) {
      refuse("{}: {}", path, error.what());
    }
    if (by_line) {
      tokens.push_back(tokenizer.end_token());
    }
    std::vector<std::byte> bytes(tokens.size() * token_bytes);
    for (size_t i = 0; i < tokens.size(); ++i) {
      std::memcpy(&bytes[i * token_bytes], &tokens[i], token_bytes);
    }
    out.append(bytes);
    return std::string(text);
  };
  if (by_line) {
    read_each_line(path, encoding, [&](std::string_view line) { append(line, true); });
    return;
  }
  std::string rest;
  read_text_chunks(path, encoding,
                   [&](std::string_view chunk) { rest = append(rest.append(chunk), false); });
  append(rest, true);
}

// Tokenizes the files of text, or finds them in the cache. Its content is the tokens of all files,
// and then for each file the offset of its end, as int64.
std::vector<TokenFile> open_text_files(const std::vector<std::string>& paths, const Assets& assets,
                                       const DataRequest& request, TokenCache& cache) {
  const std::unique_ptr<Tokenizer> tokenizer = open_tokenizer(assets);
  const bool by_line = loses_line_breaks(assets.at(tokenizer_kind_asset), *tokenizer);
  cache = TokenCache(request, paths, assets, [&](SpooledFile& out) {
    std::vector<int64_t> ends;
    for (const std::string& path : paths) {
      tokenize_file(path, request.recipe.reading.encoding, *tokenizer, by_line, out);
      ends.push_back(out.size());
    }
    out.append(std::as_bytes(std::span(ends)));
  });
  const StoragePointer content = cache.content();
  std::vector<int64_t> ends(paths.size());
  content->read(content->size() - 8 * std::ssize(ends), std::as_writable_bytes(std::span(ends)));
  const DType dtype = narrowest_dtype(*tokenizer);
  std::vector<TokenFile> files;
  for (size_t i = 0; i < paths.size(); ++i) {
    const int64_t start = i > 0 ? ends[i - 1] : 0;
    files.push_back({paths[i], content, dtype, start, (ends[i] - start) / byte_size(dtype)});
  }
  return files;
}

std::string characters_in(const std::vector<std::string>& paths, const std::string& encoding) {
  std::vector<bool> occurs(0x110000);
  for (const std::string& path : paths) {
    read_text_chunks(path, encoding, [&](std::string_view chunk) {
      while (!chunk.empty()) {
        occurs.at(take_character(chunk)) = true;
      }
    });
  }
  std::string characters;
  for (char32_t character = 0; character < occurs.size(); ++character) {
    if (occurs[character]) {
      append_character(characters, character);
    }
  }
  return characters;
}

std::vector<std::string> token_paths(const std::string& text) {
  std::vector<std::string> paths;
  for (const Location& location : locate(text)) {
    if (!location.array.empty() || !location.targets_path.empty()) {
      refuse("gpt reads whole files of text or tokens, not {}; list them with commas", text);
    }
    paths.push_back(location.path);
  }
  return paths;
}

// The tokenizer for --tokens. Empty for token ids, whose count is known only once the files are
// open.
Assets chosen_tokenizer(const DataRequest& request, const std::vector<std::string>& paths) {
  const std::string& kind = request.text.tokens;
  const auto binary = std::ranges::find_if(paths, is_token_file);
  if (kind == "bytes") {
    return tokenizer_assets(kind, "256");
  }
  if (kind == "ids" || (kind.empty() && binary != paths.end())) {
    return {};
  }
  if (binary != paths.end()) {
    refuse("{} holds token numbers and not their characters; leave out --tokens", *binary);
  }
  const auto find_characters = [&] {
    return characters_in(paths, request.recipe.reading.encoding);
  };
  return tokenizer_assets("characters", text_once("characters", paths, find_characters));
}

}  // namespace

TokenStream::TokenStream(const DataRequest& request)
    : tokenizer_(given_tokenizer(request)), vocabulary_(max_classes) {
  const int64_t stated = request.text.vocabulary;
  const bool is_synthetic = request.recipe.is_synthetic();
  if (!is_synthetic) {
    open_files(request);
  }
  if (tokenizer_.empty()) {
    const int64_t ids = stated > 0 ? stated : (is_synthetic ? 256 : count_ids());
    tokenizer_ = tokenizer_assets("ids", std::to_string(ids));
  }
  const std::unique_ptr<Tokenizer> tokenizer = open_tokenizer(tokenizer_);
  vocabulary_ = embedding_rows(request.text, *tokenizer);
  if (is_synthetic) {
    add(synthetic_token_file(request, tokenizer->size()));
  }
}

void TokenStream::open_files(const DataRequest& request) {
  const std::vector<std::string> paths = token_paths(request.recipe.path);
  if (tokenizer_.empty()) {
    tokenizer_ = chosen_tokenizer(request, paths);
  }
  // Decimal ids are parsed alike before and after their count is known, so that the cache's key
  // stays the same. read() checks them against the vocabulary.
  const bool has_ids = tokenizer_.empty() || tokenizer_.at(tokenizer_kind_asset) == "ids";
  const Assets assets = has_ids ? tokenizer_assets("ids", std::to_string(max_classes)) : tokenizer_;
  if (assets.at(tokenizer_kind_asset) == "bytes") {
    for (const std::string& path : paths) {
      const StoragePointer bytes = open_storage(path);
      add({path, bytes, DType::u8, 0, bytes->size()});
    }
    return;
  }
  std::vector<std::string> binary_paths;
  std::vector<std::string> text_paths;
  std::ranges::partition_copy(paths, std::back_inserter(binary_paths),
                              std::back_inserter(text_paths), is_token_file);
  const std::vector<TokenFile> binaries = open_token_files(binary_paths, request);
  if (!binaries.empty()) {
    stored_dtype_ = binaries[0].dtype;
  }
  std::vector<TokenFile> texts;
  if (!text_paths.empty()) {
    texts = open_text_files(text_paths, assets, request, tokenized_);
  }
  auto binary = binaries.begin();
  auto text = texts.begin();
  for (const std::string& path : paths) {
    add(is_token_file(path) ? *binary++ : *text++);
  }
}

void TokenStream::add(TokenFile file) {
  starts_.push_back(size() + file.count);
  files_.push_back(std::move(file));
}

std::vector<std::string> TokenStream::paths() const {
  std::vector<std::string> paths(files_.size());
  std::ranges::transform(files_, paths.begin(), &TokenFile::path);
  return paths;
}

int64_t TokenStream::count_ids() const {
  const int64_t stated =
      std::ranges::max(files_, {}, &TokenFile::stated_vocabulary).stated_vocabulary;
  if (stated > 0) {
    return stated;
  }
  if (size() > max_scanned_tokens) {
    refuse("{} is too long to search for its largest token; give --vocabulary (GPT-2: 50257)",
           files_[0].path);
  }
  return std::stoll(text_once("count of ids", paths(), [&] {
    int32_t largest = 1;
    scan(0, size(), [&](std::span<const int32_t> tokens) {
      largest = std::max(largest, std::ranges::max(tokens));
    });
    return std::to_string(largest + 1);
  }));
}

size_t TokenStream::file_at(int64_t token) const {
  return std::ranges::upper_bound(starts_, token) - starts_.begin() - 1;
}

std::string TokenStream::place(int64_t token) const {
  const size_t index = file_at(token);
  return fmt::format("{}, token {}", files_.at(index).path, token - starts_[index] + 1);
}

void TokenStream::read(int64_t first, std::span<int32_t> tokens) const {
  while (!tokens.empty()) {
    const size_t index = file_at(first);
    const TokenFile& file = files_.at(index);
    const std::span<int32_t> own =
        tokens.first(std::min(std::ssize(tokens), starts_[index + 1] - first));
    const int64_t token_bytes = byte_size(file.dtype);
    std::vector<std::byte> stored(own.size() * token_bytes);
    file.bytes->read(file.offset + (first - starts_[index]) * token_bytes, stored);
    decode(file.dtype, stored.data(), own);
    const auto bad =
        std::ranges::find_if(own, [&](uint32_t token) { return token >= vocabulary_; });
    if (bad != own.end()) {
      refuse("{} is {}, but the vocabulary has {}; train with a larger --vocabulary",
             place(first + (bad - own.begin())), static_cast<uint32_t>(*bad),
             counted(vocabulary_, "token"));
    }
    first += std::ssize(own);
    tokens = tokens.subspan(own.size());
  }
}

void TokenStream::scan(int64_t first, int64_t count,
                       const std::function<void(std::span<const int32_t>)>& sink) const {
  const int64_t stride = std::max(scanned_run, ceil_div(count, max_scanned_runs));
  for (int64_t at = 0; at < count; at += stride) {
    Tokens tokens(std::min(scanned_run, count - at));
    read(first + at, tokens);
    sink(tokens);
  }
}

}  // namespace lockstep::data
