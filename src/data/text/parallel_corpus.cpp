#include "data/text/parallel_corpus.hpp"

#include <algorithm>

#include "data/locations.hpp"
#include "data/text/text_file.hpp"
#include "data/tokenizers/tokenizers.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::data {
namespace {

struct ParallelLines {
  std::string name;
  std::vector<std::string> sources;
  std::vector<std::string> targets;
  int64_t legacy_lines = 0;
};

// Returns the number of lines that were read as Windows-1252.
int64_t read_sentences(const std::string& path, std::vector<std::string>& lines) {
  return read_each_line(path,
                        [&](std::string_view line) { lines.push_back(plain_sentence(line)); });
}

ParallelLines read_parallel_lines(const Location& location) {
  if (location.targets_path.empty()) {
    refuse(
        "transformer needs two files that exist, as in --data train.en+train.de, but was given {}",
        location.path);
  }
  ParallelLines lines = {location.path + "+" + location.targets_path};
  lines.legacy_lines += read_sentences(location.path, lines.sources);
  lines.legacy_lines += read_sentences(location.targets_path, lines.targets);
  // One file may end in extra blank lines, which misalign no pair.
  const size_t common = std::min(lines.sources.size(), lines.targets.size());
  for (const std::vector<std::string>* side : {&lines.sources, &lines.targets}) {
    if (!std::ranges::all_of(std::span(*side).subspan(common), &std::string::empty)) {
      refuse("{} has {}, but {} has {}; each line needs its translation on the same line",
             location.path, counted(std::ssize(lines.sources), "line"), location.targets_path,
             count_text(std::ssize(lines.targets)));
    }
  }
  lines.sources.resize(common);
  lines.targets.resize(common);
  return lines;
}

// A learnable task without a file: the same words backwards, in capitals.
ParallelLines synthetic_parallel_lines(const DataRequest& request) {
  if (request.recipe.synthetic_samples > 1 << 24) {
    refuse("--synthetic-samples is above 2^24, the most for parallel text");
  }
  const bool is_training = request.use == DataUse::training;
  const uint64_t key =
      random_key(request.seed, is_training ? "synthetic.training" : "synthetic.held-out");
  ParallelLines lines = {"synthetic"};
  for (int64_t line = 0; line < request.recipe.synthetic_samples; ++line) {
    RandomSequence random(key, line);
    std::vector<std::string> source(1 + random.below(12));
    std::vector<std::string> target(source.size());
    for (size_t i = 0; i < source.size(); ++i) {
      const int64_t letter = random.below(26);
      source[i] = static_cast<char>('a' + letter);
      target[target.size() - 1 - i] = static_cast<char>('A' + letter);
    }
    lines.sources.push_back(join(source, " "));
    lines.targets.push_back(join(target, " "));
  }
  return lines;
}

// Trains one vocabulary on both sides of the complete pairs, or of 2^19 evenly spaced ones.
Assets joint_tokenizer(const std::vector<ParallelLines>& files, const DataRequest& request) {
  constexpr int64_t default_vocabulary = 8000;
  int64_t lines = 0;
  for (const ParallelLines& file : files) {
    lines += std::ssize(file.sources);
  }
  const int64_t stride = ceil_div(lines, 1 << 19);
  std::vector<std::string> sentences;
  int64_t seen = 0;
  for (const ParallelLines& file : files) {
    for (size_t i = 0; i < file.sources.size(); ++i) {
      if (!file.sources[i].empty() && !file.targets[i].empty() && seen++ % stride == 0) {
        sentences.push_back(file.sources[i]);
        sentences.push_back(file.targets[i]);
      }
    }
  }
  if (sentences.empty()) {
    refuse("{} has no line with text on both sides", request.recipe.path);
  }
  const int64_t stated = request.text.vocabulary;
  return tokenizer_assets("sentencepiece",
                          train_sentencepiece(sentences, stated > 0 ? stated : default_vocabulary));
}

std::vector<ParallelLines> read_parallel_files(const DataRequest& request) {
  if (request.recipe.is_synthetic()) {
    return {synthetic_parallel_lines(request)};
  }
  std::vector<ParallelLines> files;
  Location previous;
  for (const Location& location : locate(request.recipe.path)) {
    // With a glob pattern, all its files would share one translation. Listing the same pair twice
    // is allowed, as a way to weight it.
    if (!files.empty() && location.targets_path == previous.targets_path &&
        location.path != previous.path) {
      refuse("{} is the translation of two files; list the pairs, as in a.en+a.de,b.en+b.de",
             location.targets_path);
    }
    files.push_back(read_parallel_lines(location));
    previous = location;
  }
  return files;
}

}  // namespace

ParallelCorpus::ParallelCorpus(const DataRequest& request) : tokenizer(given_tokenizer(request)) {
  const std::vector<ParallelLines> texts = read_parallel_files(request);
  if (tokenizer.empty()) {
    tokenizer = joint_tokenizer(texts, request);
  }
  const std::unique_ptr<Tokenizer> encoder = open_tokenizer(tokenizer);
  if (tokenizer.at(tokenizer_kind_asset) != "sentencepiece" || encoder->end_token() < 0) {
    refuse("transformer needs a SentencePiece model with an end token (</s>) as its --tokenizer");
  }
  vocabulary = embedding_rows(request.text, *encoder);

  for (const ParallelLines& text : texts) {
    for (int64_t i = 0; i < std::ssize(text.sources); ++i) {
      const Tokens source = encoder->encode(text.sources[i]);
      const Tokens target = encoder->encode(text.targets[i]);
      if (source.empty() || target.empty()) {
        ++blank_pairs;
      } else if (std::max(std::ssize(source), std::ssize(target)) >= request.text.context) {
        ++long_pairs;
      } else {
        pairs.push_back({std::ssize(tokens), std::ssize(source) + 1, std::ssize(target) + 1,
                         std::ssize(files), i + 1});
        for (const Tokens* side : {&source, &target}) {
          tokens.insert(tokens.end(), side->begin(), side->end());
          tokens.push_back(encoder->end_token());
        }
      }
    }
    files.push_back(text.name);
    legacy_lines += text.legacy_lines;
  }
  if (pairs.empty()) {
    refuse("{} has no usable pair: {} with a blank side, and {} longer than --context {}",
           request.recipe.path, blank_pairs, long_pairs, request.text.context);
  }
}

std::string ParallelCorpus::place(const SentencePair& pair) const {
  return fmt::format("{}, line {}", files[pair.file], pair.line);
}

}  // namespace lockstep::data
