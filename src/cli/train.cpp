// Sets a run up, fresh or from its folder, and hands it to the trainer. Every check comes before
// the first write.

#include <algorithm>
#include <filesystem>
#include <future>
#include <numeric>

#include "cli/command_line.hpp"
#include "cli/memory.hpp"
#include "cli/train_options.hpp"
#include "lockstep/checkpoint/first_tokenizer.hpp"
#include "lockstep/checkpoint/resume.hpp"
#include "lockstep/checkpoint/state.hpp"
#include "lockstep/core/text.hpp"
#include "lockstep/report/observers.hpp"
#include "lockstep/train/calibrate.hpp"

namespace lockstep {
namespace {

// A relative path may lead elsewhere once its file is gone, so then only the names are compared.
bool is_gone_namesake(const std::filesystem::path& path, const std::filesystem::path& stored) {
  const auto name = [](const std::filesystem::path& whole) {
    return (whole / "").parent_path().filename();
  };
  std::error_code unreadable;
  return !std::filesystem::exists(path, unreadable) && name(path) == name(stored);
}

class TrainCommand {
 public:
  explicit TrainCommand(const Invocation& invocation)
      : invocation_(invocation),
        world_(invocation.world),
        line_(invocation, train_settings(options_)),
        run_{RunFolder(options_.out)},
        stream_(options_.json ? stderr : stdout) {}

  ExitCode run() {
    world_.set_hang_timeout(options_.hardware.hang_timeout);
    find_checkpoint();
    const Assets assets =
        stored_ ? stored_->assets : first_tokenizer(world_, options_.recipe.model);
    world_.together([&] { open_data(assets); });
    pin_first_weights();
    settle_record();
    load_state();

    const Hardware hardware = take_hardware(world_, options_.hardware, job_->recipe.precision);
    const RankContext context = {world_, *hardware.device, grains_in_flight_,
                                 hardware.loader_threads};
    std::optional<Stepper> stepper;
    std::optional<Evaluator> evaluator;
    world_.together([&] {
      context.device.load(job_->model.spec(), run_.state);
      stepper.emplace(context, *job_, observers_);
      if (validation_) {
        evaluator.emplace(context, job_->model, *validation_, job_->recipe.grain);
      }
    });
    if (!stored_) {
      calibrate(context, *job_, to_calibrate_, run_.state);
    }
    const bool was_finished = stored_ && stored_->step == run_.record.total_steps;
    const std::vector<std::string> machines = world_.gather(machine_fingerprint(context.device));
    if (!was_finished) {
      record_machines(run_.record, machines);
    }

    on_root_at_disk([&] { take_folder(); });
    if (world_.is_root() && !was_finished) {
      introduce(hardware, stepper->runner().grains_in_flight());
    }
    const Deadline deadline(options_.time_limit, invocation_.since_start);
    const Outcome outcome = train_here({context, *job_, *stepper, evaluator ? &*evaluator : nullptr,
                                        options_.operation, deadline, observers_});
    if (world_.is_root()) {
      conclude(outcome, was_finished);
    }
    return outcome.code;
  }

 private:
  // Only rank 0 touches the run folder, so it need not be on a shared file system. A large file or
  // a dead node's lock may take longer than the hang timeout, so the rank answers roll calls
  // meanwhile.
  void on_root_at_disk(const std::function<void()>& action) {
    world_.on_root([&] {
      std::future<void> work = std::async(std::launch::async, action);
      world_.wait_for_disk(
          [&] { return work.wait_for(std::chrono::seconds(0)) == std::future_status::ready; },
          [] { return 0; }, "the run folder");
      work.get();
    });
  }

  void find_checkpoint() {
    on_root_at_disk([&] {
      if (options_.out.empty()) {
        refuse("name the run folder with --out. Example: {}", invocation_.command.example);
      }
      newest_ = run_.folder.newest_checkpoint();
    });
    uint32_t resumes = newest_.checkpoint ? 1 : 0;
    world_.max({&resumes, 1});
    if (resumes != 0) {
      stored_ = newest_.checkpoint ? newest_.checkpoint->record : RunRecord{};
      share_record(world_, *stored_);
    }
  }

  // A command that names its data is the whole recipe, so a line taken out of it is a change. One
  // that names none goes on with the stored recipe.
  void inherit_recipe(Layout& layout) {
    Recipe& recipe = options_.recipe;
    if (!line_.has("data")) {
      recipe = stored_->recipe;
      options_.validation_data = stored_->validation_data;
      line_.apply();
      if (recipe.precision != stored_->recipe.precision) {
        recipe.loss_scale = line_.has("loss-scale") ? recipe.loss_scale : 0;
        recipe.loss_scale_window = line_.has("loss-scale-window") ? recipe.loss_scale_window : 0;
      }
    }
    if (!line_.has("batch")) {
      recipe.batch = stored_->recipe.batch;
    }
    // A requeued command has to work on any number of ranks, so its accumulation gives way.
    const int64_t grain = recipe.grain > 0 ? recipe.grain : stored_->recipe.grain;
    const int64_t share = ceil_div(ceil_div(recipe.batch, grain), layout.ranks);
    layout.accumulate = layout.micro_batch > 0 ? 0 : std::min(layout.accumulate, share);
  }

