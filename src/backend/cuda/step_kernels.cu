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

KERNEL convert(int64_t packs, Array<uint64_t> quanta, QuantumTable table, Array<float> gradient) {
  if (thread_index() < packs) {
    const int64_t at = thread_index() * quanta_per_pack;
    const int32_t parameter = table.parameter_by_chunk[at / floats_per_chunk];
    const double quantum = table.quantum_by_parameter[parameter];
    const auto words = load<quanta_per_pack>(quanta, at);
    store<quanta_per_pack, float>(
        gradient, at, {{from_quanta(words[0], quantum), from_quanta(words[1], quantum)}});
  }
}

KERNEL add_word_packs(int64_t packs, Array<uint64_t> sums, Array<uint64_t> terms) {
  if (thread_index() < packs) {
    const int64_t at = thread_index() * quanta_per_pack;
    const auto a = load<quanta_per_pack>(sums, at);
    const auto b = load<quanta_per_pack>(terms, at);
    store<quanta_per_pack, uint64_t>(sums, at, {{a[0] + b[0], a[1] + b[1]}});
  }
}

KERNEL digest_words(int64_t count, int64_t first, Array<uint64_t> words, AddAtomically add) {
  const int64_t step = int64_t{gridDim.x} * block_threads;
  uint64_t sum = 0;
  for (int64_t at = thread_index(); at < count; at += step) {
    sum += digest_term(first + at, words[at]);
  }
  sum = reduce_block(sum, Plus{});
  if (threadIdx.x == 0) {
    add(0, sum);
  }
}

// The parts follow from the spec, which fixes each thread's elements and so the order. A last pack
// may reach into the tensor's padding, which is zero.
KERNEL sum_squares_in_parts(const TensorPart* table, UnconvertedSums from, Array<float> gradient,
                            double* squares) {
  const TensorPart part = table[blockIdx.x];
  const double quantum = from.quanta.data != nullptr ? from.quantum_by_parameter[part.tensor] : 0;
  double sum = 0;
  for (int at = static_cast<int>(threadIdx.x) * wide; at < part.floats;
       at += block_threads * wide) {
    Pack<wide> values;
    if (from.quanta.data == nullptr) {
      values = load<wide>(gradient, part.first + at);
    } else {
      for (int i = 0; i < wide; i += quanta_per_pack) {
        const auto words = load<quanta_per_pack>(from.quanta, part.first + at + i);
        values[i] = from_quanta(words[0], quantum);
        values[i + 1] = from_quanta(words[1], quantum);
      }
      store<wide, float>(gradient, part.first + at, values);
    }
    for (int i = 0; i < wide; ++i) {
      sum += static_cast<double>(values[i]) * values[i];
    }
  }
  sum = reduce_block(sum, Plus{});
  if (threadIdx.x == 0) {
    squares[blockIdx.x] = sum;
  }
}

