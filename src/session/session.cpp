#include "lockstep/session/session.hpp"

#include <algorithm>
#include <filesystem>
#include <utility>

#include "lockstep/checkpoint/first_tokenizer.hpp"
#include "lockstep/checkpoint/resume.hpp"
#include "lockstep/checkpoint/state.hpp"
#include "lockstep/models/registry.hpp"
#include "lockstep/session/memory.hpp"
#include "lockstep/train/calibrate.hpp"
#include "session/run_loader.hpp"

namespace lockstep {

int64_t complete_recipe(Recipe& recipe, const Layout& layout) {
  resolve_batch(recipe, layout);
  resolve(recipe);
  resolve_model(recipe.model);
  // The stored recipe must mean the same from any working directory, and after a file is gone.
  const auto make_absolute = [](std::string& path) {
    if (!path.empty()) {
      path = std::filesystem::absolute(path);
    }
  };
  recipe.data.path = with_absolute_paths(recipe.data.path);
  make_absolute(recipe.model.init_from);
  make_absolute(recipe.model.text.tokenizer);
  if (recipe.model.is_onnx()) {
    make_absolute(recipe.model.name);
  }
  return grains_in_flight(layout, recipe);
}

Session::Session(World& world, Recipe recipe, SessionOptions options)
    : world_(world), options_(std::move(options)), run_{RunFolder(options_.folder)} {
  const bool has_folder = !options_.folder.empty();
  options_.hardware.layout.ranks = world_.size();

  // 1. The recipe, the data and the model.
  RunLoader loader(world_, run_);
  const std::optional<RunRecord>& stored = loader.stored();
  const Assets assets = stored ? stored->assets : first_tokenizer(world_, recipe.model);
  world_.together([&] {
    if (stored) {
      inherit(*stored, recipe);
    }
    open_training_data(std::move(recipe), assets);
    if (has_folder) {
      open_validation_data();
    }
  });

  // 2. The record and the weights, on the host.
  if (has_folder) {
    loader.pin_initial_weights(*plan_);
    loader.make_record(*plan_, validation_.get(), options_);
  } else {
    run_.record = new_record(*plan_, "");
  }
  loader.load_state(*plan_);

  // 3. The device.
  hardware_ = options_.shared_hardware
                  ? *options_.shared_hardware
                  : open_hardware(world_, options_.hardware, plan_->recipe.precision);
  load_device();
  if (!stored) {
    calibrate(context(), *plan_, loader.to_calibrate(), run_.state);
  }
  const std::vector<std::string> machines = world_.gather(machine_fingerprint(*hardware_.device));
  if (!was_already_finished()) {
    record_machines(run_.record, machines);
  }
  warnings_ = loader.warnings();

  // 4. The first write.
  if (has_folder) {
    run_root_io(world_, [&] {
      loader.lock_and_prepare_folder();
      open_logs();
    });
  } else {
    run_.state = {};  // only checkpoints need the host's copy
  }
}

Session::Session(World& world, const Checkpoint& checkpoint, const HardwareOptions& hardware)
    : world_(world), options_{.hardware = hardware}, run_{RunFolder(""), checkpoint.record} {
  RunRecord& record = run_.record;
  broadcast_record(world_, record);
  world_.together(
      [&] { inference_model_.emplace(make_model(record.recipe, record.shapes, record.assets)); });
  grains_in_flight_ = ceil_div(hardware.layout.micro_batch, record.recipe.grain);

  ModelState state;
  world_.on_root([&] { state = restored_state(model(), {}, checkpoint); });
  broadcast_state(world_, model().spec(), 0, state);
  hardware_ = open_hardware(world_, hardware, record.recipe.precision);
  world_.together([&] { hardware_.device->load(model().spec(), state); });
}

// Fills in what a resumed run takes from its checkpoint.
void Session::inherit(const RunRecord& stored, Recipe& recipe) {
  resumed_step_ = stored.step;
  if (options_.recipe_on_resume) {
    recipe = options_.recipe_on_resume(stored.recipe);
  }
  if (recipe.batch == 0) {
    recipe.batch = stored.recipe.batch;
  }
  options_.validation_data = options_.validation_data.value_or(stored.validation_data);
  // A requeued command has to work on any number of ranks, so its accumulation is only a limit.
  Layout& layout = options_.hardware.layout;
  const int64_t grain = recipe.grain > 0 ? recipe.grain : stored.recipe.grain;
  const int64_t grains_per_rank = ceil_div(ceil_div(recipe.batch, grain), layout.ranks);
  layout.accumulate = layout.micro_batch > 0 ? 0 : std::min(layout.accumulate, grains_per_rank);
}

void Session::open_training_data(Recipe recipe, const Assets& assets) {
  grains_in_flight_ = complete_recipe(recipe, layout());
  plan_ = open_plan(recipe, assets);
  check_memory(*plan_, world_, options_.hardware.device);
  check_thresholds(options_.loop.monitor, plan_->model);
}

void Session::open_validation_data() {
  const DataInfo& info = plan_->data->info();
  const std::string path = options_.validation_data.value_or("");
  if (path.empty() && !info.has_held_out_part) {
    return;
  }
  Recipe recipe = plan_->recipe;
  recipe.data.path = path.empty() ? recipe.data.path : path;
  validation_ = open_matching_data(recipe, model(), info.class_names, info.feature_names,
                                   path.empty() ? DataUse::held_out : DataUse::evaluation);
}

void Session::load_device() {
  trainer_.reset();  // its programs belong to the model that the device held before
  world_.together([&] {
    hardware_.device->load(model().spec(), run_.state);
    trainer_.emplace(context(), *plan_, validation_.get(), options_.loop, run_, observers_);
  });
}

void Session::open_logs() {
  const RunRecord& record = run_.record;
  const LogPlan log_plan = {.start_step = record.step,
                            .keeps_validation = record.validated_step == record.step,
                            .every = options_.log_every,
                            .total_steps = record.total_steps,
                            .monitor_every = options_.loop.monitor.every};
  observers_.add(metrics_log_.emplace(run_.folder.metrics_path(), log_plan));
  observers_.add(tensorboard_log_.emplace(run_.folder.tensorboard_path(), log_plan,
                                          recipe_text(record.recipe)));
}

void Session::require_folder() const {
  if (options_.folder.empty()) {
    fail("a session without a run folder cannot save checkpoints");
  }
}

void Session::save() {
  require_folder();
  trainer().save();
}

// Exit code 2 promises that nothing was trained, so a bad sample found on the way is a failure.
Outcome Session::train(const Deadline& deadline) {
  require_folder();
  try {
    return trainer().train(deadline);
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
  return open_matching_data(recipe, model(), record().class_names, record().feature_names, use);
}

Evaluation Session::evaluate(const Dataset& data) {
  Evaluation evaluation = Evaluator(context(), model(), data, record().recipe.grain).run().value();
  evaluation.step = record().step;
  return evaluation;
}

void Session::predict(const Dataset& data, const std::function<void(const Tensor&)>& sink) {
  lockstep::predict(context(), model(), data, record().recipe.grain, sink);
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
