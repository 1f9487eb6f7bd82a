#include <sentencepiece_processor.h>
#include <sentencepiece_trainer.h>

#include <set>
#include <unordered_map>

#include "data/tokenizers/tokenizers.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

class SentencePieceTokenizer final : public Tokenizer {
 public:
  explicit SentencePieceTokenizer(const std::string& model) {
    sentencepiece::util::Status status;
    try {
      status = processor_.LoadFromSerializedProto(model);
    } catch (const std::exception& error) {  // its trie throws on some damaged vocabularies
      refuse("SentencePiece says: {}", error.what());
    }
    check(status);
  }

  int64_t size() const override { return processor_.GetPieceSize(); }
  int32_t end_token() const override { return processor_.eos_id(); }

  Tokens encode(std::string_view text) const override {
    Tokens tokens;
    check(processor_.Encode(text, &tokens));
    return tokens;
  }

  std::string decode(std::span<const int32_t> tokens) const override {
    std::string text;
    check(processor_.Decode(Tokens(tokens.begin(), tokens.end()), &text));
    return text;
  }

 private:
  static void check(const sentencepiece::util::Status& status) {
    if (!status.ok()) {
      refuse("SentencePiece says: {}", status.ToString());
    }
  }

  sentencepiece::SentencePieceProcessor processor_;
};

// The trainer skips a sentence of more than 4,192 bytes, so longer ones are split.
size_t trainable_length(std::string_view text) {
  constexpr size_t max_bytes = 4192;
  if (text.size() <= max_bytes) {
    return text.size();
  }
  if (const size_t blank = text.rfind(' ', max_bytes); blank != text.npos && blank > 0) {
    return blank;
  }
  size_t length = max_bytes;
  while (is_continuation_byte(text[length])) {
    --length;
  }
  return length;
}

class SentenceList final : public sentencepiece::SentenceIterator {
 public:
  explicit SentenceList(const std::vector<std::string>& sentences) : sentences_(sentences) {
    Next();
  }

  bool done() const override { return part_.empty(); }
  const std::string& value() const override { return part_; }
  sentencepiece::util::Status status() const override { return {}; }

  void Next() override {
    while (rest_.empty() && next_ < sentences_.size()) {
      rest_ = sentences_[next_++];
    }
    part_ = rest_.substr(0, trainable_length(rest_));
    rest_.remove_prefix(part_.size());
  }

 private:
  const std::vector<std::string>& sentences_;
  size_t next_ = 0;
  std::string_view rest_;
  std::string part_;
};

// One token for each character and the space, plus the unknown token and the end token.
int64_t min_vocabulary(const std::vector<std::string>& sentences) {
  std::set<char32_t> characters = {U' '};
  for (std::string_view sentence : sentences) {
    while (!sentence.empty()) {
      characters.insert(take_character(sentence));
    }
  }
  return std::ssize(characters) + 2;
}

}  // namespace

bool is_sentencepiece_model(const std::string& bytes) {
  return sentencepiece::SentencePieceProcessor().LoadFromSerializedProto(bytes).ok();
}

std::unique_ptr<Tokenizer> sentencepiece_tokenizer(const std::string& model) {
  return std::make_unique<SentencePieceTokenizer>(model);
}

// Deterministic: BPE counts in integers, there is one thread, and no sentences are sampled.
std::string train_sentencepiece(const std::vector<std::string>& sentences, int64_t vocabulary) {
  const std::unordered_map<std::string, std::string> options = {
      {"model_type", "bpe"},
      {"vocab_size", std::to_string(vocabulary)},
      {"hard_vocab_limit", "false"},
      {"character_coverage", "1"},
      {"normalization_rule_name", "nmt_nfkc"},
      {"bos_id", "-1"},
      {"eos_id", "1"},
      {"num_threads", "1"},
      {"minloglevel", "2"}};
  SentenceList list(sentences);
  std::string model;
  const auto status = sentencepiece::SentencePieceTrainer::Train(options, &list, &model);
  if (status.ok()) {
    return model;
  }
  if (const int64_t least = min_vocabulary(sentences); least > vocabulary) {
    refuse("--vocabulary is {}, but the text's characters alone need {}; raise it", vocabulary,
           least);
  }
  refuse("SentencePiece cannot learn a vocabulary from the text: {}", status.ToString());
}

}  // namespace lockstep::data
