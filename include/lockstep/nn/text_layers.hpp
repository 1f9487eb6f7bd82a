#pragma once

#include "lockstep/nn/net.hpp"

// What gpt and transformer share.

namespace lockstep {

// Added to an attention score, this gives the key a weight of exactly 0. It is finite in fp16 too.
inline constexpr float masked_score = -30000;

struct DecodingShape {
  int64_t rows = 0;
  int64_t tokens = 0;  // new tokens in each row
  int64_t past = 0;    // the capacity of the KV cache, in tokens; at least 1
};

// Gives --heads and --feed-forward their defaults, and refuses options that do not apply to text.
void resolve_text_model(ModelRecipe& recipe);

Attention attention_of(const TextRecipe& text);

// Causal self-attention on packed q, k and v {rows, tokens, 3 x width}. With a DecodingShape it
// also attends to a KV cache; models/decoding.hpp lists the inputs and outputs that this adds.
class CausalAttention {
 public:
  explicit CausalAttention(Net& net) : net_(net) {}
  CausalAttention(Net& net, const DecodingShape& shape);  // adds the mask and the cache as inputs

  ValueId operator()(ValueId packed, int64_t layer);

  std::vector<ValueId> new_keys_and_values;

 private:
  Net& net_;
  ValueId mask_ = no_value;
  std::vector<ValueId> past_;
};

// Adds the labels {rows, tokens} as the next input, and reports loss_bits and ppl. `reports_nll`
// adds the loss without label smoothing. Returns {rows, tokens}: 1 for a target and 0 for padding.
ValueId add_token_loss(Net& net, ValueId logits, bool reports_nll);

}  // namespace lockstep
