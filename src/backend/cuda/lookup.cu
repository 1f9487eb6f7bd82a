// Turns samples of bytes into the values, the dtype and the memory format of the first layer.

#include "backend/cuda/kernel.cuh"
#include "backend/cuda/kernel.hpp"

namespace lockstep::cuda {
namespace {

constexpr int lookup_width = 8;  // 16 bytes of a 16-bit result

// x is {N, channels, pixels}, and y is either that or {N, pixels, channels}.
struct LookupShape {
  int64_t channels;
  int64_t pixels;
  bool is_channels_last;
  int64_t row_stride;  // of the table; 0 if one row serves all channels
};

// A thread writes neighbouring elements of y, so a warp reads one run of bytes from each plane.
template <int Width>
KERNEL look_up_bytes(int64_t packs, LookupShape shape, Array<uint8_t> x, Array<float> table,
                     AnyArray y) {
  if (thread_index() >= packs) {
    return;
  }
  const int64_t at = thread_index() * Width;
  const int64_t inner_extent = shape.is_channels_last ? shape.channels : shape.pixels;
  const int64_t outer_extent = shape.is_channels_last ? shape.pixels : shape.channels;
  int64_t inner = at % inner_extent;
  int64_t outer = at / inner_extent % outer_extent;
  int64_t sample = at / inner_extent / outer_extent;
  Pack<Width> values;
#pragma unroll
  for (int i = 0; i < Width; ++i) {
    const int64_t channel = shape.is_channels_last ? inner : outer;
    const int64_t pixel = shape.is_channels_last ? outer : inner;
    const uint8_t byte = x[(sample * shape.channels + channel) * shape.pixels + pixel];
    values[i] = table[channel * shape.row_stride + byte];
    inner = inner + 1 < inner_extent ? inner + 1 : 0;
    outer += inner == 0 ? 1 : 0;
    sample += outer == outer_extent ? 1 : 0;
    outer = outer == outer_extent ? 0 : outer;
  }
  store(y, at, values);
}

}  // namespace

template <>
Kernel make_kernel(const Lookup& /*op*/, Setup& setup) {
  const Operand& y = setup.out(0);
  const LookupShape shape = {.channels = y.shape[1],
                             .pixels = y.size() / y.shape[0] / y.shape[1],
                             .is_channels_last = y.format() == MemoryFormat::channels_last,
                             .row_stride = setup.in(1).shape[0] > 1 ? Lookup::entries : 0};
  const int width = y.size() % lookup_width == 0 ? lookup_width : 1;
  return {[=, packs = y.size() / width](const Context& ctx) {
    launch_threads(width == 1 ? look_up_bytes<1> : look_up_bytes<lookup_width>, ctx.stream, packs,
                   shape, ctx.in(0).as<uint8_t>(), ctx.in(1).as<float>(), ctx.out(0));
  }};
}

}  // namespace lockstep::cuda
