#include <algorithm>

#include "backend/cpu/kernel.hpp"
#include "backend/cpu/simd.hpp"
#include "lockstep/backend/op_math.hpp"

namespace lockstep::cpu {
namespace {

// One sample's sizes. Both sides lie channels-last, so the innermost loops run over the channels.
struct Pooling {
  Window window;
  int64_t channels;
  int64_t height;
  int64_t width;

  Pooling(const Window& pool_window, const Shape& input)
      : window(pool_window), channels(input[1]), height(input[2]), width(input[3]) {}

  int64_t input_size() const { return height * width * channels; }
  int64_t output_size() const {
    return window.rows.outputs(height) * window.columns.outputs(width) * channels;
  }

  int64_t output_rows() const { return window.rows.outputs(height); }
  int64_t cost() const { return output_size() * window.rows.size * window.columns.size; }

  // How many rows of windows have this tap above the input's row.
  int64_t windows_above(int64_t row, int64_t tap) const {
    const int64_t distance = std::max<int64_t>(row - window.rows.input_at(0, tap), 0);
    return std::min(ceil_div(distance, window.rows.stride), output_rows());
  }

  // Calls visit(output offset, input offset, tap, is the window's first) for the taps inside the
  // input, always in the same order, for the output's rows [first_row, end_row).
  template <class Visit>
  void for_each_tap(int64_t first_row, int64_t end_row, Visit visit) const {
    const int64_t columns = window.columns.outputs(width);
    for (int64_t p = first_row; p < end_row; ++p) {
      for (int64_t q = 0; q < columns; ++q) {
        bool first = true;
        for (int64_t r = 0; r < window.rows.size; ++r) {
          for (int64_t s = 0; s < window.columns.size; ++s) {
            const int64_t h = window.rows.input_at(p, r);
            const int64_t w = window.columns.input_at(q, s);
            if (h >= 0 && h < height && w >= 0 && w < width) {
              visit((p * columns + q) * channels, (h * width + w) * channels,
                    static_cast<int32_t>(r * window.columns.size + s), first);
              first = false;
            }
          }
        }
      }
    }
  }
};

void take_first(const float* __restrict x, float* __restrict best, int32_t* __restrict choice,
                int32_t tap, int64_t channels) {
  for (int64_t c = 0; c < channels; ++c) {
    best[c] = x[c];
    choice[c] = tap;
  }
}

void take_better(const float* __restrict x, float* __restrict best, int32_t* __restrict choice,
                 int32_t tap, int64_t channels) {
  for (int64_t c = 0; c < channels; ++c) {
    // Blended with a mask, because compilers turn a conditional store into a branch.
    const int32_t better = -static_cast<int32_t>(beats(x[c], best[c]));
    const int32_t bits =
        (same_bits<int32_t>(x[c]) & better) | (same_bits<int32_t>(best[c]) & ~better);
    best[c] = same_bits<float>(bits);
    choice[c] = (tap & better) | (choice[c] & ~better);
  }
}

void add_if_chosen(const float* __restrict dy, const int32_t* __restrict choice,
                   float* __restrict dx, int32_t tap, int64_t channels) {
  for (int64_t c = 0; c < channels; ++c) {
    const float gradient = dy[c];
    dx[c] += choice[c] == tap ? gradient : 0.0F;
  }
}

}  // namespace

template <>
Kernel make_kernel(const MaxPool& op, const Instruction& instruction) {
  const Pooling pooling(op.window, instruction.inputs[0].shape);
  return {[pooling, &in = instruction.inputs, &out = instruction.outputs](const Context& ctx) {
    const int64_t rows = pooling.output_rows();
    ctx.share(in[0].shape[0] * rows, pooling.cost() / rows, [&](Piece piece) {
      for (int64_t n = piece.first / rows; n * rows < piece.end; ++n) {
        const float* x = ctx.at(in[0]) + n * pooling.input_size();
        float* y = ctx.at(out[0]) + n * pooling.output_size();
        int32_t* choice = ctx.at<int32_t>(out[1]) + n * pooling.output_size();
        const auto take = [=](int64_t output, int64_t input, int32_t tap, bool first) {
          if (first) {
            take_first(x + input, y + output, choice + output, tap, pooling.channels);
          } else {
            take_better(x + input, y + output, choice + output, tap, pooling.channels);
          }
        };
        vectorised([=] {
          pooling.for_each_tap(std::max<int64_t>(piece.first - n * rows, 0),
                               std::min(piece.end - n * rows, rows), take);
        });
      }
    });
  }};
}

template <>
Kernel make_kernel(const MaxPoolGrad& op, const Instruction& instruction) {
  const Pooling pooling(op.window, op.input);
  return {[pooling, &in = instruction.inputs, &out = instruction.outputs](const Context& ctx) {
    // A thread owns rows of dx, and goes through all the windows that reach into them.
    const int64_t rows = pooling.height;
    const int64_t row_floats = pooling.width * pooling.channels;
    ctx.share(in[0].shape[0] * rows, pooling.cost() / rows + row_floats, [&](Piece piece) {
      for (int64_t n = piece.first / rows; n * rows < piece.end; ++n) {
        const float* dy = ctx.at(in[0]) + n * pooling.output_size();
        const int32_t* choice = ctx.at<int32_t>(in[1]) + n * pooling.output_size();
        float* dx = ctx.at(out[0]) + n * pooling.input_size();
        const int64_t top = std::max<int64_t>(piece.first - n * rows, 0);
        const int64_t bottom = std::min(piece.end - n * rows, rows);
        std::fill(dx + top * row_floats, dx + bottom * row_floats, 0.0F);
        const auto add = [=](int64_t output, int64_t input, int32_t tap, bool /*first*/) {
          if (input >= top * row_floats && input < bottom * row_floats) {
            add_if_chosen(dy + output, choice + output, dx + input, tap, pooling.channels);
          }
        };
        const int64_t last_tap = pooling.window.rows.size - 1;
        vectorised([=] {
          pooling.for_each_tap(pooling.windows_above(top, last_tap),
                               pooling.windows_above(bottom, 0), add);
        });
      }
    });
  }};
}

}  // namespace lockstep::cpu
