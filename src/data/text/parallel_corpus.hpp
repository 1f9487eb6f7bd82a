#pragma once

#include <string>
#include <vector>

#include "data/text/token_cache.hpp"
#include "lockstep/data/dataset.hpp"
#include "lockstep/data/tokenizer.hpp"

namespace lockstep::data {

struct SentencePair {
  int64_t offset = 0;         // of its tokens in the cache's content
  int64_t source_length = 0;  // both with the end token
  int64_t target_length = 0;
  int64_t file = 0;
  int64_t line = 0;  // from 1
};

// The usable sentence pairs of all files of --data, as tokens.
struct ParallelCorpus {
  explicit ParallelCorpus(const DataRequest& request);

  // The source and then the target, each with the end token.
  Tokens tokens_of(const SentencePair& pair) const;
  std::string place(const SentencePair& pair) const;  // "a.en+a.de, line 3"

  std::vector<std::string> paths;  // source, target, source, ...; none for synthetic data
  Assets tokenizer;
  int64_t vocabulary = 0;
  TokenCache tokenized;
  std::vector<SentencePair> pairs;
  int64_t tokens = 0;       // of `pairs`
  int64_t blank_pairs = 0;  // these two are left out
  int64_t long_pairs = 0;
};

}  // namespace lockstep::data
