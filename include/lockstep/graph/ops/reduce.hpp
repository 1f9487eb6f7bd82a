#pragma once

#include <array>

#include "lockstep/graph/op_facts.hpp"

namespace lockstep {

// (x: floats, i32 or i64) -> the sum over the axes [first_axis, end_axis), which keep extent 1.
struct Sum {
  static constexpr const char* name = "sum";
  int first_axis = 0;
  int end_axis = 1;

  std::array<int64_t, 3> extents(const Shape& x) const;  // x as {outer, summed, inner}

  OpFacts facts(Inputs& in) const;
  ValueId vjp(BackwardBuilder& b, int i) const;
};

// (x) -> {4}: the mean, minimum, maximum and count of its elements, or of the centre pixels of
// feature maps; see StatsScope. A NaN makes the mean NaN. With four more inputs (weight, bias,
// mean, variance) it batch-normalises x itself, so that the real norm can still be fused.
// Training graphs always hold these nodes, so monitoring cannot change a kernel; back ends skip
// them while the scope is off.
struct ActivationStats {
  static constexpr const char* name = "activation_stats";
  float epsilon = 1e-5F;
  OpFacts facts(Inputs& in) const;
  static constexpr auto vjp = no_gradient;
};

// The last three ops have no output: they add to the order-independent sums (backend/sums.hpp).

// (gradient): into the accumulator from `offset` on, and into the parameter's largest magnitude.
// Passes in compiler/passes.hpp and backend/cuda/fuse_classifier.hpp fuse the ops that compute the
// gradient, and so change its inputs.
struct AddGradient {
  static constexpr const char* name = "add_gradient";
  int parameter = 0;  // index in ModelSpec::parameters
  int64_t offset = 0;
  int64_t rows = 0;  // of the table, after fuse_embedding_gradient

  OpFacts facts(Inputs& in) const;
  static constexpr auto vjp = no_gradient;
};

// (x): element i, in row-major order, into total + i % count.
struct AddTotal {
  static constexpr const char* name = "add_total";
  int64_t total = 0;
  int64_t count = 1;
  OpFacts facts(Inputs& in) const;
  static constexpr auto vjp = no_gradient;
};

// (mean {C}, variance {C}) of `count` values: into 1 + 2C totals; see add_moments().
struct AddMoments {
  static constexpr const char* name = "add_moments";
  int64_t first_total = 0;
  int64_t count = 0;
  OpFacts facts(Inputs& in) const;
  static constexpr auto vjp = no_gradient;
};

using ReduceOps = std::variant<Sum, ActivationStats, AddGradient, AddTotal, AddMoments>;

}  // namespace lockstep
