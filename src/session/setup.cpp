// Sets a training session up, new or from its run folder. Every check comes before the first write.

#include <algorithm>
#include <filesystem>
#include <utility>

#include "lockstep/checkpoint/moved_run.hpp"
#include "lockstep/checkpoint/run_folder.hpp"
#include "lockstep/checkpoint/state.hpp"
#include "lockstep/import/aten/captured.hpp"
#include "lockstep/models/registry.hpp"
#include "lockstep/report/logs.hpp"
#include "lockstep/session/session.hpp"
#include "session/root_io.hpp"

namespace lockstep {
namespace {

// The record of rank 0's checkpoint, on every rank; none for a new run.
std::optional<RunRecord> stored_record(World& world, const std::optional<Checkpoint>& checkpoint) {
  uint32_t resumes = checkpoint ? 1 : 0;
  world.max({&resumes, 1});
  if (resumes == 0) {
    return std::nullopt;
  }
  RunRecord record = checkpoint ? checkpoint->record : RunRecord{};
  broadcast_record(world, record);
  return record;
}

// A relative path may resolve elsewhere once its file is deleted, so then only the names count.
bool names_same_file(const std::filesystem::path& path, const std::filesystem::path& stored) {
  const auto name = [](const std::filesystem::path& whole) {
    return (whole / "").parent_path().filename();
  };
  std::error_code unreadable;
  return path.native() == stored.native() ||
         (!std::filesystem::exists(path, unreadable) && name(path) == name(stored));
}

// Puts the hash of --init-from into the recipe, so that other weights count as a change and a moved
// file does not. If rank 0 has to read the file for that, it leaves the weights in `first`.
void pin_initial_weights(World& world, TrainingPlan& plan, const ModelRecipe& before,
                         FirstWeights& first) {
  ModelRecipe& model = plan.recipe.model;
  if (model.init_from.empty() || !model.init_hash.empty()) {
    return;
  }
  run_root_io(world, [&] {
    if (!before.init_from.empty() && names_same_file(model.init_from, before.init_from)) {
      model.init_from = before.init_from;
      model.init_hash = before.init_hash;
    } else {
      first = first_weights(plan.model, plan.recipe);
      model.init_hash = first.hash;
    }
  });
  world.broadcast(model.init_from);
  world.broadcast(model.init_hash);
}

// Each node may have its own copy of the recipe and the data. Their paths may differ.
void check_ranks_agree(World& world, const TrainingPlan& plan, const std::string& fingerprints) {
  std::string inputs = fingerprints;
  for (const OptionValue& option : recipe_values(plan.recipe)) {
    const bool is_path = only_locates_data(option.name) || option.name == "init-from" ||
                         option.name == "tokenizer" ||
                         (option.name == "model" && plan.recipe.model.is_file());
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

// Data-dependent initialisation: computes the tensors that rank 0 names in `wanted` from the run's
// first grain, and writes them to its `state`, which the device holds too. Collective.
void calibrate(const RankContext& context, const TrainingPlan& plan,
               const std::vector<std::string>& wanted, ModelState& state) {
  const std::vector<std::string>& names = plan.model.traits().calibrated;
  std::vector<Tensor> values;
  std::unique_ptr<Program> program;
  context.device.begin({.sums_gradients = false});
  context.world.on_root([&] {
    const Grain grain = plan.data->read(plan.batches.span(0, 0));
    program = context.device.compile(plan.model.graph(grain.shape(), Mode::calibrate));
    const GrainJob first = {program.get(), &grain, &values};
    context.device.run({&first, 1});
  });
  context.device.finish();
  context.world.on_root([&] {
    for (size_t i = 0; i < names.size(); ++i) {
      if (std::ranges::count(wanted, names[i]) > 0) {
        std::ranges::copy(values[i].as<float>(),
                          tensor_in(state, plan.model.spec(), names[i]).begin());
      }
    }
    if (!is_finite(state)) {
      refuse(
          "the first grain gives this model first weights that are NaN or infinite; check the "
          "data");
    }
  });
}

}  // namespace

int64_t complete_recipe(Recipe& recipe, const Layout& layout) {
  if (recipe.grain == 0 && recipe.model.is_captured()) {
    recipe.grain = captured_grain(recipe.model.name);
  }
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
  if (recipe.model.is_file()) {
    make_absolute(recipe.model.name);
  }
  return grains_in_flight(layout, recipe);
}

Session::Session(World& world, Recipe recipe, SessionOptions options)
    : world_(world), options_(std::move(options)), run_{RunFolder(options_.folder)} {
  const bool has_folder = !options_.folder.empty();
  options_.hardware.layout.ranks = world_.size();

  // 1. The recipe, the data, the model, and a device that it fits on.
  NewestCheckpoint newest;  // on rank 0
  if (options_.replay_from && world_.is_root()) {
    newest = {options_.replay_from, {}, {options_.replay_from->record.step}};
  } else if (has_folder && !options_.replay_from) {
    run_root_io(world_, [&] { newest = run_.folder.newest_checkpoint(); });
  }
  const std::optional<RunRecord> stored = stored_record(world_, newest.checkpoint);
  const Inheritance inherited =
      stored ? Inheritance{stored->assets, stored->schema} : inherit_from_weights(world_, recipe);
  world_.together([&] {
    if (stored) {
      inherit(*stored, recipe);
      // The model's file gives the default grain, and a run outlives that file.
      if (recipe.grain == 0 && recipe.model.is_captured() &&
          !std::filesystem::exists(recipe.model.name)) {
        recipe.grain = stored->recipe.grain;
      }
    }
    grains_in_flight_ = complete_recipe(recipe, layout());
  });
  open_inputs(recipe, inherited);
  world_.together([&] {
    if (!stored) {
      check_inherited_schema(inherited.schema, plan_->data->info().schema, recipe);
    }
  });
  open_device();

  // 2. The record.
  FirstWeights first;  // on rank 0
  const std::string stored_recipe = newest.checkpoint ? newest.checkpoint->recipe_text : "";
  if (newest.checkpoint) {
    run_.history = std::move(newest.checkpoint->history);
  }
  if (has_folder) {
    pin_initial_weights(world_, *plan_, stored ? stored->recipe.model : ModelRecipe(), first);
    make_record(stored, newest.steps);
  } else {
    run_.record = new_record(*plan_, "");
  }
  const bool has_accepted_change =
      stored && run_.record.departures.size() > stored->departures.size();

  // 3. The state.
  uint32_t has_saved_state = newest.checkpoint && !newest.checkpoint->state.empty() ? 1 : 0;
  world_.max({&has_saved_state, 1});
  std::vector<LazyTensor> tensors;  // on rank 0
  run_root_io(world_, [&] {
    if (has_saved_state != 0) {
      check_fits(model(), newest.checkpoint.value());
      tensors = newest.checkpoint.value().state;
      run_.saved_hash = newest.checkpoint.value().state_hash;
      return;
    }
    if (first.state.parameters.empty()) {
      first = first_weights(model(), plan_->recipe);
    }
    tensors = name_weights(model().spec(), first.state);
  });
  const std::vector<SlotSpec> slots = optimizer_slots(plan_->recipe.optimizer);
  allocate_state();
  load_state(world_, *hardware_.device, model().spec(), slots, tensors);
  if (has_saved_state == 0 && !model().traits().calibrated.empty()) {
    calibrate(context(), *plan_, first.to_calibrate, first.state);
    load_state(world_, *hardware_.device, model().spec(), slots, tensors);
  }
  first.state = {};
  make_trainer();
  const std::vector<std::string> machines = world_.gather(machine_fingerprint(*hardware_.device));
  if (!was_already_finished()) {
    record_machines(run_.record, machines);
  }

  warnings_.insert(warnings_.end(), first.warnings.begin(), first.warnings.end());
  for (const std::string& fault : newest.faults) {
    warnings_.push_back(fault + "; it is set aside, and an older checkpoint is used");
  }
  const std::vector<Departure>& departures = run_.record.departures;
  for (size_t i = stored ? stored->departures.size() : 0; i < departures.size(); ++i) {
    warnings_.push_back(fmt::format("from step {}: {}", departures[i].step, departures[i].text));
  }

  // 4. The first write.
  if (has_folder && !options_.replay_from) {
    run_root_io(world_, [&] { take_folder(newest.steps, stored_recipe); });
  }
  // This step's weights were not trained with the new recipe. So they are neither validated nor
  // saved with it, and their checkpoint stays as it is.
  if (has_accepted_change) {
    run_.record.validated_step = run_.record.step;
    run_.saved_step = run_.record.step;
  }
}

// Fills in what a resumed run takes from its checkpoint.
void Session::inherit(const RunRecord& stored, Recipe& recipe) {
  resumed_step_ = stored.step;
  const MovedInputs moved(stored, options_.folder);
  using Prefer = MovedInputs::Prefer;
  if (options_.recipe_on_resume) {
    recipe = options_.recipe_on_resume(moved.recipe(stored.recipe, Prefer::new_place));
  }
  recipe = moved.recipe(recipe, Prefer::old_place);  // the run's recipe.ini has the old paths
  keep_inherited_options(stored.recipe, recipe);
  if (recipe.batch == 0) {
    recipe.batch = stored.recipe.batch;
  }
  // Runs of checkpoint formats 1 and 2 have a limit on sentences that their commands do not name.
  if (counts_tokens(stored.recipe) && recipe.model.text.context == 0) {
    recipe.model.text.context = stored.recipe.model.text.context;
  }
  options_.validation_data = options_.validation_data
                                 ? moved.path(*options_.validation_data, Prefer::old_place)
                                 : moved.path(stored.validation_data, Prefer::new_place);
  // A requeued command has to work on any number of ranks, so its accumulation is only a limit.
  Layout& layout = options_.hardware.layout;
  const int64_t grain = recipe.grain > 0 ? recipe.grain : stored.recipe.grain;
  const int64_t grains_per_rank = ceil_div(ceil_div(recipe.batch, grain), layout.ranks);
  layout.accumulate = layout.micro_batch > 0 ? 0 : std::min(layout.accumulate, grains_per_rank);
}

// Refuses a change of the recipe or the data, and ranks whose inputs differ. Rank 0 found the
// checkpoints `steps_found`.
void Session::make_record(const std::optional<RunRecord>& stored,
                          const std::vector<int64_t>& steps_found) {
  std::string data_fingerprint;
  std::string validation_fingerprint;
  world_.together([&] {
    data_fingerprint = plan_->data->fingerprint();
    validation_fingerprint = validation_ ? validation_->fingerprint() : "";
  });
  check_ranks_agree(world_, *plan_, data_fingerprint + validation_fingerprint);
  hash_files(stored.value_or(RunRecord()));
  const std::string changed_files = stored ? changed_data_files(*stored, data_fingerprint) : "";
  RunRecord& record = run_.record;
  world_.together([&] {
    record = stored ? resumed_record(*stored, *plan_, data_fingerprint, changed_files,
                                     options_.accept_changes)
                    : new_record(*plan_, data_fingerprint);
  });
  if (stored && record.best_step != stored->best_step) {
    warnings_.emplace_back(
        "the loss has changed its meaning, so the search for the best loss starts again");
  }
  record.data_files = run_.data_files.digest();
  record_validation(validation_fingerprint);
  world_.together([&] { record_validation_rules(); });
  record.relative_paths = paths_relative_to(options_.folder, record);
  record_keep(record, options_.loop.keep, steps_found, run_.history);  // only rank 0 prunes
  if (stored && stored->keep < 0 && options_.loop.keep < 0 && record.keep == 0 &&
      !was_already_finished()) {
    warnings_.emplace_back(
        "the release that began this run did not store --keep, so all checkpoints are kept; give "
        "--keep N once to prune");
  }
  // The alerts' ranges only hold for the same recipe and data, so a new departure resets them.
  if (stored && record.departures.size() == stored->departures.size()) {
    record.alerts = stored->alerts;
    const bool has_new_keep = options_.loop.keep >= 0 && options_.loop.keep != stored->keep;
    uint32_t needs_save = has_new_keep || !recipe_changes(stored->recipe, record.recipe).empty();
    world_.max({&needs_save, 1});  // the ranks' paths may differ
    if (needs_save == 0) {
      run_.saved_step = record.step;
    }
  }
}

// Locks the folder, which had the checkpoints `steps_found`, and opens its logs. For rank 0.
void Session::take_folder(const std::vector<int64_t>& steps_found,
                          const std::string& stored_recipe) {
  const RunRecord& record = run_.record;
  const RunFolder& folder = run_.folder;
  run_.lock = std::make_unique<RunLock>(folder.path());
  if (folder.checkpoint_steps() != steps_found) {
    refuse("another run wrote to {} while this one started; run the command again", folder.path());
  }
  std::ranges::copy(folder.prepare(record, stored_recipe), std::back_inserter(warnings_));
  plan_->data->write_cache();
  if (validation_) {
    validation_->write_cache();
  }
  // The previous job may have been killed after its save, but before it marked the best.
  folder.mark_best(record);
  const LogPlan log_plan = {.start_step = record.step,
                            .keeps_validation = record.validated_step == record.step,
                            .every = options_.log_every,
                            .total_steps = record.total_steps,
                            .monitor_every = options_.loop.monitor.every};
  metrics_log_ = open_metrics_log(folder.metrics_path(), log_plan);
  tensorboard_log_ =
      open_tensorboard_log(folder.tensorboard_path(), log_plan, recipe_text(record.recipe));
  observers_.add(*metrics_log_);
  observers_.add(*tensorboard_log_);
}

}  // namespace lockstep
