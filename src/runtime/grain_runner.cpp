#include "lockstep/runtime/grain_runner.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "lockstep/core/stopwatch.hpp"

namespace lockstep {
namespace {

void put_number(std::string& message, int64_t number) {
  message.append(reinterpret_cast<const char*>(&number), sizeof number);
}

void take_bytes(std::string_view& message, void* to, size_t count) {
  std::memcpy(to, message.data(), count);
  message.remove_prefix(count);
}

int64_t take_number(std::string_view& message) {
  int64_t number = 0;
  take_bytes(message, &number, sizeof number);
  return number;
}

Tensor take_tensor(std::string_view& message) {
  const auto type = static_cast<DType>(take_number(message));
  Shape shape(take_number(message));
  for (int64_t& extent : shape) {
    extent = take_number(message);
  }
  Tensor tensor = Tensor::zeros(type, shape);
  take_bytes(message, tensor.bytes.data(), tensor.bytes.size());
  return tensor;
}

// The graph's first input becomes u8, and a Lookup computes the floats that its readers had.
void take_samples_as_bytes(Graph& graph, const Tensor& byte_values) {
  const ValueId floats = graph.inputs[0];
  const ValueId bytes = graph.add_value({{graph.shape(floats), DType::u8}});
  const ValueId table = graph.add_value({{byte_values.shape}});
  graph.inputs[0] = bytes;
  const Node literal = {Literal{std::make_shared<const Tensor>(byte_values)}, {}, {table}, "input"};
  const Node lookup = {Lookup{}, {bytes, table}, {floats}, "input"};
  graph.nodes.insert(graph.nodes.begin(), {literal, lookup});
}

}  // namespace

GrainRunner::GrainRunner(const RankContext& context, const Model& model, Mode mode,
                         const Dataset& data, const Batches& batches)
    : context_(context), model_(model), mode_(mode), data_(data) {
  const int64_t device_default =
      program(data.largest_grain(batches.span(0, 0).samples)).default_grains_in_flight();
  const int64_t grains_per_rank = ceil_div(batches.grains_in(0), context.world.size());
  grains_in_flight_ = std::min(
      grains_per_rank, context.grains_in_flight > 0 ? context.grains_in_flight : device_default);
}

// A CPU uploads nothing, so its loader threads scale the samples ahead of the step.
bool GrainRunner::sends_bytes() const {
  return data_.info().byte_values && context_.device.info().kind != "cpu";
}

Graph GrainRunner::graph(const GrainShape& shape) const {
  Graph graph = model_.graph(shape, mode_);
  if (const std::optional<Tensor>& table = data_.info().byte_values; table && sends_bytes()) {
    take_samples_as_bytes(graph, *table);
  }
  return graph;
}

Program& GrainRunner::program(const GrainShape& shape) {
  for (const auto& [compiled_shape, program] : programs_) {
    if (compiled_shape == shape) {
      return *program;
    }
  }
  return *programs_.emplace_back(shape, context_.device.compile(graph(shape))).second;
}

Grain GrainRunner::read(const GrainSpan& span) const {
  Grain grain = sends_bytes() ? data_.read_bytes(span) : data_.read(span);
  for (const Field& output : model_.traits().batch_outputs) {
    if (mode_ == Mode::train && is_float(output.dtype)) {
      grain.inputs.push_back(Tensor::zeros(DType::f32, batched(span.samples, output.shape)));
      std::ranges::fill(grain.inputs.back().as<float>(), 1.0F);
    }
  }
  return grain;
}

void GrainRunner::read_ahead(Loader::Spans spans) {
  // One micro-batch is read while the previous one runs.
  const int depth = static_cast<int>(std::min<int64_t>(grains_in_flight_, 1 << 20));
  loader_.emplace(std::bind_front(&GrainRunner::read, this), std::move(spans),
                  context_.loader_threads, depth + context_.loader_threads);
}

void GrainRunner::run(int64_t grains, GrainOutputs* outputs, const Amend& amend) {
  for (; grains > 0; grains -= grains_in_flight_) {
    const Stopwatch waiting;
    std::vector<Grain> micro_batch(std::min(grains, grains_in_flight_));
    for (Grain& grain : micro_batch) {
      context_.world.heartbeat();
      grain = loader_->next();
      if (amend) {
        amend(grain);
      }
    }
    data_wait_ += waiting.seconds();

    const bool is_last = grains <= grains_in_flight_;
    GrainOutputs results(outputs != nullptr ? micro_batch.size() : 0);
    std::vector<GrainJob> jobs(micro_batch.size());
    for (size_t i = 0; i < jobs.size(); ++i) {
      jobs[i] = {&program(micro_batch[i].shape()), &micro_batch[i],
                 outputs != nullptr ? &results[i] : nullptr, is_last};
    }
    context_.device.run(jobs);
    for (std::vector<Tensor>& result : results) {
      outputs->push_back(std::move(result));
    }
  }
}

// The outputs travel as bytes: for each grain its count of tensors, and for each tensor its dtype,
// rank, shape and elements.
GrainOutputs gather_outputs(World& world, const GrainOutputs& own) {
  std::string sent;
  for (const std::vector<Tensor>& tensors : own) {
    put_number(sent, std::ssize(tensors));
    for (const Tensor& tensor : tensors) {
      put_number(sent, static_cast<int64_t>(tensor.dtype));
      put_number(sent, std::ssize(tensor.shape));
      for (const int64_t extent : tensor.shape) {
        put_number(sent, extent);
      }
      sent.append(reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size());
    }
  }
  // Ranks hold consecutive grains, so their order is the batch's.
  GrainOutputs all;
  for (std::string_view message : world.gather(sent)) {
    while (!message.empty()) {
      for (Tensor& tensor : all.emplace_back(take_number(message))) {
        tensor = take_tensor(message);
      }
    }
  }
  return all;
}

Range own_grains(const World& world, const Batches& batches, int64_t step) {
  return even_range(batches.grains_in(step), world.size(), world.rank());
}

Loader::Spans own_spans(const World& world, const Batches& batches, int64_t first_step,
                        int64_t end_step) {
  // No step is larger than the first, so a rank that is idle in that one has nothing to read.
  if (own_grains(world, batches, 0).count == 0) {
    end_step = first_step;
  }
  return [&world, batches, end_step, step = first_step,
          done = int64_t{0}]() mutable -> std::optional<GrainSpan> {
    for (; step < end_step; ++step, done = 0) {
      const Range own = own_grains(world, batches, step);
      if (done < own.count) {
        return batches.span(step, own.first + done++);
      }
    }
    return std::nullopt;
  };
}

}  // namespace lockstep
