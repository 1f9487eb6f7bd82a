// GPT-2's byte-pair encoding. Its merges.txt is enough, because the tokens are numbered by rule:
// the 256 bytes, then one for each merge, then the end of a text.

#include <array>
#include <functional>
#include <nlohmann/json.hpp>
#include <queue>
#include <unordered_map>
#include <utility>

#include "data/tokenizers/gpt2_words.hpp"
#include "data/tokenizers/tokenizers.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"
#include "lockstep/formats/input_file.hpp"

namespace lockstep::data {
namespace {

constexpr std::string_view end_of_text = "<|endoftext|>";

// Far above any real word. Merging takes about 40 bytes of memory for each byte of a word.
constexpr int64_t max_word_bytes = 16 << 20;

class Gpt2Tokenizer final : public Tokenizer {
 public:
  explicit Gpt2Tokenizer(const std::string& merges) {
    std::unordered_map<std::string, int32_t> by_spelling = add_bytes();
    int64_t number = 0;
    for (const std::string& line : split(merges, '\n')) {
      if ((++number == 1 && line.starts_with("#version")) || line.empty()) {
        continue;
      }
      const std::vector<std::string> pair = split(line, ' ');
      if (pair.size() != 2 || !by_spelling.contains(pair[0]) || !by_spelling.contains(pair[1])) {
        refuse("line {} is {}, not two earlier tokens", number, excerpt(line));
      }
      const int32_t left = by_spelling[pair[0]];
      const int32_t right = by_spelling[pair[1]];
      merged_.emplace(pair_key(left, right), pieces_.size());
      by_spelling.emplace(pair[0] + pair[1], pieces_.size());
      spellings_.push_back(pair[0] + pair[1]);
      pieces_.push_back(pieces_[left] + pieces_[right]);
    }
    if (merged_.empty()) {
      refuse("it lists no merge");
    }
    pieces_.emplace_back(end_of_text);
    spellings_.emplace_back(end_of_text);
  }

  const std::vector<std::string>& spellings() const { return spellings_; }
  int64_t size() const override { return std::ssize(pieces_); }
  int32_t end_token() const override { return static_cast<int32_t>(size() - 1); }

  Tokens encode(std::string_view text) const override { return take_tokens(text, 0); }

  // Where a word ends depends on the next two characters, either of which may begin an end token.
  Tokens encode_prefix(std::string_view& text) const override {
    return take_tokens(text, 8 + end_of_text.size());
  }

  std::string decode(std::span<const int32_t> tokens) const override {
    std::string text;
    for (const int32_t token : tokens) {
      text += pieces_.at(token);
    }
    return text;
  }

 private:
  static int64_t pair_key(int64_t left, int64_t right) { return left << 32 | right; }

  // Encodes and removes words from the front of `text`, as long as `margin` bytes follow them.
  Tokens take_tokens(std::string_view& text, size_t margin) const {
    if (const size_t valid = utf8_length(text); valid < text.size()) {
      refuse("{} is not valid UTF-8", excerpt(text.substr(valid)));
    }
    Gpt2Words words;
    Tokens tokens;
    while (!text.empty()) {
      for (auto document = text.substr(0, text.find(end_of_text)); !document.empty();) {
        const std::string_view word = words.first(document);
        if (std::ssize(word) > max_word_bytes) {
          refuse("the word {} is longer than {}", excerpt(word), bytes_text(max_word_bytes));
        }
        if (text.size() - word.size() < margin) {
          return tokens;
        }
        append_word(word, tokens);
        document.remove_prefix(word.size());
        text.remove_prefix(word.size());
      }
      if (!text.empty()) {
        tokens.push_back(end_token());
        text.remove_prefix(end_of_text.size());
      }
    }
    return tokens;
  }

