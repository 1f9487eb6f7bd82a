#pragma once

#include <functional>

#include "data/text/token_cache.hpp"
#include "data/text/token_file.hpp"
#include "lockstep/data/dataset.hpp"
#include "lockstep/data/tokenizer.hpp"

namespace lockstep::data {

// The tokens of all files of --data, end to end. They stay on the disk or in a SpooledFile.
class TokenStream {
 public:
  explicit TokenStream(const DataRequest& request);

  int64_t size() const { return starts_.back(); }
  int64_t vocabulary() const { return vocabulary_; }
  const Assets& tokenizer() const { return tokenizer_; }
  std::vector<std::string> paths() const;
  // The width of the first file of token numbers; i32 if there is none.
  DType stored_dtype() const { return stored_dtype_; }
  void write_cache() const { tokenized_.write(); }

  // Refuses a token outside the vocabulary.
  void read(int64_t first, std::span<int32_t> tokens) const;
  std::string place(int64_t token) const;  // "a.bin, token 3"

  static constexpr int64_t max_scanned_tokens = 1 << 26;

  // Passes the tokens [first, first + count) to `sink` in runs; of more than 2^26, an even sample.
  void scan(int64_t first, int64_t count,
            const std::function<void(std::span<const int32_t>)>& sink) const;

 private:
  void open_files(const DataRequest& request);
  void add(TokenFile file);
  size_t file_at(int64_t token) const;
  int64_t count_ids() const;

  std::vector<TokenFile> files_;
  std::vector<int64_t> starts_ = {0};
  Assets tokenizer_;
  int64_t vocabulary_;
  DType stored_dtype_ = DType::i32;
  TokenCache tokenized_;  // of the files of text
};

}  // namespace lockstep::data
