#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lockstep/core/assets.hpp"

namespace lockstep {

using Tokens = std::vector<int32_t>;

// Turns UTF-8 text into tokens and back. All methods may be called from several threads at once.
class Tokenizer {
 public:
  virtual ~Tokenizer() = default;

  virtual int64_t size() const = 0;
  // Refuses text that has no token. The caller adds the file's name to the message.
  virtual Tokens encode(std::string_view text) const = 0;
  // For a text that arrives in chunks. Encodes and removes the part of `text` whose tokens do not
  // depend on what follows; the caller puts the rest before the next chunk.
  virtual Tokens encode_prefix(std::string_view& text) const {
    return encode(std::exchange(text, {}));
  }
  // The tokens must be below size(). The result need not be valid UTF-8.
  virtual std::string decode(std::span<const int32_t> tokens) const = 0;
  // The token that ends a sentence or a document; -1 if there is none.
  virtual int32_t end_token() const { return -1; }
};

// A run stores its tokenizer as two assets: the kind, and the vocabulary or model.
inline const std::string tokenizer_kind_asset = "tokenizer-kind";
inline const std::string tokenizer_asset = "tokenizer";

std::unique_ptr<Tokenizer> open_tokenizer(const Assets& assets);

// The assets for a SentencePiece model, or for GPT-2's merges.txt or its folder.
Assets read_tokenizer(const std::string& path);

struct TextLine {
  std::string text;   // UTF-8, without the line's end
  std::string place;  // "a.txt, line 3"
};

// Every line of the files that a value of --data names; for SOURCE+TARGET, of SOURCE only.
std::vector<TextLine> read_input_lines(const std::string& data, const std::string& encoding);

// Replaces control characters with spaces, and strips whitespace from both ends.
std::string plain_sentence(std::string_view line);

}  // namespace lockstep
