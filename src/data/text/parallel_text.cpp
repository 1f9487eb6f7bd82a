// transformer's data. The batch and the grain count tokens: each bucket of sentence pairs counts as
// one full grain of tokens, so the trainer divides batches as it does for any samples.

#include <algorithm>

#include "data/dataset_kinds.hpp"
#include "data/text/length_buckets.hpp"
#include "data/text/parallel_corpus.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/hash.hpp"
#include "lockstep/core/text.hpp"

namespace lockstep::data {
namespace {

// Evaluation gives a pair that exceeds the grain one of its own. Attention's memory is quadratic.
constexpr int64_t max_evaluated_tokens = 4096;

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
    check_longest_fits(request.use);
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
    for (const SentencePair& pair : corpus_.pairs) {
      const Tokens tokens = corpus_.tokens_of(pair);
      hasher.add_bytes(std::as_bytes(std::span(tokens)));
    }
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
      const Tokens tokens = corpus_.tokens_of(pair);
      const int32_t* source = tokens.data();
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

  std::vector<std::string> files() const override { return corpus_.paths; }
  void write_cache() const override { corpus_.tokenized.write(); }

 private:
  LengthBuckets::Bucket bucket_at(const GrainSpan& span) const {
    if (span.first % grain_ != 0 || span.samples != grain_) {
      fail("{} tokens from place {} are no whole piece of {}", span.samples, span.first, grain_);
    }
    const int64_t index = span.first / grain_;
    return shuffles_ ? buckets_.shuffled(index, seed_, span.epoch) : buckets_.sorted(index);
  }

  void check_longest_fits(DataUse use) const {
    const auto length = [](const SentencePair& pair) {
      return std::max(pair.source_length, pair.target_length);
    };
    const SentencePair longest = std::ranges::max(corpus_.pairs, {}, length);
    if (const int64_t limit = std::max(grain_, max_evaluated_tokens);
        use != DataUse::training && length(longest) > limit) {
      refuse("{} has {} tokens, but evaluation takes at most {}; split it into sentences",
             corpus_.place(longest), length(longest), limit);
    }
    if (use == DataUse::training && length(longest) > grain_) {
      refuse(
          "{0} has {1} tokens, but a grain holds {2}: for transformer, --batch, --grain and "
          "--micro-batch count tokens. Raise them, or leave out longer pairs with --context {2}",
          corpus_.place(longest), length(longest), grain_);
    }
  }

  std::string summary(int64_t context) const {
    const double padding =
        1 - static_cast<double>(corpus_.tokens) / static_cast<double>(buckets_.padded_tokens());
    std::string text = fmt::format("{}, {}, vocabulary {}, in {} with {:.0f}% padding",
                                   counted(std::ssize(corpus_.pairs), "pair"),
                                   counted(corpus_.tokens, "token"), count_text(corpus_.vocabulary),
                                   counted(buckets_.size(), "grain"), 100 * padding);
    if (corpus_.blank_pairs > 0) {
      text += fmt::format("; left out {} with a blank side", counted(corpus_.blank_pairs, "pair"));
    }
    if (corpus_.long_pairs > 0) {
      text += fmt::format("; left out {} longer than --context {}",
                          counted(corpus_.long_pairs, "pair"), context);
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