  void open_data(const Assets& assets) {
    Layout& layout = options_.hardware.layout;
    layout.ranks = world_.size();
    if (stored_) {
      inherit_recipe(layout);
    }
    grains_in_flight_ = settle_recipe(options_.recipe, layout);
    job_ = open_plan(options_.recipe, assets);
    check_memory(*job_, world_, options_.hardware.device);
    check_thresholds(options_.operation.monitor, job_->model);
    const DataInfo& info = job_->data->info();
    const bool is_named = !options_.validation_data.empty();
    if (is_named || info.has_held_out_part) {
      Recipe recipe = job_->recipe;
      recipe.data.path = is_named ? options_.validation_data : recipe.data.path;
      validation_ = open_fitting_data(recipe, job_->model, info.class_names, info.feature_names,
                                      is_named ? DataUse::evaluation : DataUse::held_out);
    }
  }

  // The hash goes into the recipe, so other weights count as a change and a moved file does not.
  void pin_first_weights() {
    ModelRecipe& model = job_->recipe.model;
    if (model.init_from.empty() || !model.init_hash.empty()) {
      return;
    }
    on_root_at_disk([&] {
      const ModelRecipe before = stored_ ? stored_->recipe.model : ModelRecipe();
      if (!before.init_from.empty() && (model.init_from == before.init_from ||
                                        is_gone_namesake(model.init_from, before.init_from))) {
        model.init_from = before.init_from;
        model.init_hash = before.init_hash;
      } else {
        model.init_hash = take_first_weights();
      }
    });
    world_.broadcast(model.init_from);
    world_.broadcast(model.init_hash);
  }

  // Returns their hash.
  std::string take_first_weights() {
    FirstWeights first = first_weights(job_->model, job_->recipe);
    run_.state = std::move(first.state);
    to_calibrate_ = std::move(first.to_calibrate);
    weight_warnings_ = std::move(first.warnings);
    return first.hash;
  }

  void settle_record() {
    std::string data;
    std::string validation;
    world_.together([&] {
      data = job_->data->fingerprint();
      validation = validation_ ? validation_->fingerprint() : "";
    });
    check_ranks_agree(data + validation);
    world_.together([&] {
      run_.record = stored_ ? continued_record(*stored_, *job_, data, options_.accept_changes)
                            : new_record(*job_, data);
    });
    RunRecord& record = run_.record;
    record.validation_data =
        options_.validation_data.empty() ? "" : with_absolute_paths(options_.validation_data);
    // A loss on other samples is no measure for these.
    if (validation_ && validation != record.validation_fingerprint) {
      record.validation_fingerprint = validation;
      record.best_step = -1;
    }
    // Another recipe or other data has other ranges, so then the alerts start afresh.
    if (stored_ && record.departures.size() == stored_->departures.size()) {
      record.alerts = stored_->alerts;
      if (recipe_changes(stored_->recipe, record.recipe).empty()) {
        run_.saved_step = record.step;
      }
    }
  }

  // Nodes may each have their own copy of the recipe or the data.
  void check_ranks_agree(std::string inputs) {
    for (const OptionValue& option : recipe_values(job_->recipe)) {
      const bool is_place = only_locates_data(option.name) || option.name == "init-from" ||
                            option.name == "tokenizer" ||
                            (option.name == "model" && job_->recipe.model.is_onnx());
      inputs += is_place ? "" : option.value + "\n";
    }
    for (const auto& [name, bytes] : job_->model.assets()) {
      inputs += bytes;
    }
    std::string of_root = inputs;
    world_.broadcast(of_root);
    world_.together([&] {
      if (inputs != of_root) {
        refuse("the recipe or the data here differs from rank 0's; give every node the same files");
      }
    });
  }

  void load_state() {
    const std::vector<SlotSpec> slots = optimizer_slots(job_->recipe.optimizer);
    world_.on_root([&] {
      if (!newest_.checkpoint) {
        if (run_.state.parameters.empty()) {
          take_first_weights();
        }
        return;
      }
      run_.state = restored_state(job_->model, slots, *newest_.checkpoint);
      run_.history = std::move(newest_.checkpoint->history);
      run_.saved_hash = newest_.checkpoint->state_hash;
      newest_.checkpoint.reset();
    });
    share_state(world_, job_->model.spec(), slots.size(), run_.state);
  }

