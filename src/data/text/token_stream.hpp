#pragma once

#include <functional>

#include "data/array.hpp"
#include "lockstep/data/dataset.hpp"
#include "lockstep/data/tokenizer.hpp"

namespace lockstep::data {

// One file's tokens, as little-endian integers.
struct TokenFile {
  std::string path;
  StoragePointer bytes;
  DType dtype = DType::u8;  // u8, u16 or u32
  int64_t header_bytes = 0;
  int64_t stated_vocabulary = 0;  // 0 if the format names none
  int64_t legacy_lines = 0;
};

// The tokens of all files of --data, end to end. They stay on the disk or in a SpooledFile.
class TokenStream {
 public:
  explicit TokenStream(const DataRequest& request);

  int64_t size() const { return starts_.back(); }
  int64_t vocabulary() const { return vocabulary_; }
  const Assets& tokenizer() const { return tokenizer_; }
  int64_t legacy_lines() const {
    return legacy_lines_;
  }  // not valid UTF-8, and read as Windows-1252

  // Refuses a token outside the vocabulary.
  void read(int64_t first, std::span<int32_t> tokens) const;
  std::string place(int64_t token) const;  // "a.bin, token 3"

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
  int64_t legacy_lines_ = 0;
};

}  // namespace lockstep::data
