// x is {N, H, W, C}, w is {K, R, S, C / groups} and y is {N, P, Q, K}. A thread owns its results,
// and reads or writes `Width` neighbouring channels of one group at a time.

#include <algorithm>

#include "backend/cuda/kernel.cuh"
#include "backend/cuda/plain_convolution.hpp"

namespace lockstep::cuda {
namespace {

// A position in a channels-last array. For a filter, `outer` is the output channel.
struct ConvPlace {
  int64_t outer;
  int64_t row;
  int64_t column;
  int64_t channel;
};

struct ConvExtents {
  int64_t outers;
  int64_t rows;
  int64_t columns;
  int64_t channels;

  explicit ConvExtents(const Shape& shape)
      : outers(shape[0]), rows(shape[2]), columns(shape[3]), channels(shape[1]) {}

  LOCKSTEP_PORTABLE int64_t size() const { return outers * rows * columns * channels; }

  __device__ ConvPlace place_of(int64_t index) const {
    const int64_t pixel = index / channels;
    return {pixel / columns / rows, pixel / columns % rows, pixel % columns, index % channels};
  }

  __device__ int64_t index_of(const ConvPlace& place) const {
    return ((place.outer * rows + place.row) * columns + place.column) * channels + place.channel;
  }

  __device__ bool has_pixel(int64_t row, int64_t column) const {
    return row >= 0 && row < rows && column >= 0 && column < columns;
  }
};

struct ConvSizes {
  WindowDim down;
  WindowDim across;
  ConvExtents x;
  ConvExtents w;
  ConvExtents y;
  int64_t filters_per_group;

  // The first of the image's channels that this filter reads.
  __device__ int64_t first_channel(int64_t filter) const {
    return filter / filters_per_group * w.channels;
  }
};

template <int Width>
KERNEL conv_features(int64_t count, ConvSizes sizes, AnyArray x, AnyArray w, AnyArray y) {
  if (thread_index() >= count) {
    return;
  }
  const ConvPlace out = sizes.y.place_of(thread_index());
  const int64_t first_channel = sizes.first_channel(out.channel);
  float sum = 0;
  for (int64_t r = 0; r < sizes.w.rows; ++r) {
    for (int64_t s = 0; s < sizes.w.columns; ++s) {
      const int64_t row = sizes.down.input_at(out.row, r);
      const int64_t column = sizes.across.input_at(out.column, s);
      if (!sizes.x.has_pixel(row, column)) {
        continue;
      }
      const int64_t x_at = sizes.x.index_of({out.outer, row, column, first_channel});
      const int64_t w_at = sizes.w.index_of({out.channel, r, s, 0});
      for (int64_t c = 0; c < sizes.w.channels; c += Width) {
        const Pack<Width> values = load<Width>(x, x_at + c);
        const Pack<Width> weights = load<Width>(w, w_at + c);
        for (int i = 0; i < Width; ++i) {
          sum += values[i] * weights[i];
        }
      }
    }
  }
  store_one(y, thread_index(), sum);
}

// The output whose window has this tap on this input. Negative if there is none.
__device__ int64_t output_reading(const WindowDim& dim, int64_t input, int64_t tap) {
  const int64_t distance = input - dim.input_at(0, tap);
  return distance % dim.stride == 0 ? distance / dim.stride : -1;
}

template <int Width>
__device__ void add_multiple(Pack<Width>& sum, float factor, const Pack<Width>& values) {
  for (int i = 0; i < Width; ++i) {
    sum[i] += factor * values[i];
  }
}

template <int Width>
KERNEL conv_image(int64_t packs, ConvSizes sizes, AnyArray dx, AnyArray w, AnyArray dy) {
  if (thread_index() >= packs) {
    return;
  }
  const ConvPlace in = sizes.x.place_of(thread_index() * Width);
  const int64_t first_filter = in.channel / sizes.w.channels * sizes.filters_per_group;
  const int64_t channel_in_group = in.channel % sizes.w.channels;
  Pack<Width> sum = {};
  for (int64_t r = 0; r < sizes.w.rows; ++r) {
    for (int64_t s = 0; s < sizes.w.columns; ++s) {
      const int64_t row = output_reading(sizes.down, in.row, r);
      const int64_t column = output_reading(sizes.across, in.column, s);
      if (!sizes.y.has_pixel(row, column)) {
        continue;
      }
      for (int64_t k = first_filter; k < first_filter + sizes.filters_per_group; ++k) {
        add_multiple(sum, load_one(dy, sizes.y.index_of({in.outer, row, column, k})),
                     load<Width>(w, sizes.w.index_of({k, r, s, channel_in_group})));
      }
    }
  }
  store(dx, thread_index() * Width, sum);
}

// Chunk i sums over every `chunks`th of the N x P rows of dy, starting at row i.
template <int Width>
KERNEL conv_filter_partials(int64_t packs, ConvSizes sizes, int64_t chunks, AnyArray x, AnyArray dy,
                            Array<float> partials) {
  if (thread_index() >= packs) {
    return;
  }
  const int64_t at = thread_index() * Width;
  const ConvPlace tap = sizes.w.place_of(at % sizes.w.size());
  const int64_t channel = sizes.first_channel(tap.outer) + tap.channel;
  Pack<Width> sum = {};
  for (int64_t line = at / sizes.w.size(); line < sizes.y.outers * sizes.y.rows; line += chunks) {
    const int64_t sample = line / sizes.y.rows;
    const int64_t p = line % sizes.y.rows;
    const int64_t row = sizes.down.input_at(p, tap.row);
    for (int64_t q = 0; q < sizes.y.columns; ++q) {
      const int64_t column = sizes.across.input_at(q, tap.column);
      if (sizes.x.has_pixel(row, column)) {
        add_multiple(sum, load_one(dy, sizes.y.index_of({sample, p, q, tap.outer})),
                     load<Width>(x, sizes.x.index_of({sample, row, column, channel})));
      }
    }
  }
  store(partials, at, sum);
}

KERNEL conv_filter_total(int64_t weights, int64_t chunks, Array<float> partials, AnyArray dw) {
  if (thread_index() >= weights) {
    return;
  }
  float sum = 0;
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    sum += partials[chunk * weights + thread_index()];
  }
  store_one(dw, thread_index(), sum);
}

}  // namespace

