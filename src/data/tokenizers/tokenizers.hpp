#pragma once

#include "lockstep/data/dataset.hpp"
#include "lockstep/data/tokenizer.hpp"

// The kinds of tokenizer, and what their assets hold:
//   characters      each character of the training text once, in the order of code points
//   bytes, ids      the count of tokens, in decimal
//   gpt2            the text of merges.txt
//   sentencepiece   the model file

namespace lockstep::data {

Assets tokenizer_assets(std::string kind, std::string content);

// The tokenizer that the run began with, or else that of --tokenizer; empty if there is neither.
Assets given_tokenizer(const DataRequest& request);

// The rows of the embedding table: the tokenizer's size, or a larger --vocabulary.
int64_t embedding_rows(const TextRecipe& text, const Tokenizer& tokenizer);

// gpt2.cpp
std::unique_ptr<Tokenizer> gpt2_tokenizer(const std::string& merges);
// Refuses a vocab.json that numbers the tokens of `merges` by another rule.
void check_gpt2_vocabulary(const std::string& merges, const std::string& vocabulary_path);

// sentencepiece.cpp
bool is_sentencepiece_model(const std::string& bytes);
std::unique_ptr<Tokenizer> sentencepiece_tokenizer(const std::string& model);
// A byte-pair model of at most `vocabulary` pieces: a pure function of the arguments.
std::string train_sentencepiece(const std::vector<std::string>& sentences, int64_t vocabulary);

}  // namespace lockstep::data
