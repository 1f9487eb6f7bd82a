// Translation with the transformer model, by beam search with fairseq's rules.

#include <algorithm>
#include <cmath>
#include <iterator>
#include <numeric>

#include "generate/decoding.hpp"
#include "lockstep/core/elementary.hpp"
#include "lockstep/core/error.hpp"

namespace lockstep {
namespace {

constexpr int64_t max_search_rows = 64;

struct Hypothesis {
  Tokens tokens;
  double score = 0;    // the log probability
  int64_t parent = 0;  // the index in the previous beam of the hypothesis that it extends
};

// The hypotheses of one sentence.
class Beam {
 public:
  Beam(const BeamOptions& options, const Tokenizer& tokenizer, int64_t source_tokens)
      : options_(options),
        vocabulary_(tokenizer.size()),
        end_token_(tokenizer.end_token()),
        max_tokens_(options.max_tokens > 0 ? options.max_tokens : 2 * source_tokens + 10) {}

  const std::vector<Hypothesis>& alive() const { return alive_; }  // empty once finished
  const Tokens& best() const { return best_.tokens; }

  // `scores` has the next token's log probabilities, a row of `stride` for each hypothesis. An end
  // token counts only among the best `beam` candidates, and `beam` of them finish the search.
  void advance(const float* scores, int64_t stride) {
    std::vector<Hypothesis> next;
    int64_t rank = 0;
    for (const Candidate& candidate : best_candidates(scores, stride)) {
      const Tokens& tokens = alive_[candidate.parent].tokens;
      if (candidate.token == end_token_ && rank < options_.beam) {
        finish(tokens, candidate.score);
      } else if (candidate.token != end_token_ && std::ssize(next) < options_.beam) {
        next.push_back({tokens, candidate.score, candidate.parent});
        next.back().tokens.push_back(candidate.token);
      }
      ++rank;
    }
    alive_ = finished_ < options_.beam ? next : std::vector<Hypothesis>();
  }

 private:
  struct Candidate {
    double score;
    int64_t parent;
    int32_t token;
  };

  // The best 2 x beam, so that `beam` remain without the end tokens. Ties go to the earliest.
  std::vector<Candidate> best_candidates(const float* scores, int64_t stride) const {
    std::vector<Candidate> best;
    double cutoff = -INFINITY;
    for (int64_t parent = 0; parent < std::ssize(alive_); ++parent) {
      const Hypothesis& hypothesis = alive_[parent];
      const float* row = scores + parent * stride;
      if (std::isnan(row[0])) {
        fail("the model's probabilities are NaN; use an earlier checkpoint");
      }
      const bool must_end = std::ssize(hypothesis.tokens) >= max_tokens_;
      const int64_t end = must_end ? end_token_ + 1 : vocabulary_;
      for (int32_t token = must_end ? end_token_ : 0; token < end; ++token) {
        const double score = hypothesis.score + row[token];
        if (score <= cutoff || (token == end_token_ && hypothesis.tokens.empty())) {
          continue;
        }
        best.insert(std::ranges::upper_bound(best, score, std::greater(), &Candidate::score),
                    {score, parent, token});
        if (std::ssize(best) >= 2 * options_.beam) {
          best.resize(2 * options_.beam);
          cutoff = best.back().score;
        }
      }
    }
    return best;
  }

  void finish(const Tokens& tokens, double score) {
    if (++finished_ > options_.beam) {
      return;
    }
    score /= elementary::pow(static_cast<double>(tokens.size() + 1), options_.length_penalty);
    if (score > best_.score) {
      best_ = {tokens, score};
    }
  }

