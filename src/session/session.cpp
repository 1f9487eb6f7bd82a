#include "lockstep/session/session.hpp"

#include <algorithm>

#include "lockstep/checkpoint/state.hpp"
#include "lockstep/models/registry.hpp"

namespace lockstep {

Session::Session(World& world, const Checkpoint& checkpoint, const HardwareOptions& hardware)
    : world_(world), options_{.hardware = hardware}, run_{RunFolder(""), checkpoint.record} {
  RunRecord& record = run_.record;
  broadcast_record(world_, record);
  world_.together(
      [&] { inference_model_.emplace(make_model(record.recipe, record.shapes, record.assets)); });
  grains_in_flight_ = ceil_div(hardware.layout.micro_batch, record.recipe.grain);

  ModelState state;
  world_.on_root([&] {
    state = restored_state(model(), {}, checkpoint);
    state.average = {};
  });
  broadcast_state(world_, model().spec(), 0, state);
  hardware_ = open_hardware(world_, hardware, record.recipe.precision);
  world_.together([&] { hardware_.device->load(model().spec(), state); });
}

void Session::load_device() {
  trainer_.reset();  // its programs belong to the model that the device held before
  world_.together([&] {
    hardware_.device->load(model().spec(), run_.state);
    trainer_.emplace(context(), *plan_, validation_.get(), options_.loop, run_, observers_);
  });
}

Trainer& Session::saving_trainer() {
  if (options_.folder.empty()) {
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
  } catch (const SharedError& error) {
    const bool diverged = error.code() == ExitCode::diverged;
    throw SharedError(diverged ? ExitCode::diverged : ExitCode::failure, error.what());
  } catch (const Error& error) {
    throw Error(ExitCode::failure, error.what());
  }
}

void Session::reload() {
  hardware_.device->store(run_.state);
  load_device();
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
  ModelState state;
  hardware_.device->store(state);
  const std::vector<SlotSpec> slots = optimizer_slots(plan().recipe.optimizer);
  const int64_t& step = record().step;
  return lockstep::state_hash(step, name_tensors(model().spec(), state, slots, step));
}

}  // namespace lockstep
