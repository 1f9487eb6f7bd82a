#include "session/run_loader.hpp"

#include <filesystem>
#include <future>
#include <utility>

#include "lockstep/checkpoint/resume.hpp"
#include "lockstep/checkpoint/state.hpp"

namespace lockstep {
namespace {

// A relative path may resolve elsewhere once its file is deleted, so then only the names count.
bool names_same_file(const std::filesystem::path& path, const std::filesystem::path& stored) {
  const auto name = [](const std::filesystem::path& whole) {
    return (whole / "").parent_path().filename();
  };
  std::error_code unreadable;
  return path.native() == stored.native() ||
         (!std::filesystem::exists(path, unreadable) && name(path) == name(stored));
}

// Each node may have its own copy of the recipe and the data. Their paths may differ.
void check_ranks_agree(World& world, const TrainingPlan& plan, const std::string& fingerprints) {
  std::string inputs = fingerprints;
  for (const OptionValue& option : recipe_values(plan.recipe)) {
    const bool is_path = only_locates_data(option.name) || option.name == "init-from" ||
                         option.name == "tokenizer" ||
                         (option.name == "model" && plan.recipe.model.is_onnx());
    inputs += is_path ? "" : option.value + "\n";
  }
  for (const auto& [name, bytes] : plan.model.assets()) {
    inputs += bytes;
  }
  std::string root_inputs = inputs;
  world.broadcast(root_inputs);
  world.together([&] {
    if (inputs != root_inputs) {
      refuse("the recipe or the data here differs from rank 0's; give every node the same files");
    }
  });
}

}  // namespace

void run_root_io(World& world, const std::function<void()>& action) {
  world.on_root([&] {
    std::future<void> work = std::async(std::launch::async, action);
    world.wait_for_disk(
        [&] { return work.wait_for(std::chrono::seconds(0)) == std::future_status::ready; },
        [] { return 0; }, "the run folder");
    work.get();
  });
}

RunLoader::RunLoader(World& world, RunState& run) : world_(world), run_(run) {
  if (run_.folder.path().empty()) {
    return;
  }
  run_root_io(world_, [&] { newest_ = run_.folder.newest_checkpoint(); });
  uint32_t resumes = newest_.checkpoint ? 1 : 0;
  world_.max({&resumes, 1});
  if (resumes != 0) {
    stored_ = newest_.checkpoint ? newest_.checkpoint->record : RunRecord{};
    broadcast_record(world_, *stored_);
  }
}

void RunLoader::pin_initial_weights(TrainingPlan& plan) {
  ModelRecipe& model = plan.recipe.model;
  if (model.init_from.empty() || !model.init_hash.empty()) {
    return;
  }
  run_root_io(world_, [&] {
    const ModelRecipe before = stored_ ? stored_->recipe.model : ModelRecipe();
    if (!before.init_from.empty() && names_same_file(model.init_from, before.init_from)) {
      model.init_from = before.init_from;
      model.init_hash = before.init_hash;
    } else {
      model.init_hash = load_initial_weights(plan);
    }
  });
  world_.broadcast(model.init_from);
  world_.broadcast(model.init_hash);
}

// Returns the weights' hash.
std::string RunLoader::load_initial_weights(const TrainingPlan& plan) {
  FirstWeights first = first_weights(plan.model, plan.recipe);
  run_.state = std::move(first.state);
  to_calibrate_ = std::move(first.to_calibrate);
  weight_warnings_ = std::move(first.warnings);
  return first.hash;
}

void RunLoader::make_record(const TrainingPlan& plan, const Dataset* validation,
                            const SessionOptions& options) {
  std::string data_fingerprint;
  std::string validation_fingerprint;
  world_.together([&] {
    data_fingerprint = plan.data->fingerprint();
    validation_fingerprint = validation != nullptr ? validation->fingerprint() : "";
  });
  check_ranks_agree(world_, plan, data_fingerprint + validation_fingerprint);
  RunRecord& record = run_.record;
  world_.together([&] {
    record = stored_ ? resumed_record(*stored_, plan, data_fingerprint, options.accept_changes)
                     : new_record(plan, data_fingerprint);
  });
  const std::string validation_path = options.validation_data.value_or("");
  record.validation_data = validation_path.empty() ? "" : with_absolute_paths(validation_path);
  // The validation set changed, so the stored best loss is no longer comparable.
  if (validation != nullptr && validation_fingerprint != record.validation_fingerprint) {
    record.validation_fingerprint = validation_fingerprint;
    record.best_step = -1;
  }
  // The alerts' ranges only hold for the same recipe and data, so a new departure resets them.
  if (stored_ && record.departures.size() == stored_->departures.size()) {
    record.alerts = stored_->alerts;
    if (recipe_changes(stored_->recipe, record.recipe).empty()) {
      run_.saved_step = record.step;
    }
  }
}

void RunLoader::load_state(const TrainingPlan& plan) {
  const std::vector<SlotSpec> slots = optimizer_slots(plan.recipe.optimizer);
  world_.on_root([&] {
    if (newest_.checkpoint) {
      run_.state = restored_state(plan.model, slots, *newest_.checkpoint);
      run_.history = std::move(newest_.checkpoint->history);
      run_.saved_hash = newest_.checkpoint->state_hash;
      newest_.checkpoint.reset();
    } else if (run_.state.parameters.empty()) {  // else pin_initial_weights() has loaded them
      load_initial_weights(plan);
    }
  });
  broadcast_state(world_, plan.model.spec(), slots.size(), run_.state);
}

void RunLoader::lock_and_prepare_folder() {
  const RunFolder& folder = run_.folder;
  run_.lock = std::make_unique<RunLock>(folder.path());
  if (folder.checkpoint_steps() != newest_.steps) {
    refuse("another run wrote to {} while this one started; run the command again", folder.path());
  }
  folder.prepare(run_.record.step, run_.record.recipe);
  // The previous job may have been killed after its save, but before it marked the best.
  folder.mark_best(run_.record);
}

std::vector<std::string> RunLoader::warnings() const {
  std::vector<std::string> all = weight_warnings_;
  for (const std::string& fault : newest_.faults) {
    all.push_back(fault + "; it is set aside, and an older checkpoint is used");
  }
  const std::vector<Departure>& departures = run_.record.departures;
  for (size_t i = stored_ ? stored_->departures.size() : 0; i < departures.size(); ++i) {
    all.push_back(fmt::format("from step {}: {}", departures[i].step, departures[i].text));
  }
  return all;
}

}  // namespace lockstep