  BeamOptions options_;
  int64_t vocabulary_;
  int32_t end_token_;
  int64_t max_tokens_;
  std::vector<Hypothesis> alive_ = {{}};
  int64_t finished_ = 0;
  Hypothesis best_ = {.score = -INFINITY};
};

// Several sentences of similar length. Each has `beam` rows, and keeps them after it has finished.
class Translation final : public Search {
 public:
  Translation(const Model& model, const Tokenizer& tokenizer, const std::vector<Tokens>& sources,
              const BeamOptions& options)
      : model_(model),
        tokenizer_(tokenizer),
        beam_size_(options.beam),
        sentences_(std::ssize(sources)),
        length_(round_up(std::ssize(std::ranges::max(sources, {}, &Tokens::size)) + 1, 8)),
        inputs_(model.recipe().model.text, sentences_ * beam_size_) {
    Tensor tokens = Tensor::zeros(DType::i32, {sentences_, length_});
    Tensor padding = tokens;
    std::ranges::fill(tokens.as<int32_t>(), tokenizer.end_token());
    for (int64_t i = 0; i < sentences_; ++i) {
      std::ranges::copy(sources[i], &tokens.as<int32_t>()[i * length_]);
      const std::span<int32_t> row = padding.as<int32_t>().subspan(i * length_, length_);
      std::ranges::fill(row.subspan(sources[i].size() + 1), 1);
      beams_.emplace_back(options, tokenizer, std::ssize(sources[i]));
    }
    source_ = {{.samples = sentences_}, {tokens, padding}};
    inputs_.grain.inputs.push_back(padding);
  }

  GraphCall next_call() override {
    if (!is_encoded_) {
      return {{sentences_, length_},
              [this] { return translation_encoding_graph(model_, sentences_, length_); },
              &source_};
    }
    Tokens last(sentences_ * beam_size_, tokenizer_.end_token());
    for (int64_t i = 0; i < sentences_ && inputs_.length() > 0; ++i) {
      std::ranges::transform(beams_[i].alive(), &last[i * beam_size_],
                             [](const Hypothesis& hypothesis) { return hypothesis.tokens.back(); });
    }
    const DecodingShape shape = inputs_.set_tokens(last);
    return {
        {sentences_, length_, shape.past},
        [this, shape] { return translation_decoding_graph(model_, shape, sentences_, length_); },
        &inputs_.grain};
  }

  bool consume(std::vector<Tensor> outputs) override {
    if (!is_encoded_) {
      is_encoded_ = true;
      std::ranges::move(outputs, std::back_inserter(inputs_.grain.inputs));
      return true;
    }
    const int64_t stride = outputs[0].shape.at(1);
    std::vector<int64_t> parents(sentences_ * beam_size_);
    std::iota(parents.begin(), parents.end(), 0);
    for (int64_t i = 0; i < sentences_; ++i) {
      const int64_t first = i * beam_size_;
      beams_[i].advance(&outputs[0].as<float>()[first * stride], stride);
      std::ranges::transform(beams_[i].alive(), &parents[first], [&](const Hypothesis& hypothesis) {
        return first + hypothesis.parent;
      });
    }
    inputs_.append_to_cache(outputs, parents);
    return std::ranges::any_of(beams_, [](const Beam& beam) { return !beam.alive().empty(); });
  }

  std::vector<std::string> texts() const override {
    std::vector<std::string> translations(beams_.size());
    std::ranges::transform(beams_, translations.begin(),
                           [&](const Beam& beam) { return tokenizer_.decode(beam.best()); });
    return translations;
  }

 private:
  const Model& model_;
  const Tokenizer& tokenizer_;
  int64_t beam_size_;
  int64_t sentences_;
  int64_t length_;
  DecoderInputs inputs_;
  Grain source_;
  bool is_encoded_ = false;
  std::vector<Beam> beams_;
};

}  // namespace

std::vector<std::string> translate(const RankContext& context, const Model& model,
                                   const Tokenizer& tokenizer, const std::vector<Tokens>& sources,
                                   const BeamOptions& options) {
  std::vector<int64_t> order(sources.size());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](int64_t line) { return sources[line].empty(); });
  std::ranges::stable_sort(order, {}, [&](int64_t line) { return sources[line].size(); });

  const int64_t per_search = std::max<int64_t>(max_search_rows / options.beam, 1);
  const int64_t count = std::ssize(order);
  const std::vector<std::string> sorted =
      run_searches(context, ceil_div(count, per_search), [&](int64_t search) {
        std::vector<Tokens> own;
        for (int64_t i = search * per_search; i < std::min((search + 1) * per_search, count); ++i) {
          own.push_back(sources[order[i]]);
        }
        return std::make_unique<Translation>(model, tokenizer, own, options);
      });
  std::vector<std::string> translations(sources.size());
  for (int64_t i = 0; i < count; ++i) {
    translations[order[i]] = sorted[i];
  }
  return translations;
}

}  // namespace lockstep
