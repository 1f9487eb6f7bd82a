#include "lockstep/session/session.hpp"

#include <algorithm>

#include "lockstep/checkpoint/state.hpp"
#include "lockstep/models/registry.hpp"
#include "session/golden.hpp"

namespace lockstep {

Session::Session(World& world, const Checkpoint& checkpoint, const HardwareOptions& hardware)
    : world_(world), options_{.hardware = hardware}, run_{RunFolder(""), checkpoint.record} {
  RunRecord& record = run_.record;
  broadcast_record(world_, record);
  world_.together(
      [&] { inference_model_.emplace(make_model(record.recipe, record.shapes, record.assets)); });
  grains_in_flight_ = ceil_div(hardware.layout.micro_batch, record.recipe.grain);

  world_.on_root([&] { check_fits(model(), checkpoint); });
  hardware_ = open_hardware(world_, hardware, record.recipe.precision);
  const ModelSpec& spec = model().spec();
  world_.together([&] { hardware_.device->allocate(spec, {spec, {}}); });
  load_state(world_, *hardware_.device, spec, {}, checkpoint.state);
}

// Refuses a model that cannot fit, before anything of its size is allocated.
void Session::open_device() {
  const HardwareOptions& options = options_.hardware;
  hardware_ = options_.shared_hardware ? *options_.shared_hardware
                                       : open_hardware(world_, options, plan_->recipe.precision);
  const int64_t gpu_bytes =
      hardware_.is_gpu ? std::max<int64_t>(hardware_.device->info().memory_bytes, 1) : 0;
  RankResources resources = resources_of(options, gpu_bytes, world_.local_size());
  resources.threads = hardware_.threads;
  resources.grains_in_flight = grains_in_flight_;
  resources.saves = !options_.folder.empty() && !options_.replay_from;
  memory_plan_ = plan_memory(world_, *plan_, options, resources);
  world_.together([&] {
    if (!memory_plan_.obstacle.empty()) {
      refuse("{}", memory_plan_.obstacle);
    }
  });
  grains_in_flight_ = memory_plan_.grains_in_flight;
  options_.loop.saves_from_snapshot = memory_plan_.has_snapshot;
  if (!hardware_.is_gpu) {
    options_.loop.known_answers = [this] { return gives_golden_hashes(world_, hardware_.threads); };
  }
  if (world_.size() > 1 && !(hardware_.is_gpu && options.cuda.transport == Transport::nccl)) {
    const Range bucket = gradient_buckets(model().spec().parameter_floats, world_.size()).front();
    collectives_ = world_.choose_collectives(options.collectives, bucket.count);
  }
}

void Session::allocate_state() {
  trainer_.reset();  // its programs belong to the model that the device held before
  const ModelSpec& spec = model().spec();
  const StateLayout layout(
      spec, {optimizer_slots(plan_->recipe.optimizer).size(), spec.average_floats > 0,
             memory_plan_.sharding, world_.size(), world_.rank()});
  world_.together([&] { hardware_.device->allocate(spec, layout, {memory_plan_.recomputes}); });
}

void Session::make_trainer() {
  world_.together([&] {
    trainer_.emplace(context(), *plan_, validation_.get(), options_.loop, run_, observers_);
  });
}

Trainer& Session::saving_trainer() {
  if (options_.folder.empty() || options_.replay_from) {
    fail("a session without a run folder cannot save checkpoints");
  }
  return trainer();
}

// Exit code 2 promises that nothing was trained, so a bad sample found on the way is a failure.
Outcome Session::train(const Deadline& deadline) {
  try {
    return saving_trainer().train(deadline);
  } catch (const DataTouched&) {
    throw;
  } catch (const FaultyHardware&) {
    throw;
  } catch (const SharedError& error) {
    const bool diverged = error.code() == ExitCode::diverged;
    throw SharedError(diverged ? ExitCode::diverged : ExitCode::failure, error.what());
  } catch (const Error& error) {
    throw Error(ExitCode::failure, error.what());
  }
}

void Session::reload() {
  ModelState state;
  hardware_.device->store(state);
  allocate_state();
  hardware_.device->replace(state);
  make_trainer();
}

std::unique_ptr<Dataset> Session::open_data(const DataRecipe& source, DataUse use) const {
  Recipe recipe = record().recipe;
  recipe.data = source;
  return open_matching_data(recipe, model(), record().schema, use);
}

Evaluation Session::evaluate(const Dataset& data, const Measures& measures) {
  std::optional<Evaluator> evaluator;
  world_.together([&] { evaluator.emplace(context(), model(), data, measures); });
  Evaluation evaluation = evaluator->run().value();
  evaluation.step = record().step;
  return evaluation;
}

void Session::predict(const Dataset& data, const std::function<void(const Tensor&)>& sink) {
  const int64_t grain = record().recipe.grain;
  // Rounds of a few grains a rank keep the outputs in order and the memory flat. Their size must
  // be the same on every rank, so it cannot depend on a device's free memory.
  constexpr int64_t max_round_bytes = int64_t{1} << 28;
  const int64_t row_bytes = element_count(model().prediction_shape()) * byte_size(DType::f32);
  const int64_t wanted = grains_in_flight_ > 0 ? grains_in_flight_ : 64;
  const int64_t round =
      grain * std::clamp<int64_t>(max_round_bytes / (grain * row_bytes), 1, wanted * world_.size());
  const Batches rounds({.batch = round, .grain = grain, .epochs = 1}, data.info().samples);
  GrainRunner runner(context(), model(), Mode::predict, data, rounds);
  runner.read_ahead(own_spans(world_, rounds, 0, rounds.total_steps()));

  hardware_.device->begin({.sums_gradients = false});
  for (int64_t step = 0; step < rounds.total_steps(); ++step) {
    GrainOutputs own;
    runner.run(own_grains(world_, rounds, step).count, &own);
    for (const std::vector<Tensor>& outputs : gather_outputs(world_, own)) {
      if (world_.is_root()) {
        sink(outputs[0]);
      }
    }
  }
  model().check_assertions(hardware_.device->finish().totals, "in a prediction");
}

RankContext Session::context() const {
  return {world_, *hardware_.device, grains_in_flight_, hardware_.loader_threads};
}

std::string Session::state_hash() const {
  Device& device = *hardware_.device;
  const StateLayout& layout = device.layout();
  const auto read = [&](StateArray array, int64_t first, std::span<float> values) {
    device.read(array, first, values);
    for (const auto [range, owner] : layout.parts(array, {first, std::ssize(values)})) {
      if (layout.is_sharded()) {
        world_.broadcast(std::as_writable_bytes(values.subspan(range.first - first, range.count)),
                         owner);
      }
    }
    world_.heartbeat();
  };
  return lockstep::state_hash(record().step,
                              name_tensors(model().spec(), optimizer_slots(plan().recipe.optimizer),
                                           layout.has_average(), record().step, read));
}

}  // namespace lockstep
