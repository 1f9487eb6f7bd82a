#pragma once

// The kernels that end a step. Flat arrays hold a multiple of `floats_per_chunk` floats.

#include <cuda_runtime_api.h>

#include "backend/cuda/arrays.hpp"
#include "lockstep/graph/model_spec.hpp"
#include "lockstep/optim/optimizer.hpp"

namespace lockstep::cuda {

// Tensors start on multiples of this, so each such chunk belongs to one tensor.
inline constexpr int64_t floats_per_chunk = alignment_bytes / sizeof(float);

// In device memory.
struct QuantumTable {
  const int32_t* parameter_by_chunk;
  const double* quantum_by_parameter;
};

// Converts the elements [first, first + count) of the flat arrays.
void convert_quanta(cudaStream_t stream, int64_t first, int64_t count, uint64_t* quanta,
                    QuantumTable table, float* gradient);

// sum_squares() writes this many partial sums, for the host to add in order.
int64_t square_parts(int64_t count);
void sum_squares(cudaStream_t stream, int64_t count, float* gradient, double* parts);

struct ChunkInfo {
  uint8_t floats;  // not counting the padding
  bool decays;
};

struct UpdateArrays {
  Array<float> gradient;
  const ChunkInfo* chunks;
  Array<float> parameters;
  Array<float> slots[2];
};

// For a rule that is not Layerwise.
void apply_update(cudaStream_t stream, int64_t count, const UpdateRule& any_rule,
                  const Update& update, const UpdateArrays& arrays);

// A part of one parameter, which one block measures and updates under a Layerwise rule.
struct TensorPart {
  static constexpr int64_t max_floats = 16384;
  int64_t first;  // in the flat arrays
  int32_t floats;
  int32_t first_part;  // these two: all the parts of its tensor
  int32_t parts;
  bool decays;
};

struct PartSquares {
  double of_weights;
  double of_measured;

  LOCKSTEP_PORTABLE PartSquares operator+(const PartSquares& other) const {
    return {of_weights + other.of_weights, of_measured + other.of_measured};
  }
};

// Updates the parts [first_part, end_part) of `table`. The arrays are the whole flat ones, and
// `squares` has room for all parts.
void apply_layerwise_update(cudaStream_t stream, int64_t first_part, int64_t end_part,
                            const UpdateRule& any_rule, const Update& update,
                            const UpdateArrays& arrays, const TensorPart* table,
                            PartSquares* squares);

// `layers` is in device memory, like the rest.
void move_moments(cudaStream_t stream, int64_t layer_count, const RunningMoments* layers,
                  const uint64_t* totals, float* buffers);

// ModelState::average, and the weights that it follows.
struct AveragedArrays {
  Array<float> parameters;
  float* buffers;
  Array<float> average;
  const RunningMoments* layers;
  int64_t layer_count;
};

void move_average(cudaStream_t stream, const AveragedArrays& arrays, float share);
void swap_average(cudaStream_t stream, const AveragedArrays& arrays);

}  // namespace lockstep::cuda
