#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/cpu/kernel.hpp"
#include "lockstep/backend/op_math.hpp"

namespace lockstep::cpu {
namespace {

// Element i always goes to lane i % 8, and the lanes are added in order.
class Summary {
 public:
  void add(const float* values, int64_t count) {
    count_ += count;
    for (; count >= lanes; count -= lanes, values += lanes) {
      add_round(values, lanes);
    }
    add_round(values, count);
  }

  void write(float* summary) const {
    const double sum = std::accumulate(sums_, sums_ + lanes, 0.0);
    summary[0] = static_cast<float>(sum / static_cast<double>(count_));
    summary[1] = std::ranges::min(min_);
    summary[2] = std::ranges::max(max_);
    summary[3] = static_cast<float>(count_);
  }

 private:
  static constexpr int lanes = 8;
  static constexpr float inf = INFINITY;

  void add_round(const float* values, int64_t count) {
    for (int64_t lane = 0; lane < count; ++lane) {
      sums_[lane] += values[lane];
      min_[lane] = std::min(min_[lane], values[lane]);
      max_[lane] = std::max(max_[lane], values[lane]);
    }
  }

  int64_t count_ = 0;
  double sums_[lanes] = {};
  float min_[lanes] = {inf, inf, inf, inf, inf, inf, inf, inf};
  float max_[lanes] = {-inf, -inf, -inf, -inf, -inf, -inf, -inf, -inf};
};

void summarise(const ActivationStats& op, const Instruction& instruction, const Context& ctx) {
  const std::vector<Operand>& in = instruction.inputs;
  const Shape& shape = in[0].shape;
  const bool is_image = shape.size() == 4;
  const bool normalises = in.size() > 1;
  const bool reads_all = !is_image || ctx.constants->stats == StatsScope::whole;
  Summary summary;
  if (reads_all && !normalises) {
    summary.add(ctx.at(in[0]), in[0].size());
    return summary.write(ctx.at(instruction.outputs[0]));
  }

  const int64_t channels = shape[1];
  const int64_t pixels = is_image ? shape[2] * shape[3] : 1;
  const int64_t first_pixel = reads_all ? 0 : shape[2] / 2 * shape[3] + shape[3] / 2;
  const int64_t end_pixel = reads_all ? pixels : first_pixel + 1;
  const bool channels_last = in[0].format() == MemoryFormat::channels_last;
  auto* row = reinterpret_cast<float*>(ctx.scratch);
  float* scale = row + channels;
  for (int64_t c = 0; normalises && c < channels; ++c) {
    scale[c] = ctx.at(in[1])[c] * inverse_deviation(ctx.at(in[4])[c], op.epsilon);
  }
  for (int64_t n = 0; n < shape[0]; ++n) {
    const float* sample = ctx.at(in[0]) + n * channels * pixels;
    for (int64_t pixel = first_pixel; pixel < end_pixel; ++pixel) {
      for (int64_t c = 0; c < channels; ++c) {
        row[c] = sample[channels_last ? pixel * channels + c : c * pixels + pixel];
      }
      for (int64_t c = 0; normalises && c < channels; ++c) {
        row[c] = normalised(row[c], ctx.at(in[3])[c], scale[c], ctx.at(in[2])[c]);
      }
      summary.add(row, channels);
    }
  }
  summary.write(ctx.at(instruction.outputs[0]));
}

}  // namespace

template <>
Kernel make_kernel(const ActivationStats& op, const Instruction& instruction) {
  const auto run = [&op, &instruction](const Context& ctx) {
    if (ctx.constants->stats != StatsScope::off) {
      summarise(op, instruction, ctx);
    }
  };
  const Shape& shape = instruction.inputs[0].shape;
  return {run, shape.size() > 1 ? 2 * shape[1] * byte_size(DType::f32) : 0};
}

}  // namespace lockstep::cpu
