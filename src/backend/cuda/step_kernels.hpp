#pragma once

// The kernels that end a step. Flat arrays hold a multiple of `floats_per_chunk` floats.

#include <cuda_runtime_api.h>

#include "backend/cuda/arrays.hpp"
#include "lockstep/backend/state_layout.hpp"
#include "lockstep/optim/optimizer.hpp"

namespace lockstep::cuda {

// Tensors start on multiples of this, so each such chunk belongs to one tensor.
inline constexpr int64_t floats_per_chunk = alignment_bytes / sizeof(float);

// In device memory.
struct QuantumTable {
  const int32_t* parameter_by_chunk;  // from the first element that is converted on
  const double* quantum_by_parameter;
};

void convert_quanta(cudaStream_t stream, int64_t count, uint64_t* quanta, QuantumTable table,
                    float* gradient);
void add_words(cudaStream_t stream, int64_t count, uint64_t* sums, uint64_t* terms);
// Adds digest_term(first + i, words[i]) for each i.
void add_to_digest(cudaStream_t stream, int64_t first, int64_t count, uint64_t* words,
                   uint64_t* digest);

// A ParameterChunk, which one block measures or updates.
struct TensorPart {
  int64_t first;  // counted from the rank's own parameters
  int32_t floats;
  int32_t tensor;
  int32_t first_part;  // these two: all the parts of its tensor
  int32_t parts;
  bool decays;
};

// One for each of the parameter_chunks(). Only those of the rank's own lie in its arrays.
std::vector<TensorPart> tensor_parts(const ModelSpec& spec, const StateLayout& layout);

struct UnconvertedSums {
  Array<uint64_t> quanta;  // or none
  const double* quantum_by_parameter = nullptr;
};

// For these parts of `table`, writes the sum of squares to the same index of `squares`. If there
// are quanta, it converts them to the gradient on the way, which saves a pass.
void sum_squares(cudaStream_t stream, Range parts, const TensorPart* table, UnconvertedSums from,
                 Array<float> gradient, double* squares);
// Adds those up for each tensor. `parts` counts the whole table.
void sum_by_tensor(cudaStream_t stream, int64_t parts, const TensorPart* table,
                   const double* by_part, double* by_tensor);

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

struct PartSquares {
  double of_weights;
  double of_measured;

  LOCKSTEP_PORTABLE PartSquares operator+(const PartSquares& other) const {
    return {of_weights + other.of_weights, of_measured + other.of_measured};
  }
};

// A Layerwise rule first measures every part of a tensor, and then updates them. The arrays are
// those of all the rank's own parameters, and `squares` has room for all parts of `table`.
enum class LayerwiseStage { measure, update };
void apply_layerwise_rule(cudaStream_t stream, LayerwiseStage stage, Range parts,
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
