#pragma once

#include "lockstep/nn/decoding_shape.hpp"
#include "lockstep/nn/net.hpp"

// What gpt and transformer share.

namespace lockstep {

// Gives --heads and --feed-forward their defaults, and refuses options that text cannot have.
void resolve_text_model(ModelRecipe& recipe);

Attention attention_of(const TextRecipe& text);

// Causal self-attention, from q, k and v side by side {rows, tokens, 3 x width}. While decoding it
// also sees the earlier tokens; each call then adds two inputs and two outputs (decoding.hpp).
class CausalAttention {
 public:
  explicit CausalAttention(Net& net) : net_(net) {}
  CausalAttention(Net& net, const DecodingShape& shape);  // adds the mask as an input

  ValueId operator()(ValueId packed, int64_t layer);

  std::vector<ValueId> new_keys_and_values;

 private:
  Net& net_;
  ValueId mask_ = no_value;
  std::vector<ValueId> past_;
};

// Takes labels {rows, tokens} as the next input, and reports loss_bits and ppl; on request also the
// loss without smoothing. Returns 1 for each real target and 0 for padding, {rows, tokens}.
ValueId add_token_loss(Net& net, ValueId logits, bool reports_nll);

}  // namespace lockstep
