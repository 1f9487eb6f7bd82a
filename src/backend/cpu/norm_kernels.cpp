// Batch norm, with the ReLU, residual and 2x2 max pool that the passes fuse into it.

#include <algorithm>
#include <cmath>

#include "backend/cpu/channel_strips.hpp"

namespace lockstep::cpu {
namespace {

// Without a ReLU the bounds are infinite.
struct Bounds {
  float low = -INFINITY;
  float high = INFINITY;

  Bounds() = default;
  explicit Bounds(const BatchNorm& op) : low(op.relu ? 0 : -INFINITY), high(op.ceiling) {}

  // In these forms a NaN passes through.
  float clip(float value) const {
    const float raised = value < low ? low : value;
    return raised > high ? high : raised;
  }

  float mask(float gradient, float value) const {
    const float above = value <= low ? 0.0F : gradient;
    return value >= high ? 0.0F : above;
  }
};

// Calls visit(channel, offset in the pooled maps, offsets of the window's four values).
template <class Visit>
void for_each_pool_window(const Shape& shape, const ChannelStrips& strips, Visit visit) {
  const int64_t channels = shape[1];
  const int64_t height = shape[2];
  const int64_t width = shape[3];
  const int64_t row = width * channels;
  strips.context().share(shape[0] * (height / 2), 4 * row, [&](Piece pooled_rows) {
    vectorised([=] {
      int64_t pooled = pooled_rows.first * (width / 2) * channels;
      for (int64_t p = pooled_rows.first; p < pooled_rows.end; ++p) {
        const int64_t top = (p / (height / 2) * height + p % (height / 2) * 2) * row;
        for (int64_t w = 0; w + 1 < width; w += 2, pooled += channels) {
          LOCKSTEP_NO_OVERLAP
          for (int64_t c = 0; c < channels; ++c) {
            const int64_t at = top + w * channels + c;
            visit(strips.lane(c), pooled + c, {at, at + channels, at + row, at + row + channels});
          }
        }
      }
    });
  });
}

using PoolWindow = std::array<int64_t, 4>;

// The sums are taken around a guess at the mean, so that their difference cancels few digits.
void find_moments(const ChannelStrips& strips, const float* x, int64_t pixels, float* mean,
                  float* variance) {
  constexpr int guesses = 8;
  constexpr double golden_ratio = 0.6180339887;  // spreads them over the samples and the pixels
  const int64_t channels = strips.channels();
  std::fill_n(mean, channels, 0.0F);
  for (int guess = 1; guess <= guesses; ++guess) {
    const double place = std::fmod(guess * golden_ratio, 1) * static_cast<double>(pixels);
    const float* pixel = x + static_cast<int64_t>(place) * channels;
    for (int64_t c = 0; c < channels; ++c) {
      mean[c] += pixel[c] / guesses;
    }
  }
  strips.set(ChannelStrips::mean, [=](int64_t c) { return mean[c]; });
  const ChannelSums sums = strips.sum(pixels, [=](const Channel& channel, int64_t at) {
    const float offset = x[at] - channel.mean;
    return Terms{offset, offset * offset};
  });
  const double share = 1 / static_cast<double>(pixels);
  for (int64_t c = 0; c < channels; ++c) {
    const double shift = sums.plain[c] * share;
    mean[c] = static_cast<float>(mean[c] + shift);
    variance[c] = static_cast<float>(std::max(sums.product[c] * share - shift * shift, 0.0));
  }
}

void set_norm(const ChannelStrips& strips, float epsilon, const float* weight, const float* bias,
              const float* mean, const float* variance) {
  strips.set(ChannelStrips::mean, [=](int64_t c) { return mean[c]; });
  strips.set(ChannelStrips::scale,
             [=](int64_t c) { return weight[c] * inverse_deviation(variance[c], epsilon); });
  strips.set(ChannelStrips::bias, [=](int64_t c) { return bias[c]; });
}

void run_norm(const BatchNorm& op, const Instruction& instruction, const Context& ctx) {
  const std::vector<Operand>& in = instruction.inputs;
  const std::vector<Operand>& out = instruction.outputs;
  const ChannelStrips strips(in[0].shape[1], ctx);
  const int64_t pixels = in[0].size() / strips.channels();
  const Bounds bounds(op);
  const float* x = ctx.at(in[0]);
  float* y = ctx.at(out[0]);
  find_moments(strips, x, pixels, ctx.at(out[1]), ctx.at(out[2]));
  set_norm(strips, op.epsilon, ctx.at(in[1]), ctx.at(in[2]), ctx.at(out[1]), ctx.at(out[2]));

  if (op.pools) {
    float* winners = ctx.at(out[3]);
    const auto pool = [=](const Channel& channel, int64_t pooled, const PoolWindow& window) {
      // One NaN or infinite x makes the whole channel NaN, so the first tap shows it.
      float winner = x[window[0]];
      float best = channel.norm(winner);
      for (int tap = 1; tap < 4; ++tap) {
        const float candidate = x[window[tap]];
        const float value = channel.norm(candidate);
        winner = value > best ? candidate : winner;
        best = value > best ? value : best;
      }
      winners[pooled] = winner;
      y[pooled] = bounds.clip(best);
    };
    for_each_pool_window(in[0].shape, strips, pool);
  } else if (op.adds_residual) {
    strips.for_each(pixels, [=, residual = ctx.at(in[3])](const Channel& channel, int64_t at) {
      y[at] = bounds.clip(channel.norm(x[at]) + residual[at]);
    });
  } else {
    strips.for_each(pixels, [=](const Channel& channel, int64_t at) {
      y[at] = bounds.clip(channel.norm(x[at]));
    });
  }
}

// Sums the gradient at the norm's own output, and its product with x - mean.
ChannelSums sum_gradients(const BatchNorm& op, const Instruction& instruction, const Context& ctx,
                          const ChannelStrips& strips) {
  const std::vector<Operand>& in = instruction.inputs;
  const int64_t pixels = in[0].size() / strips.channels();
  const Bounds bounds(op);
  const float* dy = ctx.at(in[0]);
  const float* x = ctx.at(in[op.pools ? 6 : 1]);
  const auto sum = [&](auto gradient_at) {
    return strips.sum(pixels, [=](const Channel& channel, int64_t at) {
      const float value = x[at];
      const float gradient = gradient_at(channel.norm(value), at);
      return Terms{gradient, gradient * (value - channel.mean)};
    });
  };
  if (!op.adds_residual) {
    return sum([=](float normed, int64_t at) { return bounds.mask(dy[at], normed); });
  }
  const float* y = ctx.at(in[6]);
  float* dresidual = ctx.at(instruction.outputs[3]);
  if (in.size() == 7) {
    return sum(
        [=](float /*normed*/, int64_t at) { return dresidual[at] = bounds.mask(dy[at], y[at]); });
  }
  return sum([=, more_dy = ctx.at(in[7])](float /*normed*/, int64_t at) {
    return dresidual[at] = bounds.mask(dy[at] + more_dy[at], y[at]);
  });
}

void unpool(const Shape& shape, const ChannelStrips& strips, Bounds bounds, const float* dy,
            const float* x, const float* winners, float* dx) {
  const auto spread = [=](const Channel& channel, int64_t pooled, const PoolWindow& window) {
    const float winner = winners[pooled];
    float unclaimed = bounds.mask(dy[pooled], channel.norm(winner));
    for (const int64_t at : window) {
      const float value = x[at];
      dx[at] = channel.input_gradient(value == winner ? unclaimed : 0.0F, value);
      unclaimed = value == winner ? 0.0F : unclaimed;
    }
  };
  for_each_pool_window(shape, strips, spread);

  // An odd last row or column lies in no window.
  const int64_t channels = shape[1];
  const int64_t height = shape[2];
  const int64_t width = shape[3];
  for (int64_t row = 0; row < shape[0] * height; ++row) {
    const int64_t first = row % height < height / 2 * 2 ? width / 2 * 2 : 0;
    for (int64_t pixel = row * width + first; pixel < (row + 1) * width; ++pixel) {
      for (int64_t c = 0; c < channels; ++c) {
        dx[pixel * channels + c] = strips.lane(c).input_gradient(0, x[pixel * channels + c]);
      }
    }
  }
}

void run_norm_grad(const BatchNorm& op, const Instruction& instruction, const Context& ctx) {
  const std::vector<Operand>& in = instruction.inputs;
  const std::vector<Operand>& out = instruction.outputs;
  const ChannelStrips strips(in[1].shape[1], ctx);
  const int64_t pixels = in[1].size() / strips.channels();
  const float* variance = ctx.at(in[5]);
  set_norm(strips, op.epsilon, ctx.at(in[2]), ctx.at(in[3]), ctx.at(in[4]), variance);

  const ChannelSums sums = sum_gradients(op, instruction, ctx, strips);
  float* dweight = ctx.at(out[1]);
  float* dbias = ctx.at(out[2]);
  const float epsilon = op.epsilon;
  for (int64_t c = 0; c < strips.channels(); ++c) {
    dbias[c] = static_cast<float>(sums.plain[c]);
    dweight[c] = static_cast<float>(sums.product[c] * inverse_deviation(variance[c], epsilon));
  }
  const auto count = static_cast<float>(pixels);
  strips.set(ChannelStrips::mean_gradient, [=](int64_t c) { return dbias[c] / count; });
  strips.set(ChannelStrips::slope, [=](int64_t c) {
    return dweight[c] * inverse_deviation(variance[c], epsilon) / count;
  });

  const float* x = ctx.at(in[1]);
  float* dx = ctx.at(out[0]);
  if (op.pools) {
    return unpool(in[1].shape, strips, Bounds(op), ctx.at(in[0]), x, ctx.at(in[6]), dx);
  }
  // The residual's gradient is masked already.
  const float* dy = ctx.at(op.adds_residual ? out[3] : in[0]);
  const Bounds bounds = op.adds_residual ? Bounds() : Bounds(op);
  strips.for_each(pixels, [=](const Channel& channel, int64_t at) {
    const float value = x[at];
    dx[at] = channel.input_gradient(bounds.mask(dy[at], channel.norm(value)), value);
  });
}

}  // namespace

template <>
Kernel make_kernel(const BatchNorm& op, const Instruction& instruction) {
  return {[&op, &instruction](const Context& ctx) { run_norm(op, instruction, ctx); },
          ChannelStrips::scratch_bytes(instruction.inputs[0])};
}

template <>
Kernel make_kernel(const BatchNormGrad& op, const Instruction& instruction) {
  return {[&op, &instruction](const Context& ctx) { run_norm_grad(op.norm, instruction, ctx); },
          ChannelStrips::scratch_bytes(instruction.inputs[1])};
}

}  // namespace lockstep::cpu
