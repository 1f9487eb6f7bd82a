// Continues prompts with the gpt model, by sampling.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "generate/decoding.hpp"
#include "lockstep/core/elementary.hpp"
#include "lockstep/core/error.hpp"
#include "lockstep/core/random.hpp"

namespace lockstep {
namespace {

// `uniform` lies in [0, 1). Probabilities are summed in token order; ties go to the lowest token.
int32_t sampled_token(std::span<const float> logits, const Sampling& sampling, double uniform) {
  if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) {
    fail("the model's logits are not finite; use an earlier checkpoint");
  }
  const auto best = std::ranges::max_element(logits);
  if (sampling.temperature == 0) {
    return static_cast<int32_t>(best - logits.begin());
  }
  Tokens allowed(logits.size());
  std::iota(allowed.begin(), allowed.end(), 0);
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(allowed)) {
    std::ranges::nth_element(allowed, allowed.begin() + sampling.top_k, {},
                             [&](int32_t token) { return std::pair(-logits[token], token); });
    allowed.resize(sampling.top_k);
    std::ranges::sort(allowed);
  }
  std::vector<double> sums;
  double sum = 0;
  for (const int32_t token : allowed) {
    sum += elementary::exp((logits[token] - *best) / sampling.temperature);
    sums.push_back(sum);
  }
  return allowed.at(std::ranges::upper_bound(sums, uniform * sum) - sums.begin());
}

// What replaces an empty prompt: the end-of-text token, or else a newline, or else token 0.
Tokens start_tokens(const Tokenizer& tokenizer) {
  if (tokenizer.end_token() >= 0) {
    return {tokenizer.end_token()};
  }
  for (int32_t token = 0; token < std::min<int64_t>(tokenizer.size(), 256); ++token) {
    if (tokenizer.decode({&token, 1}) == "\n") {
      return {token};
    }
  }
  return {0};
}

class Continuation final : public Search {
 public:
  Continuation(const Model& model, const Tokenizer& tokenizer, const Tokens& prompt,
               const Sampling& sampling, int64_t index)
      : model_(model),
        tokenizer_(tokenizer),
        sampling_(sampling),
        context_(model.recipe().model.text.context),
        inputs_(model.recipe().model.text, 1),
        random_(random_key(sampling.seed, "sampling"), index),
        tokens_(prompt.empty() ? start_tokens(tokenizer) : prompt),
        first_shown_(prompt.empty() ? 1 : 0),
        end_(std::ssize(tokens_) + sampling.max_tokens),
        fed_(std::max<int64_t>(std::ssize(tokens_) - context_, 0)) {}

  GraphCall next_call() override {
    // Positions are absolute, so a full cache cannot slide. It is refilled from its second half.
    if (inputs_.length() == context_) {
      inputs_.clear_cache();
      fed_ = std::ssize(tokens_) - ceil_div(context_, 2);
    }
    // A prompt is fed in chunks of 64, 8 and 1 tokens, which needs few distinct graphs.
    int64_t count = 64;
    while (count > std::ssize(tokens_) - fed_) {
      count /= 8;
    }
    const DecodingShape shape = inputs_.set_tokens(std::span(tokens_).subspan(fed_, count));
    fed_ += count;
    return {{shape.tokens, shape.past},
            [this, shape] { return gpt_decoding_graph(model_, shape); },
            &inputs_.grain};
  }

  bool consume(std::vector<Tensor> outputs) override {
    inputs_.append_to_cache(outputs, {0});
    if (fed_ < std::ssize(tokens_)) {
      return true;
    }
    // A padded vocabulary has logits beyond the last token.
    const std::span<const float> logits = outputs[0].as<float>().first(tokenizer_.size());
    const int32_t token = sampled_token(logits, sampling_, random_.word() * 0x1p-32);
    if (token == tokenizer_.end_token()) {
      return false;
    }
    tokens_.push_back(token);
    return std::ssize(tokens_) < end_;
  }

  std::vector<std::string> texts() const override {
    return {tokenizer_.decode(std::span(tokens_).subspan(first_shown_))};
  }

 private:
  const Model& model_;
  const Tokenizer& tokenizer_;
  Sampling sampling_;
  int64_t context_;
  DecoderInputs inputs_;
  RandomSequence random_;
  Tokens tokens_;
  int64_t first_shown_;
  int64_t end_;
  int64_t fed_;  // the model has been given the tokens before this one
};

}  // namespace

std::vector<std::string> continue_prompts(const RankContext& context, const Model& model,
                                          const Tokenizer& tokenizer,
                                          const std::vector<Tokens>& prompts,
                                          const Sampling& sampling) {
  return run_searches(context, std::ssize(prompts), [&](int64_t index) {
    return std::make_unique<Continuation>(model, tokenizer, prompts[index], sampling, index);
  });
}

}  // namespace lockstep
