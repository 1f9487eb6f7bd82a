#pragma once

#include <cstdint>
#include <vector>

#include "lockstep/core/tensor.hpp"

namespace lockstep {

// Where a grain lies. It holds nothing about the layout.
struct GrainSpan {
  int64_t step = 0;      // updates finished before this grain's own
  int64_t epoch = 0;     // from 0
  int64_t first = 0;     // the first sample's place in the epoch's order
  int64_t position = 0;  // the first sample's place in the global batch
  int64_t samples = 0;
};

// All that a grain's graph depends on.
struct GrainShape {
  int64_t rows = 0;
  std::vector<int64_t> lengths = {};

  bool operator==(const GrainShape&) const = default;
};

struct Grain {
  GrainSpan span;
  // One tensor {samples, ...} for each field of the data's schema. A negative label is padding.
  // With sample weights, these follow as {samples, 1}. Mixed samples for a built-in loss have such
  // weights, and then their partners' targets and weights.
  std::vector<Tensor> inputs;
  std::vector<int64_t> lengths;  // of its padded sequences, where they differ from grain to grain

  GrainShape shape() const { return {inputs.at(0).shape.at(0), lengths}; }
};

// The outputs of a graph, for each of several grains.
using GrainOutputs = std::vector<std::vector<Tensor>>;

}  // namespace lockstep
