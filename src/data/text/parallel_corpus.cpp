#include "data/text/parallel_corpus.hpp"

#include <algorithm>

#include "data/readers/readers.hpp"
#include "data/text/text_file.hpp"
#include "data/tokenizers/tokenizers.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/random.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/data/once.hpp"
#include "lockstep/formats/encoding.hpp"

namespace lockstep::data {
namespace {

struct ParallelLines {
  std::vector<std::string> sources;
  std::vector<std::string> targets;
};

ParallelLines read_parallel_lines(const std::string& source_path, const std::string& target_path,
                                  const std::string& encoding) {
  ParallelLines lines;
  const auto read = [&](const std::string& path, std::vector<std::string>& side) {
    read_each_line(path, encoding, [&](auto line) { side.push_back(plain_sentence(line)); });
  };
  read(source_path, lines.sources);
  read(target_path, lines.targets);
  // One file may end in extra blank lines, which misalign no pair.
  const size_t common = std::min(lines.sources.size(), lines.targets.size());
  for (const std::vector<std::string>* side : {&lines.sources, &lines.targets}) {
    if (!std::ranges::all_of(std::span(*side).subspan(common), &std::string::empty)) {
      refuse("{} has {}, but {} has {}; each line needs its translation on the same line",
             source_path, counted(std::ssize(lines.sources), "line"), target_path,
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
  const uint64_t key = random_key(request.seed, "synthetic." + synthetic_split(request));
  ParallelLines lines;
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

// Marks the characters of `text` in `is_seen`, and returns whether any was new.
bool mark_characters(std::string_view text, std::vector<bool>& is_seen) {
  bool has_new = false;
  while (!text.empty()) {
    const char32_t character = take_character(text);
    has_new = has_new || !is_seen[character];
    is_seen[character] = true;
  }
  return has_new;
}

// Trains one vocabulary on both sides of the complete pairs. Of a large corpus it takes 2^19 evenly
// spaced pairs, and the first pair with each character, so that none becomes the unknown token.
Assets joint_tokenizer(const std::vector<ParallelLines>& files, const DataRequest& request) {
  constexpr int64_t default_vocabulary = 8000;
  int64_t lines = 0;
  for (const ParallelLines& file : files) {
    lines += std::ssize(file.sources);
  }
  const int64_t stride = ceil_div(lines, 1 << 19);
  std::vector<std::string> sentences;
  int64_t seen = 0;
  std::vector<bool> is_seen(0x110000);
  for (const ParallelLines& file : files) {
    for (size_t i = 0; i < file.sources.size(); ++i) {
      if (file.sources[i].empty() || file.targets[i].empty()) {
        continue;
      }
      const bool has_new = mark_characters(file.sources[i] + file.targets[i], is_seen);
      if (seen++ % stride == 0 || has_new) {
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

std::vector<std::string> parallel_paths(const std::string& data) {
  std::vector<std::string> paths;
  Location previous;
  for (const Location& location : locate(data)) {
    if (location.targets_path.empty()) {
      refuse(
          "transformer needs two files that exist, as in --data train.en+train.de, but was given "
          "{}",
          location.path);
    }
    // With a glob pattern, all its files would share one translation. Listing the same pair twice
    // is allowed, as a way to weight it.
    if (location.targets_path == previous.targets_path && location.path != previous.path) {
      refuse("{} is the translation of two files; list the pairs, as in a.en+a.de,b.en+b.de",
             location.targets_path);
    }
    paths.insert(paths.end(), {location.path, location.targets_path});
    previous = location;
  }
  return paths;
}

std::vector<ParallelLines> read_parallel_files(const std::vector<std::string>& paths,
                                               const DataRequest& request) {
  if (request.recipe.is_synthetic()) {
    return {synthetic_parallel_lines(request)};
  }
  std::vector<ParallelLines> files;
  for (size_t i = 0; i < paths.size(); i += 2) {
    files.push_back(read_parallel_lines(paths[i], paths[i + 1], request.recipe.reading.encoding));
  }
  return files;
}

// In the cache, each line is this header, and then its source's and its target's tokens.
struct PairHeader {
  int32_t file = 0;
  int32_t source_length = 0;  // both with the end token
  int32_t target_length = 0;
};

void tokenize_pairs(const std::vector<ParallelLines>& texts, const Tokenizer& tokenizer,
                    SpooledFile& out) {
  for (int32_t file = 0; file < std::ssize(texts); ++file) {
    for (size_t i = 0; i < texts[file].sources.size(); ++i) {
      Tokens source = tokenizer.encode(texts[file].sources[i]);
      Tokens target = tokenizer.encode(texts[file].targets[i]);
      source.push_back(tokenizer.end_token());
      target.push_back(tokenizer.end_token());
      const PairHeader header = {file, static_cast<int32_t>(source.size()),
                                 static_cast<int32_t>(target.size())};
      out.append(std::as_bytes(std::span(&header, 1)));
      out.append(std::as_bytes(std::span(source)));
      out.append(std::as_bytes(std::span(target)));
    }
  }
}

// Fills in the corpus's pairs and counts. `max_length` is 0 for no limit.
void select_pairs(ParallelCorpus& corpus, int64_t max_length) {
  const StoragePointer content = corpus.tokenized.content();
  SentencePair pair;
  for (int64_t at = 0; at < content->size();) {
    PairHeader header;
    content->read(at, std::as_writable_bytes(std::span(&header, 1)));
    pair = {at + int64_t{sizeof header}, header.source_length, header.target_length, header.file,
            header.file == pair.file ? pair.line + 1 : 1};
    const int64_t length = pair.source_length + pair.target_length;
    at = pair.offset + length * int64_t{sizeof(int32_t)};
    if (pair.source_length == 1 || pair.target_length == 1) {
      ++corpus.blank_pairs;
    } else if (max_length > 0 && std::max(pair.source_length, pair.target_length) > max_length) {
      ++corpus.long_pairs;
    } else {
      corpus.pairs.push_back(pair);
      corpus.tokens += length;
    }
  }
}

}  // namespace

ParallelCorpus::ParallelCorpus(const DataRequest& request) : tokenizer(given_tokenizer(request)) {
  if (!request.recipe.is_synthetic()) {
    paths = parallel_paths(request.recipe.path);
  }
  if (tokenizer.empty()) {
    const auto learn = [&] {
      return joint_tokenizer(read_parallel_files(paths, request), request).at(tokenizer_asset);
    };
    tokenizer = tokenizer_assets("sentencepiece", text_once("tokenizer", paths, learn));
  }
  const std::unique_ptr<Tokenizer> encoder = open_tokenizer(tokenizer);
  if (tokenizer.at(tokenizer_kind_asset) != "sentencepiece" || encoder->end_token() < 0) {
    refuse("transformer needs a SentencePiece model with an end token (</s>) as its --tokenizer");
  }
  vocabulary = embedding_rows(request.text, *encoder);
  tokenized = TokenCache(request, paths, tokenizer, [&](SpooledFile& out) {
    tokenize_pairs(read_parallel_files(paths, request), *encoder, out);
  });
  // A score is of the whole set, so only training leaves long pairs out.
  select_pairs(*this, request.use == DataUse::training ? request.text.context : 0);
  if (pairs.empty() && long_pairs == 0) {
    refuse("{} has no line with text on both sides", request.recipe.path);
  }
  if (pairs.empty()) {
    refuse("{} has no usable pair: {} with a blank side, and {} longer than --context {}",
           request.recipe.path, blank_pairs, long_pairs, request.text.context);
  }
}

Tokens ParallelCorpus::tokens_of(const SentencePair& pair) const {
  Tokens both(pair.source_length + pair.target_length);
  tokenized.content()->read(pair.offset, std::as_writable_bytes(std::span(both)));
  return both;
}

std::string ParallelCorpus::place(const SentencePair& pair) const {
  const std::string name =
      paths.empty() ? "synthetic" : paths[2 * pair.file] + "+" + paths[2 * pair.file + 1];
  return fmt::format("{}, line {}", name, pair.line);
}

}  // namespace lockstep::data
