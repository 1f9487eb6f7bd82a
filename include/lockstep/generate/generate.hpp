#pragma once

#include <string>
#include <vector>

#include "lockstep/data/tokenizer.hpp"
#include "lockstep/runtime/grain_runner.hpp"

// Text from a trained model. Both functions are collective, and give every rank one text for each
// input, in order.

namespace lockstep {

struct Sampling {
  double temperature = 1;  // 0 takes the likeliest token
  int64_t top_k = 0;       // 0 for all tokens
  int64_t max_tokens = 0;
  int64_t seed = 0;
};

// Each prompt followed by gpt's continuation, which depends on the seed and the prompt's index.
std::vector<std::string> continue_prompts(const RankContext& context, const Model& model,
                                          const Tokenizer& tokenizer,
                                          const std::vector<Tokens>& prompts,
                                          const Sampling& sampling);

struct BeamOptions {
  int64_t beam = 5;
  double length_penalty = 1;  // a score is the log probability over length^penalty
  int64_t max_tokens = 0;     // 0 for 2 x the source's tokens + 10
};

// The sources have no end token. An empty one gives an empty text.
std::vector<std::string> translate(const RankContext& context, const Model& model,
                                   const Tokenizer& tokenizer, const std::vector<Tokens>& sources,
                                   const BeamOptions& options);

}  // namespace lockstep
