#include "backend/cuda/kernel.cuh"
#include "backend/cuda/kernel.hpp"
#include "lockstep/backend/op_math.hpp"

namespace lockstep::cuda {
namespace {

struct Pixel {
  int64_t sample;
  int64_t row;
  int64_t column;
  int64_t channel;
};

// Feature maps that lie channels-last.
struct Maps {
  int64_t channels;
  int64_t rows;
  int64_t columns;

  explicit Maps(const Shape& shape) : channels(shape[1]), rows(shape[2]), columns(shape[3]) {}

  __device__ Pixel pixel_at(int64_t index) const {
    const int64_t pixel = index / channels;
    const int64_t line = pixel / columns;
    return {line / rows, line % rows, pixel % columns, index % channels};
  }

  // The sample and channel of `like`, at another place.
  __device__ int64_t index_of(const Pixel& like, int64_t row, int64_t column) const {
    return ((like.sample * rows + row) * columns + column) * channels + like.channel;
  }
};

template <int Width>
KERNEL max_pool(int64_t packs, Window window, Maps input, Maps output, AnyArray x, AnyArray y,
                Array<int32_t> choice) {
  if (thread_index() >= packs) {
    return;
  }
  const int64_t at = thread_index() * Width;
  const Pixel pixel = output.pixel_at(at);
  Pack<Width> best = {};
  Pack<Width, int32_t> winner = {};
  bool first = true;
  for (int r = 0; r < window.rows.size; ++r) {
    const int64_t row = window.rows.input_at(pixel.row, r);
    for (int s = 0; s < window.columns.size; ++s) {
      const int64_t column = window.columns.input_at(pixel.column, s);
      if (row < 0 || row >= input.rows || column < 0 || column >= input.columns) {
        continue;
      }
      const Pack<Width> candidate = load<Width>(x, input.index_of(pixel, row, column));
      for (int i = 0; i < Width; ++i) {
        if (first || beats(candidate[i], best[i])) {
          best[i] = candidate[i];
          winner[i] = r * static_cast<int32_t>(window.columns.size) + s;
        }
      }
      first = false;
    }
  }
  store(y, at, best);
  store(choice, at, winner);
}

// The outputs [first, end) whose windows span one input along one axis.
struct Spanning {
  int64_t first;
  int64_t end;

  __device__ Spanning(const WindowDim& dim, int64_t input, int64_t outputs) {
    const int64_t before = input + dim.padding - dim.dilation * (dim.size - 1);
    const int64_t last = (input + dim.padding) / dim.stride;
    first = before > 0 ? ceil_div(before, dim.stride) : 0;
    end = last < outputs ? last + 1 : outputs;
  }
};

// Negative where a dilated window skips the input.
__device__ int64_t tap_at(const WindowDim& dim, int64_t output, int64_t input) {
  const int64_t distance = input - dim.input_at(output, 0);
  if (dim.dilation == 1) {
    return distance;
  }
  return distance % dim.dilation == 0 ? distance / dim.dilation : -1;
}

// Each input gathers from the windows that chose it, in their row-major order: no atomics.
template <int Width>
KERNEL max_pool_grad(int64_t packs, Window window, Maps input, Maps output, AnyArray dy,
                     Array<int32_t> choice, AnyArray dx) {
  if (thread_index() >= packs) {
    return;
  }
  const int64_t at = thread_index() * Width;
  const Pixel pixel = input.pixel_at(at);
  const Spanning rows(window.rows, pixel.row, output.rows);
  const Spanning columns(window.columns, pixel.column, output.columns);
  Pack<Width> sum = {};
  for (int64_t row = rows.first; row < rows.end; ++row) {
    const int64_t r = tap_at(window.rows, row, pixel.row);
    for (int64_t column = columns.first; column < columns.end; ++column) {
      const int64_t s = tap_at(window.columns, column, pixel.column);
      if (r < 0 || s < 0) {
        continue;
      }
      const int64_t from = output.index_of(pixel, row, column);
      const Pack<Width, int32_t> winner = load<Width>(choice, from);
      const Pack<Width> gradient = load<Width>(dy, from);
      for (int i = 0; i < Width; ++i) {
        sum[i] += winner[i] == r * window.columns.size + s ? gradient[i] : 0.0F;
      }
    }
  }
  store(dx, at, sum);
}

}  // namespace

template <>
Kernel make_kernel(const MaxPool& op, Setup& setup) {
  const Maps input(setup.in(0).shape);
  const Maps output(setup.out(0).shape);
  const int width = width_for(input.channels);
  const int64_t packs = setup.out(0).size() / width;
  return {[=](const Context& ctx) {
    launch_threads(FOR_WIDTH(max_pool, width), ctx.stream, packs, op.window, input, output,
                   ctx.in(0), ctx.out(0), ctx.out(1).as<int32_t>());
  }};
}

template <>
Kernel make_kernel(const MaxPoolGrad& op, Setup& setup) {
  const Maps input(op.input);
  const Maps output(setup.in(0).shape);
  const int width = width_for(input.channels);
  const int64_t packs = setup.out(0).size() / width;
  return {[=](const Context& ctx) {
    launch_threads(FOR_WIDTH(max_pool_grad, width), ctx.stream, packs, op.window, input, output,
                   ctx.in(0), ctx.in(1).as<int32_t>(), ctx.out(0));
  }};
}

}  // namespace lockstep::cuda
