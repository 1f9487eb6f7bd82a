#pragma once

#include <cstdint>

#include "lockstep/nn/decoding_shape.hpp"
#include "lockstep/nn/model.hpp"

// Graphs that let gpt and transformer write text a token at a time. The keys and values of earlier
// tokens go out to the host and come back in, so a back end needs nothing but static graphs.

namespace lockstep {

// Takes tokens and their positions, i32 {rows, tokens}; a mask {1, 1, 1, past + tokens} of 0 and
// masked_score; and for each layer its keys and its values {rows, past, width}. Gives the logits
// {rows, vocabulary} after the last token, and for each layer the new keys and values.
Graph gpt_decoding_graph(const Model& model, const DecodingShape& shape);

// Takes tokens and their padding (0 or 1), i32 {sentences, length}. Gives for each decoder layer
// the keys and the values {sentences, length, width} that it attends to.
Graph translation_encoding_graph(const Model& model, int64_t sentences, int64_t length);

// As gpt's, with one token a row and each sentence's rows together. Further inputs are the source's
// padding and the outputs of the graph above. It gives log probabilities in place of logits.
Graph translation_decoding_graph(const Model& model, const DecodingShape& shape, int64_t sentences,
                                 int64_t length);

}  // namespace lockstep
