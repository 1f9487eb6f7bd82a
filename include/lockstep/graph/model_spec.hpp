#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "lockstep/core/shape.hpp"

namespace lockstep {

// Tensors start on multiples of this, in the arena and in the flat arrays, so that no kernel's
// choice of path can depend on where its worker's memory happens to lie.
inline constexpr int64_t alignment_bytes = 256;

// Every model's totals (backend/sums.hpp). not_finite_total counts NaN, Inf and overflowing terms.
enum CommonTotal : int64_t {
  loss_total,
  correct_total,
  targets_total,
  not_finite_total,
  common_totals
};

struct TensorSpec {
  std::string name;  // PyTorch's
  Shape shape;
  int64_t offset = 0;   // in floats, in the flat array of parameters or of buffers
  bool decays = true;   // whether weight decay applies
  bool frozen = false;  // a parameter that is not trained, and so lies among the buffers
  bool is_muon_matrix = false;

  int64_t size() const { return element_count(shape); }
};

// A batch norm's running mean and variance, and the totals that update them once a step.
struct RunningMoments {
  int64_t mean_offset = 0;  // in the buffers
  int64_t variance_offset = 0;
  int64_t channels = 0;
  int64_t first_total = 0;
  double momentum = 0.1;
  int64_t average_offset = 0;  // in ModelState::average: the means, and then the variances
};

LOCKSTEP_PORTABLE constexpr int64_t moment_totals(int64_t channels) {
  return 1 + 2 * channels;
}

// What all graphs of one model share. Parameters are in the order of their first use, so the
// backward pass finishes them roughly last to first.
struct ModelSpec {
  std::vector<TensorSpec> parameters;
  std::vector<TensorSpec> buffers;
  std::vector<RunningMoments> moments;
  std::vector<std::string> step_counters;  // num_batches_tracked names; saved as the step
  int64_t parameter_floats = 0;            // with the padding, which stays zero
  int64_t buffer_floats = 0;
  int64_t totals = common_totals;
  int64_t reported_totals = common_totals;  // how many, from the first, a step reads back
  int64_t average_floats = 0;               // 0 without --ema-decay

  // Each places a tensor after the last.
  const TensorSpec& add_parameter(std::string name, Shape shape);
  const TensorSpec& add_buffer(std::string name, Shape shape);

  int64_t parameter_count() const;  // with the frozen ones
  int64_t frozen_count() const;

  // The parameters and the running statistics, with their offsets in ModelState::average.
  std::vector<TensorSpec> averaged_tensors() const;
};

// All that training changes, as flat arrays.
struct ModelState {
  std::vector<float> parameters;
  std::vector<float> buffers;
  std::vector<std::vector<float>> slots;  // the optimizer's: 0 to 2, each shaped as `parameters`
  std::vector<float> average;             // of the parameters, and then of the running statistics
};

// The values of the parameter or buffer with this name.
std::span<float> tensor_in(ModelState& state, const ModelSpec& spec, const std::string& name);

}  // namespace lockstep
