#pragma once

// What batch norm's forward and backward kernels share.

#include "backend/cuda/feature_maps.cuh"
#include "lockstep/backend/op_math.hpp"

namespace lockstep::cuda {

struct NormOperands {
  BatchNorm op;
  AnyArray weight;
  AnyArray bias;
  AnyArray mean;
  AnyArray variance;

  __device__ float activated(float value) const {
    return op.relu ? Clip{0, op.ceiling}(value) : value;
  }

  // Whether the ReLU passes the gradient at this output. It does at a NaN.
  __device__ bool passes(float y) const { return !(op.relu && (y <= 0 || y >= op.ceiling)); }
};

// The coefficients of a thread's channels, loaded once for all its rows.
template <int Width>
struct NormCoefficients {
  Pack<Width> mean;
  Pack<Width> bias;
  Pack<Width> inverse;
  Pack<Width> scale;

  __device__ NormCoefficients(const NormOperands& norm, int64_t first)
      : mean(load<Width>(norm.mean, first)),
        bias(load<Width>(norm.bias, first)),
        inverse(load<Width>(norm.variance, first)),
        scale(load<Width>(norm.weight, first)) {
    for (int i = 0; i < Width; ++i) {
      inverse[i] = inverse_deviation(inverse[i], norm.op.epsilon);
      scale[i] *= inverse[i];
    }
  }

  __device__ float standardised(int i, float x) const { return (x - mean[i]) * inverse[i]; }
  __device__ float output(int i, float x) const {
    return normalised(x, mean[i], scale[i], bias[i]);
  }
};

// The largest window of a fused pool, along one axis. Its stride is always 2.
inline constexpr int max_pool_taps = 3;

// Channels-last maps on one side of a fused pool.
struct PoolMaps {
  int64_t channels;
  int height;
  int width;

  struct Place {
    int64_t sample;
    int row;
    int column;
  };

  explicit PoolMaps(const Shape& shape)
      : channels(shape[1]), height(static_cast<int>(shape[2])), width(static_cast<int>(shape[3])) {}

  __device__ Place place_of(int64_t at) const {
    const int64_t pixel = at / channels;
    const int64_t line = pixel / width;
    const int64_t sample = line / height;
    return {sample, static_cast<int>(line - sample * height),
            static_cast<int>(pixel - line * width)};
  }

  __device__ bool contains(const Place& place) const {
    return place.row >= 0 && place.row < height && place.column >= 0 && place.column < width;
  }

  __device__ int64_t index_of(const Place& place, int64_t channel) const {
    return ((place.sample * height + place.row) * width + place.column) * channels + channel;
  }
};

}  // namespace lockstep::cuda
