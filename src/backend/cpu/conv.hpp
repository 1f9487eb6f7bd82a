#pragma once

#include "backend/cpu/kernel.hpp"
#include "backend/cpu/packed_weights.hpp"
#include "backend/cpu/scratch.hpp"

// The methods of convolution. conv_kernels.cpp picks one, by shape alone.

namespace lockstep::cpu {

// A stack of feature maps, lying channels-last.
struct MapSizes {
  int64_t samples;
  int64_t channels;
  int64_t height;
  int64_t width;

  explicit MapSizes(const Shape& shape)
      : samples(shape[0]), channels(shape[1]), height(shape[2]), width(shape[3]) {}

  int64_t pixels() const { return height * width; }
  int64_t sample_floats() const { return pixels() * channels; }
  int64_t offset(int64_t sample, int64_t row, int64_t column) const {
    return ((sample * height + row) * width + column) * channels;
  }
};

// The same for all three passes: x and y are those of the forward pass.
struct ConvSizes {
  Window window;
  int64_t groups;
  MapSizes x;
  MapSizes y;

  int64_t taps() const { return window.rows.size * window.columns.size; }
};

struct ConvMethod {
  bool (*suits)(const ConvSizes&);
  // y from x if `forward`, and else the gradient of x from that of y.
  Kernel (*apply_weights)(const ConvSizes&, bool forward, const Instruction&, PackedWeights&);
  Kernel (*weight_grad)(const ConvSizes&, const Instruction&);
};

extern const ConvMethod depthwise3_conv;
extern const ConvMethod depthwise_conv;
extern const ConvMethod winograd_conv;
extern const ConvMethod patch_conv;  // suits all

}  // namespace lockstep::cpu
