#pragma once

#include <memory>
#include <string>
#include <vector>

#include "lockstep/backend/device.hpp"
#include "lockstep/graph/builder.hpp"

// One suite of op checks for every back end, run by the tests and by `lockstep selftest`.

namespace lockstep {

// A small graph on seeded random values. Its outputs are the op's own and then the gradients.
struct OpCase {
  std::string name;
  ModelSpec spec;
  ModelState state;
  Graph graph;
  Grain grain;
  StepConstants constants;

  struct Gradient {
    ValueId leaf;
    ValueId gradient;
  };
  ValueId result = -1;
  ValueId seed = -1;  // the result's gradient
  std::vector<Gradient> gradients;
};

// Adds leaves to a case, with values in [-1, 1). Nodes that Builder's methods add are not checked
// directly, so that they can be fused.
class OpCaseBuilder : public Builder {
 public:
  explicit OpCaseBuilder(const std::string& name);

  ValueId input(const Shape& shape);
  ValueId parameter(const Shape& shape);
  ValueId integers(const Shape& shape, DType dtype, int64_t low, int64_t high);  // in [low, high)
  ValueId labels(int64_t count, int64_t classes);  // every fifth is padding
  // Adds a node whose outputs are all compared with the reference, and returns the first.
  ValueId checked(Op op, std::vector<ValueId> operands);
  // Adds the gradients of `result` for every float leaf, and sums the parameters' as a step would.
  OpCase finish(ValueId result);

 private:
  explicit OpCaseBuilder(std::unique_ptr<OpCase> op_case);
  std::vector<float> draw(int64_t count);

  std::unique_ptr<OpCase> case_;
  std::vector<ValueId> leaves_;
};

std::vector<OpCase> op_cases();

// Runs the case on a single-rank device. Returns what differs from the float64 reference or
// between two runs; empty if all is well.
std::string check_op(Device& device, const OpCase& op_case);

// The next three are for the paths that only a GPU has.

// Sizes at which a GPU splits an op among more threads, blocks or calls. They are too large to
// check by finite differences.
std::vector<OpCase> large_op_cases();

// The case with its products in `dtype`, and with about two in three of its leaves rounded to it,
// so that every op meets 16-bit and mixed operands. With an odd seed the products stay in fp32.
OpCase in_half_precision(OpCase op_case, DType dtype, uint64_t seed);

// Runs the case on two single-rank devices. Returns what differs by more than a few
// roundings to the case's precision, or between two runs of `device`; empty if all is well.
std::string check_against_peer(Device& device, Device& peer, OpCase op_case);

// The parts of op_cases().
using Cases = std::vector<OpCase>;

// The patterns that a GPU fuses into a matrix product's epilogue.
void add_epilogue_cases(Cases& cases);

// Two linear layers on `terms` rows of ones. Their gradients count the rows, and are compared
// exactly in every precision, so a product that loses one term of its sum fails.
OpCase sums_of_ones(int64_t terms);
// A part of large_op_cases(): sums_of_ones() at the lengths that cuBLAS's split-K fault needs.
void add_sums_of_ones(Cases& cases);

// Convolutions, pools and batch norms.
void add_conv_cases(Cases& cases);

// Samples of bytes, and the fused norms on maps whose channels come in packs of 8.
void add_image_cases(Cases& cases);

// Every element-wise function, and the ops that take integers and Booleans.
void add_elementwise_cases(Cases& cases);

// Reductions, scans, sorts and scatters of any dtype, and the sources of captured graphs.
void add_order_cases(Cases& cases);

// Linear layers, embeddings, long broadcasts, layer norm, softmax, attention and NearestCode.
void add_row_cases(Cases& cases);

// A part of large_op_cases(): odd sizes, losses with their gradients, and a tied embedding.
void add_classifier_cases(Cases& cases);

}  // namespace lockstep
