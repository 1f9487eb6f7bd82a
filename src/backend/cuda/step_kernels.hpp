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

void apply_update(cudaStream_t stream, int64_t count, const UpdateRule& any_rule,
                  const Update& update, const UpdateArrays& arrays);

// `layers` is in device memory, like the rest.
void move_moments(cudaStream_t stream, int64_t layer_count, const RunningMoments* layers,
                  const uint64_t* totals, float* buffers);

}  // namespace lockstep::cuda