// The block of each tensor's first part does the work.
KERNEL sum_parts_of_tensors(const TensorPart* table, const double* by_part, double* by_tensor) {
  const TensorPart part = table[blockIdx.x];
  if (part.first_part != static_cast<int32_t>(blockIdx.x)) {
    return;
  }
  double sum = 0;
  for (int64_t other = threadIdx.x; other < part.parts; other += block_threads) {
    sum += by_part[part.first_part + other];
  }
  sum = reduce_block(sum, Plus{});
  if (threadIdx.x == 0) {
    by_tensor[part.tensor] = sum;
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

struct LayerwiseArguments {
  int64_t first_part;  // that of block 0
  float gradient_scale;
  float weight_decay;
  const TensorPart* table;
  PartSquares* squares;
};

// The parts follow from the spec, which fixes each thread's elements and so the order.
template <class Rule>
KERNEL measure_part(Rule rule, LayerwiseArguments given, UpdateArrays arrays) {
  const TensorPart part = given.table[given.first_part + blockIdx.x];
  PartSquares sum = {};
  for (int64_t at = part.first + threadIdx.x; at < part.first + part.floats; at += block_threads) {
    const float weight = arrays.parameters[at];
    const double measured =
        rule.measure(weight, arrays.gradient[at] * given.gradient_scale, given.weight_decay,
                     arrays.slots[0][at], Rule::slots > 1 ? arrays.slots[1][at] : 0.0F);
    sum = sum + PartSquares{static_cast<double>(weight) * weight, measured * measured};
  }
  sum = reduce_block(sum, Plus{});
  if (threadIdx.x == 0) {
    given.squares[given.first_part + blockIdx.x] = sum;
  }
}

// Every block of a tensor adds its parts in the same order, and so gets the same ratio.
template <class Rule>
KERNEL update_part(Rule rule, LayerwiseArguments given, UpdateArrays arrays) {
  const TensorPart part = given.table[given.first_part + blockIdx.x];
  PartSquares sum = {};
  for (int64_t other = threadIdx.x; other < part.parts; other += block_threads) {
    sum = sum + given.squares[part.first_part + other];
  }
  sum = reduce_block(sum, Plus{});
  const float decay = part.decays ? given.weight_decay : 0.0F;
  const float trust = trust_ratio(rule, sum.of_weights, sum.of_measured, part.decays, decay);
  for (int64_t at = part.first + threadIdx.x; at < part.first + part.floats; at += block_threads) {
    float unused = 0;
    rule(arrays.parameters[at], arrays.gradient[at] * given.gradient_scale, decay,
         arrays.slots[0][at], Rule::slots > 1 ? arrays.slots[1][at] : unused, trust);
  }
}

struct MoveAverage {
  static constexpr bool changes_weights = false;
  float share;

  __device__ void operator()(float& weight, float& average) const {
    average = moved_average(average, weight, share);
  }
};

struct SwapAverage {
  static constexpr bool changes_weights = true;

  __device__ void operator()(float& weight, float& average) const {
    const float old = weight;
    weight = average;
    average = old;
  }
};

template <class Visit>
KERNEL pair_parameters(int64_t packs, Array<float> parameters, Array<float> average, Visit visit) {
  if (thread_index() >= packs) {
    return;
  }
  const int64_t at = thread_index() * wide;
  Pack<wide> weights = load<wide>(parameters, at);
  Pack<wide> averages = load<wide>(average, at);
  for (int i = 0; i < wide; ++i) {
    visit(weights[i], averages[i]);
  }
  store(average, at, averages);
  if (Visit::changes_weights) {
    store(parameters, at, weights);
  }
}

// A block for each layer.
template <class Visit>
KERNEL pair_moments(const RunningMoments* layers, float* buffers, float* average, Visit visit) {
  const RunningMoments layer = layers[blockIdx.x];
  for (int64_t channel = threadIdx.x; channel < layer.channels; channel += block_threads) {
    visit_averaged_moments(layer, channel, buffers, average, visit);
  }
}

template <class Visit>
void pair_with_average(cudaStream_t stream, const AveragedArrays& arrays, Visit visit) {
  launch_threads(pair_parameters<Visit>, stream, arrays.parameters.bytes / bytes_of<float>(wide),
                 arrays.parameters, arrays.average, visit);
  launch_blocks(pair_moments<Visit>, stream, arrays.layer_count, arrays.layers, arrays.buffers,
                arrays.average.data, visit);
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

void convert_quanta(cudaStream_t stream, int64_t count, uint64_t* quanta, QuantumTable table,
                    float* gradient) {
  launch_threads(convert, stream, count / quanta_per_pack, array_of(quanta, count), table,
                 array_of(gradient, count));
}

void add_words(cudaStream_t stream, int64_t count, uint64_t* sums, uint64_t* terms) {
  launch_threads(add_word_packs, stream, count / quanta_per_pack, array_of(sums, count),
                 array_of(terms, count));
}

void add_to_digest(cudaStream_t stream, int64_t first, int64_t count, uint64_t* words,
                   uint64_t* digest) {
  launch_blocks(digest_words, stream, ceil_div(count, ParameterChunk::max_floats), count, first,
                array_of(words, count), AddAtomically{digest});
}

std::vector<TensorPart> tensor_parts(const ModelSpec& spec, const StateLayout& layout) {
  std::vector<TensorPart> parts;
  for (const ParameterChunk& chunk : parameter_chunks(spec)) {
    const TensorSpec& tensor = spec.parameters[chunk.parameter];
    const int64_t earlier = (chunk.range.first - tensor.offset) / ParameterChunk::max_floats;
    parts.push_back(
        {chunk.range.first - layout.own().first, static_cast<int32_t>(chunk.range.count),
         static_cast<int32_t>(chunk.parameter), static_cast<int32_t>(std::ssize(parts) - earlier),
         static_cast<int32_t>(ceil_div(tensor.size(), ParameterChunk::max_floats)), tensor.decays});
  }
  return parts;
}

void sum_squares(cudaStream_t stream, Range parts, const TensorPart* table, UnconvertedSums from,
                 Array<float> gradient, double* squares) {
  launch_blocks(sum_squares_in_parts, stream, parts.count, table + parts.first, from, gradient,
                squares + parts.first);
}

void sum_by_tensor(cudaStream_t stream, int64_t parts, const TensorPart* table,
                   const double* by_part, double* by_tensor) {
  launch_blocks(sum_parts_of_tensors, stream, parts, table, by_part, by_tensor);
}

void apply_update(cudaStream_t stream, int64_t count, const UpdateRule& any_rule,
                  const Update& update, const UpdateArrays& arrays) {
  std::visit(
      [&]<class Rule>(Rule rule) {
        if constexpr (!Layerwise<Rule>) {
          launch_threads(update_weights<Rule>, stream, count / wide, rule, update.gradient_scale,
                         update.weight_decay, arrays);
        }
      },
      any_rule);
}

void apply_layerwise_rule(cudaStream_t stream, LayerwiseStage stage, Range parts,
                          const UpdateRule& any_rule, const Update& update,
                          const UpdateArrays& arrays, const TensorPart* table,
                          PartSquares* squares) {
  const LayerwiseArguments arguments = {parts.first, update.gradient_scale, update.weight_decay,
                                        table, squares};
  std::visit(
      [&]<class Rule>(Rule rule) {
        if constexpr (Layerwise<Rule>) {
          launch_blocks(stage == LayerwiseStage::measure ? measure_part<Rule> : update_part<Rule>,
                        stream, parts.count, rule, arguments, arrays);
        }
      },
      any_rule);
}

void move_average(cudaStream_t stream, const AveragedArrays& arrays, float share) {
  pair_with_average(stream, arrays, MoveAverage{share});
}

void swap_average(cudaStream_t stream, const AveragedArrays& arrays) {
  pair_with_average(stream, arrays, SwapAverage{});
}

void move_moments(cudaStream_t stream, int64_t layer_count, const RunningMoments* layers,
                  const uint64_t* totals, float* buffers) {
  launch_blocks(move_layer_moments, stream, layer_count, layers, totals, buffers);
}

}  // namespace lockstep::cuda
