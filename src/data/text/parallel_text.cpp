// transformer's data. The batch and the grain count tokens: each bucket of sentence pairs counts as
// one full grain of tokens, so the trainer divides batches as it does for any samples.

#include <algorithm>

#include "data/dataset_kinds.hpp"
#include "data/readers/readers.hpp"
#include "data/text/length_buckets.hpp"
#include "data/text/text_file.hpp"
#include "data/tokenizers/tokenizers.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/hash.hpp"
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

ParallelLines read_parallel_lines(const Location& location) {
  if (location.targets_path.empty()) {
    refuse(
        "transformer needs two files that exist, as in --data train.en+train.de, but was given {}",
        location.path);
  }
  ParallelLines lines = {location.path + "+" + location.targets_path};
  const auto read = [&](const std::string& path, std::vector<std::string>& side) {
    lines.legacy_lines +=
        read_each_line(path, [&](auto line) { side.push_back(plain_sentence(line)); });
  };
  read(location.path, lines.sources);
  read(location.targets_path, lines.targets);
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
  const uint64_t key = random_key(request.seed, "synthetic." + synthetic_split(request));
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

  std::string place(const SentencePair& pair) const {
    return fmt::format("{}, line {}", files[pair.file], pair.line);
  }

  std::vector<std::string> files;
  Assets tokenizer;
  int64_t vocabulary = 0;
  Tokens tokens;
  std::vector<SentencePair> pairs;
  int64_t blank_pairs = 0;  // these two are left out
  int64_t long_pairs = 0;
  int64_t legacy_lines = 0;  // not valid UTF-8, and read as Windows-1252
};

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

std::vector<PairLengths> lengths_of_pairs(const ParallelCorpus& corpus) {
  std::vector<PairLengths> lengths(corpus.pairs.size());
  std::ranges::transform(corpus.pairs, lengths.begin(), [](const SentencePair& pair) {
    return PairLengths{pair.target_length, pair.source_length};
  });
  return lengths;
}

class ParallelText final : public DatasetBase {
 public:
  explicit ParallelText(const DataRequest& request)
      : DatasetBase(request),
        corpus_(request),
        buckets_(lengths_of_pairs(corpus_), request.grain),
        grain_(request.grain) {
    if (request.use == DataUse::training) {
      check_longest_fits();
    }
    info_.samples = buckets_.size() * grain_;
    info_.classes = corpus_.vocabulary;
    info_.assets = corpus_.tokenizer;
    // A sample is a token here, and each grain has lengths of its own.
    const std::string& tokenizer = info_.assets.at(tokenizer_kind_asset);
    info_.schema = {token_field(samples_field, Role::input, {1}, tokenizer),
                    token_field("padding", Role::input, {1}, ""),
                    token_field("previous", Role::input, {1}, tokenizer),
                    token_field(targets_field, Role::target, {1}, tokenizer)};
    info_.unit = "token";
    info_.summary = summary(request.text.context);
    Hasher hasher;
    hasher.add_bytes(std::as_bytes(std::span(corpus_.tokens)));
    fingerprint_ = hasher.hex();
  }

  GrainShape largest_grain(int64_t /*samples*/) const override { return buckets_.largest_shape(); }

  // Four inputs: the source tokens and their padding mask, {rows, S}; the decoder's input (the end
  // token, then the target) and the labels, {rows, T}.
  Grain read(const GrainSpan& span) const override {
    const auto [shape, pairs] = bucket_at(span);
    const int64_t source_width = shape.lengths[0];
    const int64_t target_width = shape.lengths[1];
    Tensor sources = Tensor::zeros(DType::i32, {shape.rows, source_width});
    Tensor padding = sources;
    Tensor previous = Tensor::zeros(DType::i32, {shape.rows, target_width});
    Tensor labels = previous;
    std::ranges::fill(labels.as<int32_t>(), -1);
    // Padding rows have no labels, and stay unmasked because attention needs at least one key.
    for (int64_t row = 0; row < std::ssize(pairs); ++row) {
      const SentencePair& pair = corpus_.pairs[pairs[row]];
      const int32_t* source = &corpus_.tokens[pair.first];
      const int32_t* target = source + pair.source_length;
      std::copy_n(source, pair.source_length, &sources.as<int32_t>()[row * source_width]);
      std::ranges::fill(padding.as<int32_t>().subspan(row * source_width + pair.source_length,
                                                      source_width - pair.source_length),
                        1);
      std::copy_n(target - 1, pair.target_length, &previous.as<int32_t>()[row * target_width]);
      std::copy_n(target, pair.target_length, &labels.as<int32_t>()[row * target_width]);
    }
    return {span, {sources, padding, previous, labels}, shape.lengths};
  }

  std::vector<std::string> places(const GrainSpan& span) const override {
    const auto [shape, pairs] = bucket_at(span);
    std::vector<std::string> found(shape.rows, "a row of padding");
    std::ranges::transform(pairs, found.begin(),
                           [&](int64_t pair) { return corpus_.place(corpus_.pairs[pair]); });
    return found;
  }

 private:
  LengthBuckets::Bucket bucket_at(const GrainSpan& span) const {
    if (span.first % grain_ != 0 || span.samples != grain_) {
      fail("{} tokens from place {} are no whole piece of {}", span.samples, span.first, grain_);
    }
    const int64_t index = span.first / grain_;
    return shuffles_ ? buckets_.shuffled(index, seed_, span.epoch) : buckets_.sorted(index);
  }

  void check_longest_fits() const {
    const auto length = [](const SentencePair& pair) {
      return std::max(pair.source_length, pair.target_length);
    };
    const SentencePair longest = std::ranges::max(corpus_.pairs, {}, length);
    if (length(longest) > grain_) {
      refuse(
          "{0} has {1} tokens, but a grain holds {2}: for transformer, --batch, --grain and "
          "--micro-batch count tokens. Raise them, or leave out longer pairs with --context {2}",
          corpus_.place(longest), length(longest), grain_);
    }
  }

  std::string summary(int64_t context) const {
    const double padding = 1 - static_cast<double>(corpus_.tokens.size()) /
                                   static_cast<double>(buckets_.padded_tokens());
    std::string text = fmt::format(
        "{}, {}, vocabulary {}, in {} with {:.0f}% padding",
        counted(std::ssize(corpus_.pairs), "pair"), counted(std::ssize(corpus_.tokens), "token"),
        count_text(corpus_.vocabulary), counted(buckets_.size(), "grain"), 100 * padding);
    if (corpus_.blank_pairs > 0) {
      text += fmt::format("; left out {} with a blank side", counted(corpus_.blank_pairs, "pair"));
    }
    if (corpus_.long_pairs > 0) {
      text += fmt::format("; left out {} longer than --context {}",
                          counted(corpus_.long_pairs, "pair"), context);
    }
    if (corpus_.legacy_lines > 0) {
      text += "; " + legacy_lines_text(corpus_.legacy_lines);
    }
    return text;
  }

  ParallelCorpus corpus_;
  LengthBuckets buckets_;
  int64_t grain_;
};

}  // namespace

std::unique_ptr<Dataset> open_parallel_text(const DataRequest& request) {
  return std::make_unique<ParallelText>(request);
}

}  // namespace lockstep::data
