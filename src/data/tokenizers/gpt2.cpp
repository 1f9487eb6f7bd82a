// GPT-2's byte-pair encoding. Its merges.txt is enough, because the tokens are numbered by rule:
// the 256 bytes, then one for each merge, then the end of a text.

#include <array>
#include <clocale>
#include <cwctype>
#include <functional>
#include <nlohmann/json.hpp>
#include <queue>
#include <unordered_map>
#include <utility>

#include "data/tokenizers/tokenizers.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/formats/encoding.hpp"
#include "lockstep/formats/input_file.hpp"

namespace lockstep::data {
namespace {

constexpr std::string_view end_of_text = "<|endoftext|>";

enum class CharacterClass { letter, number, blank, other };

CharacterClass class_of(char32_t character) {
  static const locale_t unicode = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  if (unicode == nullptr) {
    refuse("GPT-2's tokenizer needs the locale C.UTF-8, which this system lacks; use .bin files");
  }
  // The C library classifies these as punctuation.
  constexpr std::u32string_view other_numbers = U"²³¹¼½¾";
  constexpr std::u32string_view other_blanks = U"\x85\u00A0\u2007\u202F";
  if (iswdigit_l(character, unicode) != 0 || other_numbers.find(character) != other_numbers.npos) {
    return CharacterClass::number;
  }
  if (iswspace_l(character, unicode) != 0 || other_blanks.find(character) != other_blanks.npos) {
    return CharacterClass::blank;
  }
  return iswalpha_l(character, unicode) != 0 ? CharacterClass::letter : CharacterClass::other;
}

// GPT-2's pre-tokenizer. Merges stay within a word: a contraction, or a run of one character class
// with the space before it. A run of whitespace leaves its last character to the next word.
size_t word_length(std::string_view text) {
  for (const std::string_view ending : {"'s", "'t", "'re", "'ve", "'m", "'ll", "'d"}) {
    if (text.starts_with(ending)) {
      return ending.size();
    }
  }
  std::string_view rest = text.substr(text[0] == ' ' && text.size() > 1 ? 1 : 0);
  size_t last_start = text.size() - rest.size();
  const CharacterClass kind = class_of(take_character(rest));
  for (std::string_view ahead = rest; !ahead.empty() && class_of(take_character(ahead)) == kind;) {
    last_start = text.size() - rest.size();
    rest = ahead;
  }
  const bool leaves_last = kind == CharacterClass::blank && !rest.empty() && last_start > 0;
  return leaves_last ? last_start : text.size() - rest.size();
}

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

  Tokens encode(std::string_view text) const override {
    Tokens tokens;
    while (!text.empty()) {
      std::string_view document = text.substr(0, text.find(end_of_text));
      text.remove_prefix(document.size());
      while (!document.empty()) {
        const size_t length = word_length(document);
        append_word(document.substr(0, length), tokens);
        document.remove_prefix(length);
      }
      if (!text.empty()) {
        tokens.push_back(end_token());
        text.remove_prefix(end_of_text.size());
      }
    }
    return tokens;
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
