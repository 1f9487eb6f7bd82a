// A training session's data: opening it, and noticing that it has changed since the last job.

#include <chrono>
#include <filesystem>

#include "lockstep/checkpoint/moved_run.hpp"
#include "lockstep/checkpoint/run_folder.hpp"
#include "lockstep/session/session.hpp"
#include "session/root_io.hpp"
#include "session/same_samples.hpp"

namespace lockstep {
namespace {

// A run would replace or rename an input that has the name of one of its own files.
void refuse_inputs_in(const RunFolder& folder, const std::vector<std::string>& paths) {
  namespace fs = std::filesystem;
  std::error_code unreadable;
  const RunFolder real_folder(fs::weakly_canonical(folder.path(), unreadable));
  for (const std::string& path : paths) {
    // The name goes first, because resolving a million paths is slow.
    const bool may_clash =
        path.ends_with(".h5") || path.ends_with(".jsonl") || path.ends_with(".ini");
    if (may_clash && real_folder.reserves(fs::weakly_canonical(path, unreadable))) {
      refuse("the run would overwrite its own data, {}; use another --out", path);
    }
  }
}

}  // namespace

// Opens the data, builds the model, and takes the stamps of the data's files. Collective.
void Session::open_inputs(const Recipe& recipe, const Inheritance& inherited) {
  const bool has_folder = !options_.folder.empty();
  const auto open = [&] {
    validation_.reset();
    plan_.reset();
    plan_ = open_plan(recipe, inherited, has_folder ? run_.folder.cache_path() : "");
    check_thresholds(options_.loop.monitor, model());
    if (has_folder) {
      open_validation_data();
    }
  };
  const auto validation_paths = [&] {
    return validation_ ? validation_->files() : std::vector<std::string>();
  };
  const auto opened_at = std::chrono::system_clock::now();
  open_after_root(world_, recipe_text(recipe), open);
  if (!has_folder) {
    return;
  }
  world_.together([&] {
    run_.data_files = DataFiles(world_, plan_->data->files());
    run_.validation_files = DataFiles(world_, validation_paths());
    refuse_inputs_in(run_.folder, run_.data_files.paths());
    refuse_inputs_in(run_.folder, run_.validation_files.paths());
    // Only opening lists the files, so the stamps come after it. They vouch for what it read unless
    // a file was written meanwhile. In that case they vouch for a second opening.
    const bool data_is_new = run_.data_files.wait_if_written_since(opened_at);
    if (run_.validation_files.wait_if_written_since(opened_at) || data_is_new) {
      open();
      if (plan_->data->files() != run_.data_files.paths() ||
          validation_paths() != run_.validation_files.paths()) {
        refuse(
            "files are still being added to or removed from the data; start once it is complete");
      }
    }
  });
}

void Session::open_validation_data() {
  const DataInfo& info = plan_->data->info();
  const std::string path = options_.validation_data.value_or("");
  if (path.empty() && !info.has_held_out_part) {
    return;
  }
  Recipe recipe = plan_->recipe;
  recipe.data.path = path.empty() ? recipe.data.path : path;
  validation_ = open_matching_data(recipe, model(), info.schema,
                                   path.empty() ? DataUse::held_out : DataUse::evaluation,
                                   run_.folder.cache_path());
}

// Refuses nodes whose copies differ where the fingerprints would not show it. Collective.
void Session::hash_files(const RunRecord& stored) {
  DataFiles& data = run_.data_files;
  DataFiles& validation = run_.validation_files;
  data.hash(world_, stored.data_files);
  validation.hash(world_,
                  validation.paths() == data.paths() ? data.digest() : stored.validation_files);
  const auto compare = [](const Dataset* set, const DataFiles& files) {
    const std::string difference = files.difference_from_rank_0();
    if (set != nullptr && !set->info().fingerprint_covers_all && !difference.empty()) {
      refuse("the data here differs from rank 0's, with {}; give every node the same files",
             difference);
    }
  };
  world_.together([&] {
    compare(plan_->data.get(), data);
    compare(validation_.get(), validation);
  });
}

// Names the training files that differ from the checkpoint's, unless they provably hold the same
// samples. A run of format 1 or 2 recorded no files, and adopts these. Collective.
std::string Session::changed_data_files(const RunRecord& stored, const std::string& fingerprint) {
  std::string change =
      stored.data_files.files > 0 ? run_.data_files.difference_from(stored.data_files) : "";
  world_.broadcast(change);
  if (change.empty() || fingerprint != stored.data_fingerprint) {
    return change;
  }
  if (plan_->data->info().fingerprint_covers_all) {
    return "";
  }
  RunRecord before = stored;
  before.recipe =
      MovedInputs(stored, options_.folder).recipe(stored.recipe, MovedInputs::Prefer::new_place);
  return is_converted_copy(world_, before, *plan_) ? "" : change;
}

void Session::record_validation_rules() {
  RunRecord& record = run_.record;
  const LoopOptions& loop = options_.loop;
  const ValidationRules before = record.validation;
  ValidationRules& rules = record.validation =
      updated_rules(before, loop.validation, metric_names(model()));
  // Patience counts validations, so a restart that names no interval keeps the run's.
  if (loop.validate_every > 0 || (before.patience == 0 && rules.patience == 0)) {
    rules.every = loop.validate_every;
    rules.is_by_epoch = loop.validate_every == 0;
  }
  rules.every = rules.is_by_epoch ? plan_->batches.steps_per_epoch() : rules.every;
  if (record.best_step >= 0 &&
      (rules.best_by != before.best_by || rules.best_is_highest != before.best_is_highest)) {
    if (record.step >= record.total_steps) {
      refuse(
          "the run in --out has finished, and kept its best by {}; for another --best-by, raise "
          "--epochs or --steps, or use a new --out",
          before.best_by);
    }
    warnings_.emplace_back("--best-by has changed, so the search for the best starts again");
    record.best_step = -1;
  }
  if (validation_) {
    return;
  }
  if (loop.validation.patience > 0 || !loop.validation.best_by.empty()) {
    refuse("--best-by and --patience need validations; give --val-data");
  }
  if (!rules.metrics.empty()) {
    check_measures({rules.metrics}, model().scoring(), {.schema = plan_->data->info().schema});
    warnings_.emplace_back("without --val-data, only `lockstep eval` measures the --metrics");
  }
}

void Session::record_validation(const std::string& fingerprint) {
  RunRecord& record = run_.record;
  const std::string path = options_.validation_data.value_or("");
  record.validation_data = path.empty() ? "" : with_absolute_paths(path);
  if (!validation_) {
    return;
  }
  std::string change = record.validation_files.files > 0
                           ? run_.validation_files.difference_from(record.validation_files)
                           : "";
  world_.broadcast(change);
  // The validation set changed, so the stored best loss is no longer comparable.
  if (fingerprint != record.validation_fingerprint ||
      (!change.empty() && !validation_->info().fingerprint_covers_all)) {
    if (!record.validation_fingerprint.empty()) {
      warnings_.push_back(fmt::format(
          "the validation data has changed{}, so the search for the best loss starts again",
          change.empty() ? "" : ", with " + change));
    }
    record.best_step = -1;
  }
  record.validation_fingerprint = fingerprint;
  record.validation_files = run_.validation_files.digest();
}

}  // namespace lockstep
