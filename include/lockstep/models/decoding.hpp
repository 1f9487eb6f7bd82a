#pragma once

#include <cstdint>

#include "lockstep/nn/text_layers.hpp"

// Graphs with which gpt and transformer generate text a token at a time. The KV cache is kept on
// the host and passed in with each call, so a back end needs nothing but static graphs.

namespace lockstep {

// Inputs: tokens and their positions, i32 {rows, tokens}; a mask {1, 1, 1, past + tokens} of 0 and
// masked_score; each layer's cached keys and values {rows, past, width}.
// Outputs: the logits {rows, vocabulary} after the last token; each layer's new keys and values.
Graph gpt_decoding_graph(const Model& model, const DecodingShape& shape);

// Inputs: tokens and their padding (0 or 1), i32 {sentences, length}.
// Outputs: each decoder layer's cross-attention keys and values {sentences, length, width}.
Graph translation_encoding_graph(const Model& model, int64_t sentences, int64_t length);

// As gpt's graph, with one token a row and each sentence's rows together. Further inputs are the
// source's padding and the encoder's outputs. It returns log probabilities in place of logits.
Graph translation_decoding_graph(const Model& model, const DecodingShape& shape, int64_t sentences,
                                 int64_t length);

}  // namespace lockstep