  // GPT-2's bytes_to_unicode: printable bytes come first and are spelled as themselves, and the
  // others as the code points from U+0100 on.
  std::unordered_map<std::string, int32_t> add_bytes() {
    std::unordered_map<std::string, int32_t> by_spelling;
    char32_t stand_in = 0x100;
    for (const bool visible : {true, false}) {
      for (char32_t byte = 0; byte < 256; ++byte) {
        if (visible == ((byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD))) {
          std::string spelling;
          append_character(spelling, visible ? byte : stand_in++);
          byte_tokens_[byte] = static_cast<int32_t>(pieces_.size());
          by_spelling[spelling] = byte_tokens_[byte];
          spellings_.push_back(spelling);
          pieces_.emplace_back(1, static_cast<char>(byte));
        }
      }
    }
    return by_spelling;
  }

  // Applies the lowest-ranked merge first, and of equal ones the leftmost. The priority queue keeps
  // long words fast.
  void append_word(std::string_view word, Tokens& tokens) const {
    struct Symbol {
      int32_t token;  // -1 once it is merged away
      int64_t previous;
      int64_t next;
    };
    const int64_t end = std::ssize(word);
    std::vector<Symbol> symbols(end);
    for (int64_t i = 0; i < end; ++i) {
      symbols[i] = {byte_tokens_[static_cast<unsigned char>(word[i])], i - 1, i + 1};
    }
    const auto merge_at = [&](int64_t i) {
      if (i < 0 || symbols[i].token < 0 || symbols[i].next == end) {
        return -1;
      }
      const auto found = merged_.find(pair_key(symbols[i].token, symbols[symbols[i].next].token));
      return found == merged_.end() ? -1 : found->second;
    };
    using Merge = std::pair<int32_t, int64_t>;  // the new token, and its index in `symbols`
    std::priority_queue<Merge, std::vector<Merge>, std::greater<>> queue;
    const auto offer = [&](int64_t i) {
      if (const int32_t token = merge_at(i); token >= 0) {
        queue.emplace(token, i);
      }
    };
    for (int64_t i = 0; i < end; ++i) {
      offer(i);
    }
    while (!queue.empty()) {
      const auto [token, i] = queue.top();
      queue.pop();
      if (merge_at(i) != token) {
        continue;
      }
      Symbol& right = symbols[symbols[i].next];
      symbols[i] = {token, symbols[i].previous, right.next};
      right.token = -1;
      if (right.next != end) {
        symbols[right.next].previous = i;
      }
      offer(symbols[i].previous);
      offer(i);
    }
    for (int64_t i = 0; i < end; i = symbols[i].next) {
      tokens.push_back(symbols[i].token);
    }
  }

  std::vector<std::string> pieces_;     // each token's bytes
  std::vector<std::string> spellings_;  // and its name in merges.txt and vocab.json
  std::array<int32_t, 256> byte_tokens_ = {};
  std::unordered_map<int64_t, int32_t> merged_;
};

}  // namespace

std::unique_ptr<Tokenizer> gpt2_tokenizer(const std::string& merges) {
  return std::make_unique<Gpt2Tokenizer>(merges);
}

// Tokens that the file adds after the end token do no harm.
void check_gpt2_vocabulary(const std::string& merges, const std::string& vocabulary_path) {
  const InputFile file(vocabulary_path);
  const auto numbers = nlohmann::json::parse(file.text(0, file.size()), nullptr, false);
  if (!numbers.is_object()) {
    refuse("{} is no JSON object of tokens and their numbers; fetch it again", vocabulary_path);
  }
  const Gpt2Tokenizer tokenizer(merges);
  // Some files leave the end token to added_tokens.json.
  const bool lacks_end =
      std::ssize(numbers) == tokenizer.end_token() && !numbers.contains(std::string(end_of_text));
  for (int64_t token = 0; token < tokenizer.size() - (lacks_end ? 1 : 0); ++token) {
    const std::string& spelling = tokenizer.spellings()[token];
    const auto stated = numbers.find(spelling);
    const bool has_number = stated != numbers.end() && stated->is_number_integer();
    if (!has_number || stated->get<int64_t>() != token) {
      refuse(
          "{} gives {} {}, but GPT-2's rule gives it {}, and no other numbering is supported. "
          "Tokenise the text elsewhere and train on the numbers, or for new weights name a copy of "
          "merges.txt in another folder",
          vocabulary_path, excerpt(spelling),
          has_number ? "the number " + stated->dump() : "no number", token);
    }
  }
}

}  // namespace lockstep::data