  void take_folder() {
    const RunRecord& record = run_.record;
    run_.lock = std::make_unique<RunLock>(run_.folder.path());
    if (run_.folder.checkpoint_steps() != newest_.steps) {
      refuse("another run wrote to {} while this one started; run the command again", options_.out);
    }
    run_.folder.prepare(record.step, record.recipe);
    // The last job may have been killed between its save and this.
    run_.folder.mark_best(record);
    open_logs();
  }

  void open_logs() {
    const RunRecord& record = run_.record;
    const LogPlan plan = {.start_step = record.step,
                          .keeps_validation = record.validated_step == record.step,
                          .every = options_.log_every,
                          .total_steps = record.total_steps,
                          .monitor_every = options_.operation.monitor.every,
                          .logs_monitor = line_.has("monitor-every") ||
                                          line_.has("monitor-above") ||
                                          line_.has("monitor-whole-maps")};
    observers_.metrics.emplace(run_.folder.metrics_path(), plan);
    observers_.tensorboard.emplace(run_.folder.tensorboard_path(), plan,
                                   recipe_text(record.recipe));
    const ConsoleUnits units = {job_->data->info().unit,
                                target_unit(job_->recipe, job_->model.assets())};
    observers_.console.emplace(stream_, options_.progress, record.total_steps, options_.log_every,
                               units);
  }

  void introduce(const Hardware& hardware, int64_t grains_in_flight) {
    print_start(stream_, *job_, hardware, options_.hardware.layout, grains_in_flight);
    print_field(stream_, "validation",
                validation_ ? validation_->info().summary : "none (no --val-data)");
    for (const std::string& warning : weight_warnings_) {
      observers_.warn(warning);
    }
    for (const std::string& fault : newest_.faults) {
      observers_.warn(fault + "; it is set aside, and an older checkpoint is used");
    }
    const std::vector<Departure>& departures = run_.record.departures;
    for (size_t i = stored_ ? stored_->departures.size() : 0; i < departures.size(); ++i) {
      observers_.warn(fmt::format("from step {}: {}", departures[i].step, departures[i].text));
    }
    if (stored_) {
      observers_.note(fmt::format("resuming {} from step {}", options_.out, stored_->step));
    } else if (!line_.has("batch")) {
      observers_.note("no --batch was given, so the layout has set it; this run keeps that batch");
    }
    std::fflush(stream_);
  }

  // Exit code 2 promises that nothing was trained, so a bad sample met on the way is a failure.
  Outcome train_here(const Training& training) {
    try {
      return train(training, run_);
    } catch (const SharedError& error) {
      const bool diverged = error.code() == ExitCode::diverged;
      throw SharedError(diverged ? ExitCode::diverged : ExitCode::failure, error.what());
    } catch (const Error& error) {
      throw Error(ExitCode::failure, error.what());
    }
  }

  void conclude(const Outcome& outcome, bool was_finished) {
    const RunRecord& record = run_.record;
    const std::string checkpoint = run_.folder.checkpoint_path(record.step);
    observers_.console->print_totals();
    const std::vector<double>& pauses = run_.save_pauses;
    if (pauses.size() > 1) {
      observers_.note(fmt::format("{} saves held training up for {:.3f}s in all", pauses.size(),
                                  std::accumulate(pauses.begin(), pauses.end(), 0.0)));
    }
    if (outcome.reason.empty()) {
      observers_.note(fmt::format("{} at step {}: {}",
                                  was_finished ? "already finished" : "finished", record.step,
                                  checkpoint));
    } else {
      observers_.note(fmt::format("stopped by {} at step {}: {}; the same command resumes",
                                  outcome.reason, record.step, checkpoint));
    }
    observers_.note("state hash " + run_.saved_hash);
    if (options_.json) {
      print_json({{"step", record.step},
                  {"finished", outcome.reason.empty()},
                  {"checkpoint", checkpoint},
                  {"state_hash", run_.saved_hash}});
    }
  }

  const Invocation& invocation_;
  World& world_;
  TrainOptions options_;
  CommandLine line_;
  RunState run_;
  std::vector<std::string> to_calibrate_;
  std::vector<std::string> weight_warnings_;
  std::FILE* stream_;
  NewestCheckpoint newest_;  // on rank 0
  std::optional<RunRecord> stored_;
  int64_t grains_in_flight_ = 0;
  std::optional<TrainingPlan> job_;
  std::unique_ptr<Dataset> validation_;
  Observers observers_;
};

}  // namespace

ExitCode run_train(const Invocation& invocation) {
  return TrainCommand(invocation).run();
}

}  // namespace lockstep