PlainConvolution::PlainConvolution(const ConvProblem& problem, Setup& setup) : problem_(problem) {
  if (problem.result == ConvProblem::filter) {
    constexpr int64_t partials_to_fill_a_gpu = 1 << 20;
    const Shape& y = problem.shapes[ConvProblem::features];
    const int64_t weights = element_count(problem.shapes[ConvProblem::filter]);
    chunks_ = std::min(ceil_div(partials_to_fill_a_gpu, weights), y[0] * y[2]);
    partials_ = setup.scratch({chunks_, weights}, DType::f32);
  }
}

void PlainConvolution::enqueue(const Context& ctx, const AnyArray& image, const AnyArray& filter,
                               const AnyArray& features) const {
  const Conv& conv = problem_.conv;
  const ConvExtents x(problem_.shapes[ConvProblem::image]);
  const ConvExtents w(problem_.shapes[ConvProblem::filter]);
  const ConvExtents y(problem_.shapes[ConvProblem::features]);
  const ConvSizes sizes = {conv.window.rows, conv.window.columns, x, w, y, w.outers / conv.groups};
  const int width = width_for(w.channels);
  if (problem_.result == ConvProblem::features) {
    launch_threads(FOR_WIDTH(conv_features, width), ctx.stream, y.size(), sizes, image, filter,
                   features);
  } else if (problem_.result == ConvProblem::image) {
    launch_threads(FOR_WIDTH(conv_image, width), ctx.stream, x.size() / width, sizes, image, filter,
                   features);
  } else {
    const Array<float> partials = ctx.array(partials_).as<float>();
    launch_threads(FOR_WIDTH(conv_filter_partials, width), ctx.stream, chunks_ * w.size() / width,
                   sizes, chunks_, image, features, partials);
    launch_threads(conv_filter_total, ctx.stream, w.size(), chunks_, partials, filter);
  }
}

}  // namespace lockstep::cuda
