#include "lockstep/runtime/grain_runner.hpp"

#include <algorithm>
#include <utility>

#include "lockstep/core/stopwatch.hpp"

namespace lockstep {

GrainRunner::GrainRunner(const RankContext& context, const Model& model, Mode mode,
                         const Dataset& data, const Batches& batches)
    : context_(context), model_(model), mode_(mode), data_(data) {
  const int64_t device_default =
      program(data.largest_grain(batches.span(0, 0).samples)).default_grains_in_flight();
  const int64_t grains_per_rank = ceil_div(batches.grains_in(0), context.world.size());
  grains_in_flight_ = std::min(
      grains_per_rank, context.grains_in_flight > 0 ? context.grains_in_flight : device_default);
}

Program& GrainRunner::program(const GrainShape& shape) {
  for (const auto& [compiled_shape, program] : programs_) {
    if (compiled_shape == shape) {
      return *program;
    }
  }
  return *programs_.emplace_back(shape, context_.device.compile(model_.graph(shape, mode_))).second;
}

void GrainRunner::read_ahead(Loader::Spans spans) {
  // One micro-batch is read while the previous one runs.
  const int depth = static_cast<int>(std::min<int64_t>(grains_in_flight_, 1 << 20));
  loader_.emplace(data_, std::move(spans), context_.loader_threads,
                  depth + context_.loader_threads);
}

void GrainRunner::run(int64_t grains, GrainOutputs* outputs) {
  for (; grains > 0; grains -= grains_in_flight_) {
    run_micro_batch(std::min(grains, grains_in_flight_), grains <= grains_in_flight_, outputs);
  }
}

void GrainRunner::run_micro_batch(int64_t grains, bool is_last, GrainOutputs* outputs) {
  const Stopwatch waiting;
  std::vector<Grain> micro_batch(grains);
  for (Grain& grain : micro_batch) {
    context_.world.heartbeat();
    grain = loader_->next();
  }
  data_wait_ += waiting.seconds();

  GrainOutputs results(outputs != nullptr ? grains : 0);
  std::vector<GrainJob> jobs(grains);
  for (int64_t i = 0; i < grains; ++i) {
    jobs[i] = {&program(micro_batch[i].shape()), &micro_batch[i],
               outputs != nullptr ? &results[i] : nullptr, is_last};
  }
  context_.device.run(jobs);
  for (std::vector<Tensor>& result : results) {
    outputs->push_back(std::move(result));
  }
}

double GrainRunner::take_data_wait() {
  return std::exchange(data_wait_, 0);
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
