#pragma once

#include "lockstep/graph/graph.hpp"

namespace lockstep::cuda {

// Rounds up the odd sizes of 16-bit matrix products, because tensor cores need rows in multiples of
// 16 bytes. Weights become larger copies, which ResidentState keeps. Results stay padded through
// biases, activations and the loss; any other reader gets a View without the padding. Runs after
// autocast, and before anything is fused into a MatMul or a CrossEntropy.
void pad_products(Graph& graph);

// Lets an ActivationStats or AddGradient read such a View in place of its dense copy. Runs after
// assign_strides.
void read_padded_rows_in_place(Graph& graph);

// Removes each View, Reshape and Cast whose result nothing reads. Runs before assign_strides.
void remove_unused_views(Graph& graph);

// Rows that lie `pitch` elements apart, as a kernel reads them.
struct PaddedRows {
  int64_t length = 1;
  int64_t pitch = 1;

  // For a dense tensor in either format, offset_of() changes nothing.
  static PaddedRows of(const TensorType& x);

  LOCKSTEP_PORTABLE int64_t offset_of(int64_t element) const {
    return length == pitch ? element : element / length * pitch + element % length;
  }
};

}  // namespace lockstep::cuda
