#pragma once

#include "lockstep/data/dataset.hpp"
#include "lockstep/data/tokenizer.hpp"

namespace lockstep::data {

struct SentencePair {
  int64_t first = 0;          // in ParallelCorpus::tokens, where the target follows the source
  int64_t source_length = 0;  // both with the end token
  int64_t target_length = 0;
  int64_t file = 0;
  int64_t line = 0;  // from 1
};

// The usable pairs of all files of --data, as tokens in memory.
struct ParallelCorpus {
  explicit ParallelCorpus(const DataRequest& request);

  std::string place(const SentencePair& pair) const;  // "train.en+train.de, line 3"

  std::vector<std::string> files;
  Assets tokenizer;
  int64_t vocabulary = 0;
  Tokens tokens;
  std::vector<SentencePair> pairs;
  int64_t blank_pairs = 0;  // these two are left out
  int64_t long_pairs = 0;
  int64_t legacy_lines = 0;  // not valid UTF-8, and read as Windows-1252
};

}  // namespace lockstep::data
