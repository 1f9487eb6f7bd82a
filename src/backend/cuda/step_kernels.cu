// Kernels on the model's flat arrays: adding a grain to the order-independent sums, and the update.

#include <algorithm>

#include "backend/cuda/add_gradient.cuh"
#include "backend/cuda/padding.hpp"
#include "backend/cuda/step_kernels.hpp"

namespace lockstep::cuda {
namespace {

// A filter's gradient may lie as {filters, taps, channels}. Any other counts as one tap.
struct GradientFormat {
  uint32_t channels = 1;
  uint32_t taps = 1;

  __device__ int64_t offset_of(int64_t element) const {
    if (taps == 1) {
      return element;
    }
    const auto index = static_cast<uint32_t>(element);  // cuDNN takes no larger filter
    const uint32_t within = index % (channels * taps);
    return index - within + within % taps * channels + within / taps;
  }
};

struct StoredGradient {
  AnyArray values;
  GradientFormat format;
  PaddedRows rows;

  __device__ float operator[](int64_t element) const {
    return load_one(values, rows.offset_of(format.offset_of(element)));
  }
};

KERNEL add_total(int64_t count, AddTotal op, AnyArray x, AddAtomically add) {
  if (thread_index() < count) {
    add_to_total(op.total + thread_index() % op.count, load_one(x, thread_index()), add);
  }
}

KERNEL add_channel_moments(int64_t channels, AddMoments op, AnyArray mean, AnyArray variance,
                           AddAtomically add) {
  const int64_t channel = thread_index();
  if (channel < channels) {
    add_moments(op.first_total, op.count, channel, load_one(mean, channel),
                load_one(variance, channel), add);
  }
}

constexpr int quanta_per_pack = 2;

// The arrays begin at element `first` of the model.
KERNEL convert(int64_t packs, int64_t first, Array<uint64_t> quanta, QuantumTable table,
               Array<float> gradient) {
  if (thread_index() < packs) {
    const int64_t at = thread_index() * quanta_per_pack;
    const int32_t parameter = table.parameter_by_chunk[(first + at) / floats_per_chunk];
    const double quantum = table.quantum_by_parameter[parameter];
    const auto words = load<quanta_per_pack>(quanta, at);
    store<quanta_per_pack, float>(
        gradient, at, {{from_quanta(words[0], quantum), from_quanta(words[1], quantum)}});
  }
}

// The grid depends on the count alone, which fixes each thread's elements and so the order.
KERNEL sum_squares_in_parts(int64_t count, Array<float> gradient, double* parts) {
  const int64_t step = int64_t{gridDim.x} * block_threads * wide;
  double sum = 0;
  for (int64_t at = thread_index() * wide; at < count; at += step) {
    const Pack<wide> values = load<wide>(gradient, at);
    for (int i = 0; i < wide; ++i) {
      sum += static_cast<double>(values[i]) * values[i];
    }
  }
  sum = reduce_block(sum, Plus{});
  if (threadIdx.x == 0) {
    parts[blockIdx.x] = sum;
  }
}

template <class Rule>
KERNEL update_weights(int64_t packs, Rule rule, float gradient_scale, float weight_decay,
                      UpdateArrays arrays) {
  if (thread_index() >= packs) {
    return;
  }
  const int64_t at = thread_index() * wide;
  const ChunkInfo chunk = arrays.chunks[at / floats_per_chunk];
  const float decay = chunk.decays ? weight_decay : 0.0F;
  const Pack<wide> gradients = load<wide>(arrays.gradient, at);
  Pack<wide> weights = load<wide>(arrays.parameters, at);
  Pack<wide> slots[2] = {};
  for (int slot = 0; slot < Rule::slots; ++slot) {
    slots[slot] = load<wide>(arrays.slots[slot], at);
  }
  for (int i = 0; i < wide; ++i) {
    if (at % floats_per_chunk + i < chunk.floats) {
      rule(weights[i], gradients[i] * gradient_scale, decay, slots[0][i], slots[1][i]);
    }
  }
  store(arrays.parameters, at, weights);
  for (int slot = 0; slot < Rule::slots; ++slot) {
    store(arrays.slots[slot], at, slots[slot]);
  }
}

// A block for each layer.
KERNEL move_layer_moments(const RunningMoments* layers, const uint64_t* totals, float* buffers) {
  const RunningMoments layer = layers[blockIdx.x];
  for (int64_t channel = threadIdx.x; channel < layer.channels; channel += block_threads) {
    move_running_moments(layer, channel, totals, buffers);
  }
}

}  // namespace

template <>
Kernel make_kernel(const AddGradient& op, Setup& setup) {
  if (op.rows > 0) {
    return gradient_rows_kernel(op, setup);
  }
  const Operand& gradient = setup.in(0);
  const int64_t count = gradient.size();
  GradientFormat format;
  if (gradient.shape.size() == 4 && gradient.format() == MemoryFormat::channels_last) {
    format.channels = static_cast<uint32_t>(gradient.shape[1]);
    format.taps = static_cast<uint32_t>(gradient.shape[2] * gradient.shape[3]);
  }
  return {[=, rows = PaddedRows::of(gradient)](const Context& ctx) {
    add_whole_gradient(ctx, op, count, StoredGradient{ctx.in(0), format, rows});
  }};
}

template <>
Kernel make_kernel(const AddTotal& op, Setup& setup) {
  const int64_t count = setup.in(0).size();
  return {[=](const Context& ctx) {
    launch_threads(add_total, ctx.stream, count, op, ctx.in(0), AddAtomically{ctx.shared.totals});
  }};
}

template <>
Kernel make_kernel(const AddMoments& op, Setup& setup) {
  const int64_t channels = setup.in(0).size();
  return {[=](const Context& ctx) {
    launch_threads(add_channel_moments, ctx.stream, channels, op, ctx.in(0), ctx.in(1),
                   AddAtomically{ctx.shared.totals});
  }};
}

void convert_quanta(cudaStream_t stream, int64_t first, int64_t count, uint64_t* quanta,
                    QuantumTable table, float* gradient) {
  launch_threads(convert, stream, count / quanta_per_pack, first, array_of(quanta + first, count),
                 table, array_of(gradient + first, count));
}

int64_t square_parts(int64_t count) {
  constexpr int64_t max_parts = 1024;
  constexpr int64_t min_per_part = 4 * block_threads * wide;
  return std::min(max_parts, ceil_div(count, min_per_part));
}

void sum_squares(cudaStream_t stream, int64_t count, float* gradient, double* parts) {
  launch_blocks(sum_squares_in_parts, stream, square_parts(count), count, array_of(gradient, count),
                parts);
}

void apply_update(cudaStream_t stream, int64_t count, const UpdateRule& any_rule,
                  const Update& update, const UpdateArrays& arrays) {
  std::visit(
      [&](auto rule) {
        launch_threads(update_weights<decltype(rule)>, stream, count / wide, rule,
                       update.gradient_scale, update.weight_decay, arrays);
      },
      any_rule);
}

void move_moments(cudaStream_t stream, int64_t layer_count, const RunningMoments* layers,
                  const uint64_t* totals, float* buffers) {
  launch_blocks(move_layer_moments, stream, layer_count, layers, totals, buffers);
}

}  // namespace lockstep::cuda
